// Streams, events and CUDA graphs. Work is done when the call that queues it returns, so nothing ever waits.
// A capture allocates as on a card, in its private pool. A replay allocates nothing, and here runs nothing.
#include <driver_types.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "convolutions.h"
#include "emulator.h"

using namespace emulator;

namespace {

struct UserObject {
  void* data;
  void (*destroy)(void*);
  std::atomic<int> references;
};

// It stands for its executable forms too, each of which holds a reference.
struct Graph {
  uint64_t id;
  std::atomic<int> references{1};
  bool is_invalid = false;
  std::vector<std::pair<UserObject*, int>> objects;
};

struct Stream {
  int priority, device;
  Graph* capture = nullptr;
};

struct Event {
  std::chrono::steady_clock::time_point recorded;
  uint64_t capture = 0;  // the graph in whose capture it was recorded
};

std::mutex lock;
auto& capturing = *new std::set<Stream*>;
uint64_t last_id = 0;

bool is_default(const Stream* stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }
Graph* capture_of(const Stream* stream) { return is_default(stream) ? nullptr : stream->capture; }

void release(UserObject* object, int count) {
  if ((object->references -= count) == 0) object->destroy(object->data), delete object;
}

int release(Graph* graph) {
  if (--graph->references) return 0;
  for (auto [object, count] : graph->objects) release(object, count);
  return delete graph, 0;
}

// Nothing that was captured has run, so a card refuses to wait for it.
int wait_for(Graph* capture) {
  return capture ? (capture->is_invalid = true, fail(kCaptureUnsupported)) : 0;
}

void forget_values() {
  note(Note::NotComputed, "a CUDA graph");
  set_all_unknown();
}

}  // namespace

extern "C" {

int cudaGetDevice(int* out);

int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }
int cudaStreamCreateWithPriority(Stream** out, unsigned, int priority) {
  return *out = new Stream{priority, current_device()}, 0;
}
int cudaStreamCreateWithFlags(Stream** out, unsigned flags) {
  return cudaStreamCreateWithPriority(out, flags, 0);
}
int cudaStreamCreate(Stream** out) { return cudaStreamCreateWithPriority(out, 0, 0); }
int cudaStreamDestroy(Stream* stream) {
  std::lock_guard guard(lock);
  if (!is_default(stream)) capturing.erase(stream), delete stream;
  return 0;
}
int cudaStreamGetPriority(Stream* stream, int* out) {
  return *out = is_default(stream) ? 0 : stream->priority, 0;
}
int cudaStreamGetDevice(Stream* stream, int* out) {
  return is_default(stream) ? cudaGetDevice(out) : (*out = stream->device, 0);
}
int cudaStreamSynchronize(Stream* stream) { return wait_for(capture_of(stream)); }
int cudaLaunchHostFunc(Stream*, void (*function)(void*), void* data) { return function(data), 0; }
int cudaStreamAddCallback(Stream* stream, void (*function)(Stream*, int, void*), void* data) {
  return function(stream, 0, data), 0;
}

int cudaEventCreate(Event** out) { return *out = new Event, 0; }
int cudaEventCreateWithFlags(Event** out) { return cudaEventCreate(out); }
int cudaEventDestroy(Event* event) { return delete event, 0; }
int cudaEventRecord(Event* event, Stream* stream) {
  Graph* capture = capture_of(stream);
  return *event = {std::chrono::steady_clock::now(), capture ? capture->id : 0}, 0;
}
int cudaEventRecordWithFlags(Event* event, Stream* stream) { return cudaEventRecord(event, stream); }
int cudaEventElapsedTime(float* out, Event* start, Event* end) {
  if (take_engine_time(out)) return 0;
  return *out = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count(), 0;
}
int cudaEventElapsedTime_v2(float* out, Event* start, Event* end) {
  return cudaEventElapsedTime(out, start, end);
}

