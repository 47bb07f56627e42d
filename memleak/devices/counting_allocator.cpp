// Wraps torch's CPU allocator to count live tensor bytes and, on request, to note which Python
// stack allocated each block. cpu.py loads it with ctypes.
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory_resource>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

// From Python's stable ABI, declared here so that users need no Python headers.
extern "C" {
void* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyEval_GetFrame();
void* PyFrame_GetBack(void*);
void* PyFrame_GetCode(void*);
int PyFrame_GetLineNumber(void*);
void Py_IncRef(void*);
void Py_DecRef(void*);
int PyObject_IsTrue(void*);
void* Py_BuildValue(const char*, ...);
void* PyCFunction_NewEx(void*, void*, void*);
}

namespace {

constexpr size_t kMaxDepth = 256;
constexpr size_t kMaxStacks = 50000;

// The tables stay out of malloc's heap, where the host probe would take them for a leak.
struct Pages : std::pmr::memory_resource {
  void* do_allocate(size_t bytes, size_t alignment) override {
    // The pool may ask for more than page alignment; the slack is address space only.
    size_t slack = alignment > 4096 ? alignment : 0;
    void* start = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    return reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(start) + alignment - 1) & ~(alignment - 1));
  }
  void do_deallocate(void* start, size_t bytes, size_t) override { munmap(start, bytes); }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

// Each tensor takes and returns one node of the table, and the standard pool is slow to take one back.
struct Nodes : std::pmr::memory_resource {
  static constexpr size_t kSize = 32;
  std::pmr::memory_resource* upstream;
  void* spare = nullptr;  // each spare node begins with the address of the next

