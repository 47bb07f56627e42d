// Follows the CUDA caching allocator's events. Its own statistics cannot tell a tensor from a workspace of
// cuBLAS, count a freed block until other streams have let go of it, and have one peak for all readers.
// cuda_events.py loads this with ctypes.
#include <c10/cuda/CUDACachingAllocator.h>
#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <bitset>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "../../system/native/ages.h"
#include "../../system/native/pages.h"

namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

constexpr int kFrames = 12;            // torch's cuBLAS code is within these of the allocator
constexpr size_t kRemembered = 65536;  // more than the allocator's history holds

auto* const pool = new std::pmr::unsynchronized_pool_resource(new Pages);  // guarded by the state's lock

struct Device {
  int64_t live = 0, peak = 0, blocks = 0, allocations = 0, freed = 0, workspace = 0, most_workspace = 0;
  std::vector<int64_t> workspaces;  // addresses
  // Whether each recent allocation of a workspace's size was one.
  std::bitset<kRemembered> was_workspace;
  size_t candidates = 0;
  Ages ages{pool};
  std::pmr::unordered_map<int64_t, uint32_t> births{pool};  // by address
};

struct State {
  std::mutex lock;
  std::unordered_map<int, Device> devices;
  std::vector<int64_t> workspace_sizes;
  std::unordered_map<void*, bool> is_cublas_code;
};

State& state = *new State;  // never destroyed: tensors outlive statics
using Observer = void (*)(int64_t device, int64_t address, int64_t size, int64_t kind);
enum Kind { kTensor, kWorkspace, kSegment, kRefusal };  // as in breakdown/journal.cpp
Observer observer = nullptr;
using Guard = std::lock_guard<std::mutex>;

bool is_called_by_cublas() {
  void* frames[kFrames];
  return std::any_of(frames, frames + backtrace(frames, kFrames), [](void* frame) {
    auto [known, is_new] = state.is_cublas_code.try_emplace(frame, false);
    if (Dl_info symbol; is_new && dladdr(frame, &symbol) && symbol.dli_sname)
      known->second = strstr(symbol.dli_sname, "CUDABlas") || strstr(symbol.dli_sname, "2at4cuda4blas");
    return known->second;
  });
}

void add(Device& device, int64_t address, int64_t size, bool is_workspace) {
  if (is_workspace) {
    device.workspaces.push_back(address);
    device.most_workspace = std::max(device.most_workspace, device.workspace += size);
  } else {
    device.peak = std::max(device.peak, device.live += size);
    ++device.blocks;
    device.births[address] = device.ages.add();
  }
}

// A template, because the entry's class has moved between namespaces.
template <class Entry>
void on_event(const Entry& entry) {
  const int64_t address = entry.addr_, size = entry.size_;
  auto report = [&](int sign, Kind kind) { observer ? observer(entry.device_, address, sign * size, kind) : void(); };
  if (entry.action_ == Entry::SEGMENT_ALLOC || entry.action_ == Entry::SEGMENT_MAP) report(1, kSegment);
  if (entry.action_ == Entry::SEGMENT_FREE || entry.action_ == Entry::SEGMENT_UNMAP) report(-1, kSegment);
  if (entry.action_ == Entry::OOM) report(1, kRefusal);
  if (entry.action_ != Entry::ALLOC && entry.action_ != Entry::FREE_REQUESTED) return;
  Guard guard(state.lock);
  Device& device = state.devices[entry.device_];
  if (entry.action_ == Entry::ALLOC) {
    // Walking the stack is slow, so only the sizes that a workspace can have are looked into.
    bool is_candidate = std::count(state.workspace_sizes.begin(), state.workspace_sizes.end(), size);
    bool is_workspace = is_candidate && is_called_by_cublas();
    if (is_candidate) device.was_workspace[device.candidates++ % kRemembered] = is_workspace;
    ++device.allocations;
    add(device, address, size, is_workspace);
    report(1, is_workspace ? kWorkspace : kTensor);
  } else if (auto found = std::find(device.workspaces.begin(), device.workspaces.end(), address);
             found != device.workspaces.end()) {
    device.workspaces.erase(found);
    device.workspace -= size;
    report(-1, kWorkspace);
  } else {
    device.live -= size;
    device.freed += size;
    --device.blocks;
    if (auto birth = device.births.extract(address)) device.ages.remove(birth.mapped());
    report(-1, kTensor);
  }
}

}  // namespace

extern "C" {

void memleak_attach() {
  void* frame;
  backtrace(&frame, 1);  // the first call loads a library
  allocator::attachAllocatorTraceTracker([](const auto& entry) { on_event(entry); });
}

void memleak_report_to(Observer function) { observer = function; }

int64_t memleak_is_caching() { return allocator::isEnabled(); }

void memleak_add_workspace_size(int64_t size) {
  Guard guard(state.lock);
  state.workspace_sizes.push_back(size);
}

// Counts a block that is older than this library.
void memleak_adopt(int64_t device, int64_t address, int64_t size, int64_t is_workspace) {
  Guard guard(state.lock);
  add(state.devices[device], address, size, is_workspace);
}

void memleak_read(int64_t index, int64_t reset_peak, int64_t* out) {
  Guard guard(state.lock);
  Device& device = state.devices[index];
  for (int64_t value : {device.live, device.peak, device.blocks, device.allocations, device.freed,
                        device.workspace, device.most_workspace})
    *out++ = value;
  if (reset_peak) device.peak = device.live;
}

void memleak_end_step(int64_t index, int64_t* out) {
  Guard guard(state.lock);
  Ages& ages = state.devices[index].ages;
  ages.end_step();
  out[0] = ages.older.size(), out[1] = ages.turnover, out[2] = ages.now;
}

int64_t memleak_oldest_since(int64_t index, int64_t first) {
  Guard guard(state.lock);
  return state.devices[index].ages.oldest_since(first);
}

int64_t memleak_is_workspace(int64_t index, int64_t address) {
  Guard guard(state.lock);
  const std::vector<int64_t>& workspaces = state.devices[index].workspaces;
  return std::count(workspaces.begin(), workspaces.end(), address);
}

// `age` counts back from the latest allocation of a workspace's size, which is 0.
int64_t memleak_was_workspace(int64_t index, int64_t age) {
  Guard guard(state.lock);
  const Device& device = state.devices[index];
  return size_t(age) < std::min(device.candidates, kRemembered) &&
         device.was_workspace[(device.candidates - 1 - age) % kRemembered];
}
}
