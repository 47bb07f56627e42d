// Wraps torch's CPU allocator to count live tensor bytes and, on request, to note which Python
// stack allocated each block. cpu.py loads it with ctypes.
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory_resource>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "../../system/native/ages.h"
#include "../../system/native/pages.h"

// Declared here so that users need no Python headers.
extern "C" {
extern void (*PyCode_Type[])(void*);
char* PyGILState_GetThisThreadState();
int PyCode_Addr2Line(void*, int);
void Py_IncRef(void*);
void Py_DecRef(void*);
int PyObject_IsTrue(void*);
long long PyLong_AsLongLong(void*);
void* PyBool_FromLong(long);
void* Py_BuildValue(const char*, ...);
int PyList_Append(void*, void*);
void* PyCFunction_NewEx(void*, void*, void*);
void* PyObject_CallObject(void*, void*);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
int Py_AddPendingCall(int (*)(void*), void*);
}

namespace {

constexpr size_t kMaxDepth = 256;
constexpr size_t kMaxStacks = 50000;

uint64_t mix(uint64_t word) { return (word ^ word >> 32) * 0x9E3779B97F4A7C15; }

struct Block {
  void* address;  // null in a vacant slot
  int64_t size;
  uint32_t stack, born;  // the stack is 0 when unknown
};

// The live blocks by address, with linear probing, which is cheaper than std::unordered_map.
struct Blocks {
  std::pmr::vector<Block> slots;  // a power of two, and at most half full
  size_t count = 0;