  explicit Nodes(std::pmr::memory_resource* upstream) : upstream(upstream) {}
  void* do_allocate(size_t bytes, size_t alignment) override {
    if (bytes > kSize) return upstream->allocate(bytes, alignment);
    return spare ? std::exchange(spare, *static_cast<void**>(spare)) : upstream->allocate(kSize);
  }
  void do_deallocate(void* start, size_t bytes, size_t alignment) override {
    if (bytes > kSize) return upstream->deallocate(start, bytes, alignment);
    *static_cast<void**>(start) = std::exchange(spare, start);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

struct Block {
  int64_t size;
  int64_t stack;  // 0 when unknown
};

struct Frame {
  void* code;
  int64_t line;
};

struct State {
  std::mutex lock;
  Pages pages;
  std::pmr::unsynchronized_pool_resource pool{&pages};
  Nodes nodes{&pool};
  std::pmr::unordered_map<void*, Block> blocks{&nodes};
  int64_t live = 0, peak = 0;

  std::pmr::unordered_map<uint64_t, int64_t> stack_by_hash{&pool};
  std::pmr::vector<std::pmr::vector<Frame>> stacks{1, &pool};
  std::pmr::vector<int64_t> bytes_by_stack{1, 0, &pool};
  std::pmr::vector<int64_t> bytes_at_peak{&pool};
  int64_t traced_peak = 0;
  bool peak_unsaved = false;
};

State& state = *new State;  // never destroyed: tensors outlive statics
// The allocator that this one wraps. Its functions are kept apart, since its vtable may be replaced.
c10::Allocator* inner = nullptr;
void* inner_vtable = nullptr;
c10::DataPtr (*inner_allocate)(c10::Allocator*, size_t) = nullptr;
c10::DeleterFnPtr inner_free = nullptr;
bool* (*emulator_is_computing)() = nullptr;
std::atomic<bool> tracing{false};
thread_local int64_t freed_here = 0;
using Guard = std::lock_guard<std::mutex>;

// The lock is only ever taken after the GIL, never before it.
int64_t current_stack() {
  if (!tracing.load(std::memory_order_relaxed) || !PyGILState_GetThisThreadState()) return 0;
  int gil = PyGILState_Ensure();
  Frame frames[kMaxDepth];
  size_t depth = 0;
  uint64_t hash = 0;
  void* frame = PyEval_GetFrame();
  Py_IncRef(frame);
  while (frame && depth < kMaxDepth) {
    Frame& entry = frames[depth++] = {PyFrame_GetCode(frame), PyFrame_GetLineNumber(frame)};
    Py_DecRef(entry.code);  // the running frame keeps it
    for (uint64_t word : {uint64_t(reinterpret_cast<uintptr_t>(entry.code)), uint64_t(entry.line)}) {
      hash = (hash ^ word) * 0x9E3779B97F4A7C15ull;
      hash ^= hash >> 32;
    }
    void* caller = PyFrame_GetBack(frame);
    Py_DecRef(frame);
    frame = caller;
  }
  Py_DecRef(frame);
  int64_t id = 0;
  if (depth) {
    Guard guard(state.lock);
    if (auto known = state.stack_by_hash.find(hash); known != state.stack_by_hash.end()) {
      id = known->second;
    } else if (state.stacks.size() < kMaxStacks) {
      id = state.stack_by_hash[hash] = state.stacks.size();
      state.stacks.emplace_back(frames, frames + depth);
      state.bytes_by_stack.push_back(0);
      for (size_t i = 0; i < depth; ++i) Py_IncRef(frames[i].code);
    }
  }
  PyGILState_Release(gil);
  return id;
}

// Copying the totals only when memory turns down keeps a long climb cheap.
void save_peak() {
  if (state.peak_unsaved) state.bytes_at_peak = state.bytes_by_stack;
  state.peak_unsaved = false;
}

void remember(void* address, int64_t size, int64_t stack) {
  Guard guard(state.lock);
  if (stack >= int64_t(state.stacks.size())) stack = 0;  // the stacks were cleared in between
  state.blocks[address] = {size, stack};
  state.bytes_by_stack[stack] += size;
  state.peak = std::max(state.peak, state.live += size);
  if (tracing && state.live > state.traced_peak) {
    state.traced_peak = state.live;
    state.peak_unsaved = true;
  }
}

int64_t forget(void* address) {
  Guard guard(state.lock);
  auto found = state.blocks.find(address);
  if (found == state.blocks.end()) return 0;
  save_peak();
  Block block = found->second;
  state.bytes_by_stack[block.stack] -= block.size;
  state.live -= block.size;
  state.blocks.erase(found);
  return block.size;
}

void release(void* address) {
  freed_here += forget(address);
  inner_free(address);
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* address = inner_allocate(inner, bytes).release_context();
    // What the emulator computes in would be inside a kernel on a real card.
    if (address && !(emulator_is_computing && *emulator_is_computing())) remember(address, bytes, current_stack());
    return {address, address, &release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

c10::Allocator* counting = new CountingAllocator;

void wrap(c10::Allocator* allocator) {
  inner = allocator;
  inner_free = allocator->raw_deleter();
  std::memcpy(&inner_vtable, static_cast<void*>(allocator), sizeof inner_vtable);
  // A pointer to a virtual function starts with its offset in the vtable, plus one on x86.
  auto function = &c10::Allocator::allocate;
  uintptr_t offset;
  std::memcpy(&offset, &function, sizeof offset);
  std::memcpy(&inner_allocate, static_cast<char*>(inner_vtable) + (offset & ~uintptr_t(1)), sizeof inner_allocate);
}

// Bare storages, and so deepcopy and unpickling, go straight to the default allocator, which torch has no
// call to replace. It is given our vtable. Its own fields, if it has any, stay where its functions expect them.
void take_over_default() {
  static_assert(sizeof(CountingAllocator) == sizeof(void*), "the default allocator has no room for our fields");
  std::memcpy(static_cast<void*>(inner), static_cast<void*>(counting), sizeof(void*));
}

// The readers below return how many numbers there are, and write only if all of them fit.
int64_t copy_out(const std::pmr::vector<int64_t>& numbers, int64_t* out, int64_t room) {
  if (int64_t(numbers.size()) <= room) std::copy(numbers.begin(), numbers.end(), out);
  return numbers.size();
}

void* read_counters(void*, void* reset_peak) {
  bool resets = PyObject_IsTrue(reset_peak);
  long long live, peak, blocks;
  {
    Guard guard(state.lock);
    live = state.live, peak = state.peak, blocks = state.blocks.size();
    if (resets) state.peak = state.live;
  }
  return Py_BuildValue("LLL", live, peak, blocks);  // may collect garbage, so the lock is not held
}

}  // namespace

extern "C" {

int64_t memleak_is_installed() { return c10::GetCPUAllocator() == counting; }

int64_t memleak_install() {
  if (inner) return memleak_is_installed();
  if (!c10::GetCPUAllocator()->raw_deleter()) return 0;
  wrap(c10::GetCPUAllocator());
  emulator_is_computing = reinterpret_cast<bool* (*)()>(dlsym(RTLD_DEFAULT, "memleak_emulator_computing"));
  pthread_atfork([] { state.lock.lock(); }, [] { state.lock.unlock(); },
                 [] {
                   tracing = false;
                   state.lock.unlock();
                 });
  if (inner == c10::GetDefaultCPUAllocator()) take_over_default();
  c10::SetCPUAllocator(counting, 1);
  return memleak_is_installed();
}

void memleak_uninstall() {
  std::memcpy(static_cast<void*>(inner), &inner_vtable, sizeof inner_vtable);
  c10::SetCPUAllocator(inner, 1);
}

// Starts counting a storage that is older than this allocator, so that its free is seen.
void memleak_adopt(c10::StorageImpl* storage) {
  if (storage->allocator() == inner) storage->set_allocator(counting);
  c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
  if (data.get() && data.get() == data.get_context() &&
      data.compare_exchange_deleter(inner_free, &release)) {
    remember(data.get(), storage->nbytes(), 0);
  }
}

void memleak_disown(void* address) { forget(address); }

// It is called on every step, so it is a Python built-in, which costs a fraction of a ctypes call.
void* memleak_reader() {
  constexpr int kOneArgument = 8;  // METH_O
  static struct {
    const char* name;
    void* (*function)(void*, void*);
    int flags;
    const char* doc;
  } definition{"read_counters", read_counters, kOneArgument, nullptr};
  return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

int64_t memleak_freed_here() { return freed_here; }

// Needs the GIL. Either way the stacks of earlier tracing are dropped.
void memleak_set_tracing(int64_t on) {
  std::vector<void*> codes;
  {
    Guard guard(state.lock);
    for (auto& stack : state.stacks)
      for (Frame& frame : stack) codes.push_back(frame.code);
    for (auto& entry : state.blocks) entry.second.stack = 0;
    state.stack_by_hash.clear();
    state.stacks.resize(1);
    state.bytes_by_stack.assign(1, state.live);
    state.bytes_at_peak.clear();
    state.traced_peak = 0;
    state.peak_unsaved = false;
    tracing = on;
  }
  for (void* code : codes) Py_DecRef(code);
}

int64_t memleak_blocks(int64_t* out, int64_t room) {
  Guard guard(state.lock);
  int64_t count = 3 * state.blocks.size();
  if (count > room) return count;
  for (auto& [address, block] : state.blocks) {
    *out++ = reinterpret_cast<intptr_t>(address);
    *out++ = block.size;
    *out++ = block.stack;
  }
  return count;
}

int64_t memleak_bytes_by_stack(int64_t* out, int64_t room) {
  Guard guard(state.lock);
  return copy_out(state.bytes_by_stack, out, room);
}

int64_t memleak_bytes_at_peak(int64_t* out, int64_t room) {
  Guard guard(state.lock);
  save_peak();
  state.traced_peak = 0;
  return copy_out(state.bytes_at_peak, out, room);
}

int64_t memleak_stack(int64_t* out, int64_t room, int64_t id) {
  Guard guard(state.lock);
  int64_t count = 2 * state.stacks[id].size();
  if (count > room) return count;
  for (Frame& frame : state.stacks[id]) {
    *out++ = reinterpret_cast<intptr_t>(frame.code);
    *out++ = frame.line;
  }
  return count;
}
}