// A stream that waits for a captured event joins the capture, and so allocates in the same pool.
int cudaStreamWaitEvent(Stream* stream, Event* event) {
  if (!event->capture || is_default(stream)) return 0;
  std::lock_guard guard(lock);
  auto found = std::find_if(capturing.begin(), capturing.end(),
                            [&](Stream* other) { return other->capture->id == event->capture; });
  if (found != capturing.end() && !stream->capture)
    stream->capture = (*found)->capture, capturing.insert(stream);
  return 0;
}

int cudaStreamBeginCapture(Stream* stream) {
  if (is_default(stream) || stream->capture) return fail(kCaptureUnsupported);
  std::lock_guard guard(lock);
  stream->capture = new Graph{++last_id};
  return capturing.insert(stream), 0;
}
int cudaStreamEndCapture(Stream* stream, Graph** out) {
  Graph* graph = *out = capture_of(stream);
  if (!graph) return fail(kInvalidValue);
  {
    std::lock_guard guard(lock);
    for (auto at = capturing.begin(); at != capturing.end();)
      at = (*at)->capture == graph ? ((*at)->capture = nullptr, capturing.erase(at)) : std::next(at);
  }
  forget_values();  // the CPU has computed what a card would only have recorded
  return graph->is_invalid ? (*out = nullptr, release(graph), fail(kCaptureInvalidated)) : 0;
}
int cudaStreamIsCapturing(Stream* stream, int* status) {
  Graph* graph = capture_of(stream);
  *status = !graph              ? cudaStreamCaptureStatusNone
            : graph->is_invalid ? cudaStreamCaptureStatusInvalidated
                                : cudaStreamCaptureStatusActive;
  return 0;
}
// Graphs have no nodes here, so there are no dependencies to give.
int cudaStreamGetCaptureInfo_v2(Stream* stream, int* status, uint64_t* id, Graph** graph, void** nodes,
                                size_t* count) {
  Graph* capture = capture_of(stream);
  if (id && capture) *id = capture->id;
  if (graph) *graph = capture;
  if (nodes) *nodes = nullptr;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}
int cudaStreamGetCaptureInfo_v3(Stream* stream, int* status, uint64_t* id, Graph** graph, void** nodes,
                                void** edges, size_t* count) {
  if (edges) *edges = nullptr;
  return cudaStreamGetCaptureInfo_v2(stream, status, id, graph, nodes, count);
}
int cudaStreamGetCaptureInfo(Stream* stream, int* status, uint64_t* id, Graph** graph, void** nodes,
                             void** edges, size_t* count) {
  if (CUDA_NUMBER < 13000) return cudaStreamGetCaptureInfo_v2(stream, status, id, nullptr, nullptr, nullptr);
  return cudaStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, edges, count);
}

// torch counts the nodes, to warn of an empty graph.
int cudaGraphGetNodes(Graph*, void** nodes, size_t* count) {
  return nodes ? memleak_emulator_refuse(__func__, kNotSupported) : (*count = 1, 0);
}
int cudaGraphInstantiate(Graph** out, Graph* graph) { return ++graph->references, *out = graph, 0; }
int cudaGraphInstantiateWithFlags(Graph** out, Graph* graph) { return cudaGraphInstantiate(out, graph); }
int cudaGraphLaunch() { return forget_values(), 0; }
int cudaGraphDestroy(Graph* graph) { return release(graph); }
int cudaGraphExecDestroy(Graph* graph) { return release(graph); }

int cudaUserObjectCreate(UserObject** out, void* data, void (*destroy)(void*), int count) {
  return *out = new UserObject{data, destroy, count}, 0;
}
int cudaUserObjectRelease(UserObject* object, int count) { return release(object, count), 0; }
int cudaGraphRetainUserObject(Graph* graph, UserObject* object, int count, unsigned flags) {
  if (!(flags & cudaGraphUserObjectMove)) object->references += count;
  std::lock_guard guard(lock);
  return graph->objects.emplace_back(object, count), 0;
}
}
