// cuDNN's graph interface. For a convolution, the first engine has the workspace of the real library's choice,
// or else an estimate. Each fallback needs less than the one before it, and the last needs none.
// Attention has one engine, which needs none.
#include "convolutions.h"

#include <dlfcn.h>
#include <driver_types.h>
#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "emulator.h"

using namespace emulator;
extern "C" int cudaDeviceGetAttribute(int* out, int which, int device);

namespace {

// The numbers of cudnn_graph.h, which is not installed everywhere.
constexpr int kFallbackMode = 2;
enum Type { kHandle = 0, kDataType = 1, kBoolean = 2, kInt64 = 3, kDouble = 5, kPointer = 6, kDescriptor = 15 };
enum Kind { kHeuristics = 4, kForward = 10, kBackwardData = 12, kArguments = 16, kTensor = 17 };
enum Attribute {
  kMode = 200, kResults = 202, kEngine = 300, kConfigWorkspace = 303, kSharedMemory = 304,
  kPlanWorkspace = 402, kEngineCount = 802, kElementType = 901, kSizes = 902, kStrides = 903, kEngineIndex = 1301,
};

struct Descriptor {
  int kind;
  std::map<int, std::vector<int64_t>> numbers;
  std::string attributes;  // in the JSON of cudnn_heuristics.py
  // Each takes these up from the descriptors that it is given: tensor, operation, graph, engine, plan.
  int64_t estimate = 0, asked = -1;
  int64_t rank = 0, smaller = 0;  // which fallback it is, from 1, and that one's workspace
  bool is_convolution = false;
  int mode = 0;                  // of heuristics
  std::vector<int64_t> offered;  // by heuristics: the workspace of each engine
  bool was_run = false;          // of arguments