  // Returns the slot of an address, or the vacant one where it belongs.
  Block& find(void* address) {
    size_t mask = slots.size() - 1, i = mix(mix(uintptr_t(address))) >> 32;
    while (slots[i & mask].address && slots[i & mask].address != address) ++i;
    return slots[i & mask];
  }
  bool place(Block block) { return !std::exchange(find(block.address), block).address; }  // is it new?
  void add(Block block) {
    if (2 * count >= slots.size())
      for (Block old : std::exchange(slots, {2 * slots.size(), Block(), slots.get_allocator()})) place(old);
    count += place(block);
  }
  Block remove(Block& slot) {
    Block block = std::exchange(slot, {});
    // The gap would hide the blocks behind it, so they are placed again.
    size_t mask = slots.size() - 1, i = &slot - slots.data();
    while (slots[++i & mask].address) place(std::exchange(slots[i & mask], {}));
    --count;
    return block;
  }
};

struct Frame {
  char* code;
  int64_t instruction;  // as f_lasti
};

// Offsets into Python's structures. cpu.py has their values.
struct Layout {
  int64_t cframe, frame, previous, code, instruction, owner, bytecode, first_traceable;
};

// What one spell of tracing has noted. Stack 0 stands for none, and its bytes are not kept.
struct Trace {
  std::pmr::memory_resource* pool;
  bool is_on = false, peak_unsaved = false;
  int64_t peak = 0;
  std::pmr::unordered_set<void*> codes{pool};  // those in the stacks
  std::pmr::unordered_map<uint64_t, int64_t> stack_by_hash{pool};
  std::pmr::vector<std::pmr::vector<Frame>> stacks{1, pool};
  std::pmr::vector<int64_t> bytes_by_stack{1, 0, pool}, bytes_at_peak{pool};
};

struct State {
  std::mutex lock;  // whoever holds it never waits for the GIL
  Pages pages;
  Blocks blocks{{256, Block(), &pages}};
  int64_t live = 0, peak = 0, allocations = 0;
  int64_t read_peak = 0, read_turnover = 0;  // as last read
  std::array<int64_t, 5> last_step{};        // its counters, until anything else is read
  std::pmr::unsynchronized_pool_resource pool{&pages};
  Trace trace{&pool};
  Ages ages{&pool};
  Layout layout{};                // all zero while frames must not be read
  std::vector<void*> kept_codes;  // guarded by the GIL
};

State& state = *new State;  // never destroyed: tensors outlive statics
Trace& trace = state.trace;
// The allocator that this one wraps. Its functions are kept apart, since its vtable may be replaced.
c10::Allocator* inner = nullptr;
void* inner_vtable = nullptr;
c10::DataPtr (*inner_allocate)(c10::Allocator*, size_t) = nullptr;
c10::DeleterFnPtr inner_free = nullptr;
bool* (*emulator_is_computing)() = nullptr;
auto& code_deallocator = PyCode_Type[6];  // tp_dealloc
void (*free_code)(void*) = nullptr;
void (*observer)(int64_t device, int64_t address, int64_t size, int64_t kind) = nullptr;  // of breakdowns
thread_local int64_t freed_here = 0;
using Guard = std::lock_guard<std::mutex>;

// Reads this thread's frames, which stand still while it is in a C call. It must not take the GIL: torch
// allocates under locks that another thread may be waiting for with the GIL in hand.
template <typename Check>
size_t read_frames(Frame* frames, Layout at, Check is_readable) {
  auto field = [&](char* object, int64_t offset, auto value) {
    if (is_readable(object + offset, sizeof value)) std::memcpy(&value, object + offset, sizeof value);
    return value;
  };
  constexpr int kGenerator = 1, kEntry = 3;  // owners of a frame; from kEntry up it has no code
  char* const none = nullptr;
  char* thread = PyGILState_GetThisThreadState();
  if (thread && at.cframe) thread = field(thread, at.cframe, none);
  size_t depth = 0;
  char* frame = thread ? field(thread, at.frame, none) : none;
  for (; frame && depth < kMaxDepth; frame = field(frame, at.previous, none)) {
    char* code = reinterpret_cast<char*>(field(frame, at.code, uintptr_t()) & ~3);  // 3.14 tags it
    if (!at.owner) {
      frames[depth++] = {code, 2 * int64_t(field(frame, at.instruction, int()))};
    } else if (int owner = field(frame, at.owner, char()); owner < kEntry) {
      int64_t instruction = field(frame, at.instruction, none) - (code + at.bytecode);
      // Python hides a frame that is still being set up, and its shims pose as such.
      if (owner == kGenerator || instruction >= 2 * int64_t(field(code, at.first_traceable, int()))) {
        frames[depth++] = {code, instruction};
      }
    }
  }
  return depth;
}

// Needs the lock. It stays out of line, so that its array costs nothing while not tracing.
[[gnu::noinline]] int64_t current_stack() {
  Frame frames[kMaxDepth];
  Frame* end = frames + read_frames(frames, state.layout, [](char*, size_t) { return true; });
  uint64_t hash = 0;
  for (Frame* at = frames; at != end; ++at) hash = mix(mix(hash ^ uintptr_t(at->code)) ^ at->instruction);
  if (auto known = trace.stack_by_hash.find(hash); known != trace.stack_by_hash.end()) return known->second;
  if (end == frames || trace.stacks.size() >= kMaxStacks) return 0;
  for (Frame& frame : trace.stacks.emplace_back(frames, end)) trace.codes.insert(frame.code);
  trace.bytes_by_stack.push_back(0);
  return trace.stack_by_hash[hash] = trace.stacks.size() - 1;
}

// Taking a reference needs the GIL, so a code object in the stacks gets ours only when it is about to die.
void keep_or_free_code(void* code) {
  if (Guard guard(state.lock); trace.codes.count(code)) return Py_IncRef(state.kept_codes.emplace_back(code));
  free_code(code);
}

// Copying the totals only when memory turns down keeps a long climb cheap.
void save_peak() {
  if (std::exchange(trace.peak_unsaved, false)) trace.bytes_at_peak = trace.bytes_by_stack;
}

void remember(void* address, int64_t size, bool is_new) {
  if (observer) observer(-1, int64_t(address), size, 0);
  Guard guard(state.lock);
  int64_t stack = trace.is_on && is_new && state.layout.previous ? current_stack() : 0;
  state.blocks.add({address, size, uint32_t(stack), state.ages.add()});
  state.allocations += is_new;
  if (stack) trace.bytes_by_stack[stack] += size;
  state.peak = std::max(state.peak, state.live += size);
  if (trace.is_on && state.live > trace.peak) trace.peak = state.live, trace.peak_unsaved = true;
}

int64_t forget(void* address) {
  std::unique_lock guard(state.lock);
  Block& slot = state.blocks.find(address);
  if (!slot.address) return 0;
  save_peak();
  if (slot.stack) trace.bytes_by_stack[slot.stack] -= slot.size;
  state.live -= slot.size;
  state.ages.remove(slot.born);
  int64_t size = state.blocks.remove(slot).size;
  guard.unlock();
  if (observer) observer(-1, int64_t(address), -size, 0);
  return size;
}

void release(void* address) {
  freed_here += forget(address);
  inner_free(address);
}

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* address = inner_allocate(inner, bytes).release_context();
    // What the emulator computes in would be inside a kernel on a real card.
    if (address && !(emulator_is_computing && *emulator_is_computing())) remember(address, bytes, true);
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
  std::memcpy(&inner_allocate, static_cast<char*>(inner_vtable) + (offset & ~1), sizeof inner_allocate);
}

// Bare storages, and so deepcopy and unpickling, go straight to the default allocator, which torch has no
// call to replace. It is given our vtable. Any fields of its own stay where its functions expect them.
void take_over_default() {
  static_assert(sizeof(CountingAllocator) == sizeof(void*), "the default allocator has no room for fields");
  std::memcpy(static_cast<void*>(inner), static_cast<void*>(counting), sizeof(void*));
}

// The readers below return how many numbers there are, and write only if all of them fit.
template <typename Row>
int64_t copy_out(const std::pmr::vector<Row>& rows, int64_t* out, int64_t room) {
  int64_t count = rows.size() * sizeof(Row) / sizeof *out;
  if (count && count <= room) std::memcpy(out, rows.data(), count * sizeof *out);
  return count;
}

void* read_counters(void*, void* reset_peak) {
  bool resets = PyObject_IsTrue(reset_peak);
  std::unique_lock guard(state.lock);
  long long live = state.live, peak = state.peak, blocks = state.blocks.count;
  state.read_peak = peak, state.last_step = {-1};
  if (resets) state.peak = state.live;
  guard.unlock();  // making the tuple may collect garbage
  return Py_BuildValue("LLL", live, peak, blocks);
}

std::array<int64_t, 5> step_counters(int64_t peak) {
  const Ages& ages = state.ages;
  int64_t generations = ages.older.size() + (ages.newest > 0);
  return {state.live, peak, int64_t(state.blocks.count), generations, ages.turnover - state.read_turnover};
}

// Ends the step with this stamp if all its counters are those of the one before, which then need no reading.
void* repeat_step(void*, void* stamp) {
  const int64_t expected = PyLong_AsLongLong(stamp);
  Guard guard(state.lock);
  if (state.ages.now != expected || step_counters(state.peak) != state.last_step) return PyBool_FromLong(false);
  state.peak = state.live, state.read_turnover = state.ages.turnover;
  state.ages.end_step();
  return PyBool_FromLong(true);
}

void* end_step(void*, void*) {
  std::unique_lock guard(state.lock);
  state.last_step = step_counters(state.read_peak), state.read_turnover = state.ages.turnover;
  state.ages.end_step();
  long long generations = state.ages.older.size(), turnover = state.ages.turnover, now = state.ages.now;
  guard.unlock();
  return Py_BuildValue("LLL", generations, turnover, now);
}

// Python discards what a callback of its collector raises, even the exception of a signal handler that happened
// to run there. This raises it again in the code that comes next.
void* call_and_pass_on(void* callback, void* arguments) {
  if (void* result = PyObject_CallObject(callback, arguments)) return result;
  void** error = new void*[3];
  PyErr_Fetch(error, error + 1, error + 2);
  Py_AddPendingCall(
      [](void* pointer) {
        void** error = static_cast<void**>(pointer);
        PyErr_Restore(error[0], error[1], error[2]);
        return delete[] error, -1;
      },
      error);
  return Py_BuildValue("");
}

struct BuiltIn {  // PyMethodDef
  const char* name;
  void* (*function)(void*, void*);
  int flags;
  const char* doc;
};

}  // namespace