  int64_t workspace() const { return !is_convolution ? 0 : rank ? smaller : asked < 0 ? estimate : asked; }
  std::string json() const { return "[" + std::to_string(kind) + ",[" + attributes + "]]"; }
  void take_up(const Descriptor& part) {
    estimate = part.kind == kTensor ? estimate + part.estimate : std::max(estimate, part.estimate);
    asked = std::max(asked, part.asked);
    if (part.rank) rank = part.rank, smaller = part.smaller;
    is_convolution |= part.is_convolution;
  }
};

// Tensor cores read channels last, so their engines copy each operand that is laid out otherwise.
int64_t bytes_to_transpose(Descriptor& tensor) {
  const std::vector<int64_t>&sizes = tensor.numbers[kSizes], &strides = tensor.numbers[kStrides];
  if (sizes.size() < 3 || strides.size() < 3 || tensor.numbers[kElementType].empty()) return 0;
  int64_t type = tensor.numbers[kElementType][0], positions = 1;
  for (size_t axis = 2; axis < sizes.size(); ++axis) positions *= sizes[axis];
  if (strides[1] == 1 || sizes[1] == 1 || positions == 1) return 0;
  return sizes[0] * sizes[1] * positions * (type == 0 ? 4 : type == 1 ? 8 : 2);  // float, double, the halves
}

std::string hexadecimal(const void* values, int type, int64_t count) {
  std::string text;
  size_t size = count * (type == kBoolean ? 1 : type == kInt64 || type == kDouble ? 8 : 4);
  for (size_t at = 0; at < size; ++at) {
    unsigned char byte = static_cast<const unsigned char*>(values)[at];
    text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return '"' + text + '"';
}

// The card, as cuDNN writes a device's properties.
std::string device_json() {
  constexpr int kClockRate = 13, kMemoryClockRate = 36;
  const std::pair<const char*, int> attributes[] = {
      {"multiProcessorCount", cudaDevAttrMultiProcessorCount},
      {"oriSMCount", cudaDevAttrMultiProcessorCount},
      {"warpSize", cudaDevAttrWarpSize},
      {"maxSharedMemoryPerBlock", cudaDevAttrMaxSharedMemoryPerBlock},
      {"maxSharedMemoryPerBlockOptin", cudaDevAttrMaxSharedMemoryPerBlockOptin},
      {"reservedSharedMemoryPerBlock", cudaDevAttrReservedSharedMemoryPerBlock},
      {"maxRegistersPerSM", cudaDevAttrMaxRegistersPerMultiprocessor},
      {"regsPerBlock", cudaDevAttrMaxRegistersPerBlock},
      {"maxCtasPerSM", cudaDevAttrMaxBlocksPerMultiprocessor},
      {"maxThreadsPerBlock", cudaDevAttrMaxThreadsPerBlock},
      {"maxThreadsPerSM", cudaDevAttrMaxThreadsPerMultiProcessor},
      {"supportCoopLaunch", cudaDevAttrCooperativeLaunch},
      {"l2CacheSize", cudaDevAttrL2CacheSize},
      {"smClockRateKHz", kClockRate},
      {"memClockRateKHz", kMemoryClockRate},
      {"memoryBusWidth", cudaDevAttrGlobalMemoryBusWidth},
  };
  std::string text = "{";
  auto add = [&](const char* name, int64_t value) {
    text += '"' + std::string(name) + "\":" + std::to_string(value) + ",";
  };
  for (auto [name, which] : attributes) {
    int value = 0;
    cudaDeviceGetAttribute(&value, which, current_device());
    add(name, value);
  }
  for (const char* name : {"smCountOrigin", "pciDeviceId", "isTccDriver", "cudaDeviceId"}) add(name, 0);
  add("deviceVer", 100 * card().major + 10 * card().minor);
  add("totalGlobalMem", card().capacity);
  add("driverVer", CUDA_NUMBER);
  return text + R"("maxGridSize":[2147483647,65535,65535],"maxBlockSize":[1024,1024,64],"deviceName":"GPU"})";
}

// The workspace of the best engine, and for the fallback mode also the smaller ones.
std::vector<int64_t> ask_cudnn(const Descriptor& heuristics) {
  std::string question = "{\"device\":" + device_json() + ",\"heuristics\":" + heuristics.json() +
                         ",\"mode\":" + std::to_string(heuristics.mode) + "}";
  char answer[2048] = "";
  call_python("convolutions", "workspaces_of", answer, sizeof answer, question.c_str());
  std::vector<int64_t> sizes;
  std::istringstream words(answer);
  for (int64_t size; words >> size;) sizes.push_back(size);
  return sizes;
}

// torch asks for fallbacks once the best engine is refused, so most programs never pay for finding them.
void choose_engines(Descriptor& heuristics) {
  std::vector<int64_t> sizes = ask_cudnn(heuristics);
  if (sizes.empty())
    sizes = {heuristics.estimate};
  else
    heuristics.asked = sizes[0];
  if (sizes.back()) sizes.push_back(0);
  auto second = sizes.begin() + 1;
  heuristics.mode == kFallbackMode ? heuristics.offered.assign(second, sizes.end())
                                   : heuristics.offered.assign(sizes.begin(), second);
}

int offer_engines(const Descriptor& heuristics, int64_t room, int64_t* count, Descriptor** out) {
  int64_t offered = heuristics.offered.size(), given = out ? std::min(room, offered) : 0;
  if (count) *count = given ? given : offered;
  for (int64_t at = 0; at < given; ++at) {
    out[at]->take_up(heuristics);
    if (heuristics.mode == kFallbackMode) out[at]->rank = at + 1, out[at]->smaller = heuristics.offered[at];
  }
  return 0;
}

std::atomic<uintptr_t> torch_start{0};  // of libtorch_cuda.so, once there has been a convolution
thread_local float engine_time = 0;

void find_torch() {
  link_map* library = nullptr;
  void* handle = torch_start ? nullptr : dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (handle && !dlinfo(handle, RTLD_DI_LINKMAP, &library)) torch_start = library->l_addr;
}

_Unwind_Reason_Code look_for_workspace(_Unwind_Context* frame, void* is_found) {
  constexpr uintptr_t kFunctions[][2] = {WORKSPACE_FUNCTIONS};  // from build.py
  uintptr_t address = _Unwind_GetIP(frame) - torch_start;
  for (auto [start, end] : kFunctions)
    if (start <= address && address < end) return *static_cast<bool*>(is_found) = true, _URC_END_OF_STACK;
  return _URC_NO_REASON;
}

}  // namespace

// torch keeps a plan's workspace size, so no call to cuDNN comes before the allocation.
bool emulator::is_asking_for_workspace() {
  bool is_found = false;
  if (torch_start) _Unwind_Backtrace(look_for_workspace, &is_found);
  return is_found;
}

bool emulator::take_engine_time(float* milliseconds) {
  if (!engine_time) return false;
  return *milliseconds = std::exchange(engine_time, 0), true;
}

extern "C" {

int cudnnBackendCreateDescriptor(int kind, Descriptor** out) {
  *out = new Descriptor{kind};
  (*out)->is_convolution = kind >= kForward && kind <= kBackwardData;
  return 0;
}
int cudnnBackendDestroyDescriptor(Descriptor* descriptor) { return delete descriptor, 0; }

int cudnnBackendSetAttribute(Descriptor* descriptor, int name, int type, int64_t count, const void* values) {
  if (type == kHandle || type == kPointer || descriptor->kind == kArguments) return 0;
  if (name == kMode) return descriptor->mode = *static_cast<const int*>(values), 0;
  std::string text;
  if (type == kDescriptor) {
    for (int64_t at = 0; at < count; ++at)
      if (const Descriptor* part = static_cast<Descriptor* const*>(values)[at])
        descriptor->take_up(*part), text += (text.empty() ? "" : ",") + part->json();
    if (text.empty()) return 0;
    text = "[" + text + "]";
  } else {
    text = hexadecimal(values, type, count);
    auto* numbers = static_cast<const int64_t*>(values);
    if (type == kInt64) descriptor->numbers[name].assign(numbers, numbers + count);
    if (type == kDataType) descriptor->numbers[name] = {*static_cast<const int*>(values)};
  }
  descriptor->attributes += descriptor->attributes.empty() ? "[" : ",[";
  for (int64_t number : {int64_t(name), int64_t(type), count})
    descriptor->attributes += std::to_string(number) + ",";
  descriptor->attributes += text + "]";
  return 0;
}

int cudnnBackendFinalize(Descriptor* descriptor) {
  if (descriptor->kind == kTensor) descriptor->estimate = bytes_to_transpose(*descriptor);
  if (descriptor->kind == kHeuristics && !descriptor->is_convolution) descriptor->offered = {0};
  if (descriptor->kind == kHeuristics && descriptor->is_convolution) find_torch(), choose_engines(*descriptor);
  return 0;
}

int cudnnBackendGetAttribute(Descriptor* descriptor, int name, int, int64_t room, int64_t* count, void* out) {
  if (name == kResults) return offer_engines(*descriptor, room, count, static_cast<Descriptor**>(out));
  bool is_workspace = name == kPlanWorkspace || name == kConfigWorkspace;
  bool is_number = is_workspace || name == kEngineCount || name == kEngineIndex;
  bool is_part = name == kEngine;
  if (count) *count = is_number || is_part || name == kSharedMemory;  // the engine has no knobs and no notes
  if (!room || !out) return 0;
  if (is_number)
    *static_cast<int64_t*>(out) = is_workspace ? descriptor->workspace() : name == kEngineCount ? 1 : descriptor->rank;
  if (name == kSharedMemory) *static_cast<int32_t*>(out) = 0;
  if (is_part) (*static_cast<Descriptor**>(out))->take_up(*descriptor);
  return 0;
}

// A card may take an engine with no workspace, or one that transposes all, so the margin is the larger of
// the two figures. It is in whole MiB, or a program with many shapes would fill the record.
int cudnnBackendExecute(void*, const Descriptor* plan, Descriptor* arguments) {
  constexpr int64_t kMiB = 1 << 20;
  if (!plan->is_convolution) return memleak_emulator_no_workspace("cuDNN's attention"), launch(__func__);
  // Only a benchmark uses its arguments twice. The host's clock would make it choose by chance.
  engine_time = std::exchange(arguments->was_run, true) ? plan->rank + 1 : 0;
  int64_t margin = (std::max(plan->estimate, plan->asked) + kMiB - 1) / kMiB * kMiB;
  note(plan->asked < 0 ? Note::Estimated : Note::Heuristic, std::to_string(margin).c_str());
  return launch(__func__);
}
}