extern "C" {

int memleak_is_installed() { return c10::GetCPUAllocator() == counting; }

int memleak_install() {
  if (inner && inner != c10::GetCPUAllocator()) return memleak_is_installed();
  if (!inner) {
    if (!c10::GetCPUAllocator()->raw_deleter()) return 0;
    wrap(c10::GetCPUAllocator());
    emulator_is_computing = reinterpret_cast<bool* (*)()>(dlsym(RTLD_DEFAULT, "memleak_emulator_computing"));
    auto in_child = [] { trace.is_on = false, state.lock.unlock(); };
    pthread_atfork([] { state.lock.lock(); }, [] { state.lock.unlock(); }, in_child);
  }
  if (inner == c10::GetDefaultCPUAllocator()) take_over_default();
  c10::SetCPUAllocator(counting, 1);
  return memleak_is_installed();
}

// The blocks that it has handed out are still counted as they go, so it can be installed again.
void memleak_uninstall() {
  std::memcpy(static_cast<void*>(inner), &inner_vtable, sizeof inner_vtable);
  c10::SetCPUAllocator(inner, 1);
}

// Starts counting a storage that is older than this allocator, so that its free is seen.
void memleak_adopt(c10::StorageImpl* storage) {
  if (storage->allocator() == inner) storage->set_allocator(counting);
  c10::DataPtr& data = storage->_mutable_data_ptr_no_checks();
  if (data.get() && data.get() == data.get_context() && data.compare_exchange_deleter(inner_free, &release)) {
    remember(data.get(), storage->nbytes(), false);
  }
}

void memleak_disown(void* address) { forget(address); }

// These are called on every step, so they are Python built-ins, which cost a fraction of a ctypes call.
void* memleak_built_in(int which) {
  constexpr int kNoArguments = 4, kOneArgument = 8;  // METH_NOARGS and METH_O
  static BuiltIn definitions[] = {{"read_counters", read_counters, kOneArgument, nullptr},
                                  {"end_step", end_step, kNoArguments, nullptr},
                                  {"repeat_step", repeat_step, kOneArgument, nullptr}};
  return PyCFunction_NewEx(definitions + which, nullptr, nullptr);
}

void* memleak_passing_on_errors(void* callback) {
  constexpr int kAnyArguments = 1;  // METH_VARARGS
  static BuiltIn definition{"call_and_pass_on", call_and_pass_on, kAnyArguments, nullptr};
  return PyCFunction_NewEx(&definition, callback, nullptr);
}

void memleak_report_to(decltype(observer) function) { observer = function; }

int64_t memleak_current_stack() {
  Guard guard(state.lock);
  return trace.is_on && state.layout.previous ? current_stack() : 0;
}

int64_t memleak_oldest_since(int64_t first) {
  Guard guard(state.lock);
  return state.ages.oldest_since(first);
}

int64_t memleak_freed_here() { return freed_here; }

int64_t memleak_allocations() {
  Guard guard(state.lock);
  return state.allocations;
}

void memleak_set_layout(const Layout* layout) {
  Guard guard(state.lock);
  state.layout = layout ? *layout : Layout();
}

// Adopts a layout if it finds the given callers of the calling frame.
int64_t memleak_try_layout(const Layout* layout, const Frame* callers, size_t count) {
  int ends[2];
  if (pipe(ends)) return false;
  fcntl(ends[1], F_SETFL, O_NONBLOCK);
  // A wrong layout must not crash. The kernel refuses a bad address, and a full pipe ends a circular walk.
  Frame frames[kMaxDepth];
  size_t depth = read_frames(frames, *layout, [&](char* at, size_t n) { return write(ends[1], at, n) > 0; });
  for (int end : ends) close(end);
  if (depth != std::min(count + 1, kMaxDepth)) return false;
  if (std::memcmp(frames + 1, callers, (depth - 1) * sizeof(Frame))) return false;
  if (!free_code) free_code = std::exchange(code_deallocator, keep_or_free_code);
  memleak_set_layout(layout);
  return true;
}

// Needs the GIL. Either way the stacks of earlier tracing are dropped.
void memleak_set_tracing(int on) {
  std::unique_lock guard(state.lock);
  trace = Trace{&state.pool, bool(on)};
  for (Block& block : state.blocks.slots) block.stack = 0;
  guard.unlock();
  for (void* code : std::exchange(state.kept_codes, {})) Py_DecRef(code);
}

// Writes the live blocks of the stacks whose byte in `wanted` is set.
int64_t memleak_blocks(int64_t* out, int64_t room, const char* wanted, int64_t stacks) {
  Guard guard(state.lock);
  std::pmr::vector<std::array<int64_t, 3>> blocks(&state.pages);
  for (const Block& block : state.blocks.slots)
    if (block.address && block.stack < stacks && wanted[block.stack])
      blocks.push_back({int64_t(block.address), block.size, block.stack});
  return copy_out(blocks, out, room);
}

int64_t memleak_bytes_by_stack(int64_t* out, int64_t room) {
  Guard guard(state.lock);
  return copy_out(trace.bytes_by_stack, out, room);
}

int64_t memleak_bytes_at_peak(int64_t* out, int64_t room) {
  Guard guard(state.lock);
  save_peak();
  trace.peak = 0;
  return copy_out(trace.bytes_at_peak, out, room);
}

// Writes a stack's lines. Its code objects go into a list, which keeps them even if tracing then ends.
int64_t memleak_stack(int64_t* out, int64_t room, size_t id, void* codes) {
  Guard guard(state.lock);
  // If another tool has taken the deallocator's place, the code objects may be dead.
  if (id >= trace.stacks.size() || code_deallocator != keep_or_free_code) return 0;
  int64_t count = trace.stacks[id].size();
  if (count > room) return count;
  for (Frame& frame : trace.stacks[id]) {
    PyList_Append(codes, frame.code);
    *out++ = std::max(PyCode_Addr2Line(frame.code, frame.instruction), 0);
  }
  return count;
}
}
