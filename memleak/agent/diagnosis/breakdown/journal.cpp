// Keeps a journal of a step's blocks: when each came and went, and which line, module and operator made it.
// It only looks on. Python hooks or a dispatch mode would change what torch allocates and compiles.
// journal.py loads it with ctypes, and mirrors the structs that are copied out.
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <map>
#include <memory_resource>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "../../../system/native/pages.h"

extern "C" char* PyGILState_GetThisThreadState();

namespace {

constexpr int kMaxDepth = 64;
constexpr size_t kMaxRows = 200000;    // of each table of distinct things
constexpr size_t kMaxBlocks = 400000;  // that have gone; a longer step is taken in parts
constexpr size_t kOrigins = 1 << 17;   // autograd nodes that are remembered
constexpr size_t kMaxIdleBlocks = 5000;  // that are read one by one
constexpr int64_t kBlockUnit = 512;    // CUDA's allocator rounds each request up to this
constexpr int64_t kNever = INT64_MAX;
enum Kind { kTensor, kWorkspace, kSegment, kRefusal };
enum Slot { kSetup, kMeasured, kCurrent, kMostActivations };

// Never destroyed: tensors outlive statics.
auto* const pool = new std::pmr::unsynchronized_pool_resource(new Pages);

// Numbers distinct rows. Row 0 is all zeros, and stands for none.
template <size_t N>
struct Table {
  using Row = std::array<int64_t, N>;
  std::pmr::vector<Row> rows{1, Row{}, pool};
  std::pmr::map<Row, int64_t> numbers{pool};

  int64_t number(const Row& row) {
    if (auto known = numbers.find(row); known != numbers.end()) return known->second;
    if (rows.size() >= kMaxRows) return 0;
    rows.push_back(row);
    return numbers[row] = rows.size() - 1;
  }
};

struct Block {
  int64_t address, size, kind, context, born, died = kNever;
  int64_t call = 0;  // the operator call that made it; -1 once it has gone within that call
  int64_t died_in_backward = 0, label = 0;
  int64_t padding = 0;  // that CUDA's allocator adds; it is filled in when the block is read
};

struct Figures {
  int64_t peak = -kNever, peak_at = 0, start = 0, refused = 0, refused_at = 0;
};

// The blocks that were alive at some time in one step, in no order.
struct Window : Figures {
  std::pmr::vector<Block> blocks{pool};
  std::pmr::vector<size_t> changed{pool};  // where the current step's blocks differ from these
  bool is_stale = true;                    // they may differ anywhere
};

struct Device {
  int64_t clock = 0, level = 0;
  int64_t activations = 0, most_activations = 0;  // bytes made along with a graph, now and in this step
  Window windows[4];
  std::pmr::unordered_map<int64_t, size_t> live{pool};  // by address and kind
  std::pmr::vector<size_t> gone{pool};                  // in this step
  Window& now = windows[kCurrent];

  Device() { now.peak = 0; }
  static int64_t key(int64_t address, int64_t kind) { return address * 4 + kind; }

  // A step costs what it changes, however many blocks are alive.
  Block& change(size_t index) {
    for (Window* kept : {&windows[kSetup], &windows[kMeasured], &windows[kMostActivations]})
      if (index < kept->blocks.size() && !kept->is_stale) {
        kept->changed.push_back(index);
        kept->is_stale = kept->changed.size() > kept->blocks.size();
      }
    return now.blocks[index];
  }

  void keep(Window& kept) {
    size_t same = kept.is_stale ? 0 : std::min(kept.blocks.size(), now.blocks.size());
    kept.blocks.resize(same);
    for (size_t index : kept.changed)
      if (index < same) kept.blocks[index] = now.blocks[index];
    kept.blocks.insert(kept.blocks.end(), now.blocks.begin() + same, now.blocks.end());
    static_cast<Figures&>(kept) = now;
    kept.changed.clear(), kept.is_stale = false;
  }

  void end_step(int slot) {
    if (now.peak > windows[slot].peak) keep(windows[slot]);
    // An optimizer may set the same peak in every step, whatever their forward passes take.
    if (Window& kept = windows[kMostActivations]; slot == kMeasured && most_activations > kept.peak)
      keep(kept), kept.peak = most_activations;
    most_activations = activations;
    auto& blocks = now.blocks;
    std::sort(gone.rbegin(), gone.rend());
    for (size_t index : gone) {
      size_t last = blocks.size() - 1;
      Block& moved = change(index) = change(last);
      if (auto found = live.find(key(moved.address, moved.kind)); found != live.end() && found->second == last) found->second = index;
      blocks.pop_back();
    }
    gone.clear();
    now.peak = level, now.peak_at = now.start = clock, now.refused = 0;
  }
};

struct Journal {
  int slot = kSetup;
  std::pmr::map<int64_t, Device> devices{pool};
};

// Offsets into Python's structures, and the code of the frame whose first local is the module being called.
struct Layout {
  int64_t cframe, frame, previous, code, locals, module_call;
};

struct Origin {
  uint64_t node;
  int64_t context;
};

struct State {
  std::mutex lock;  // whoever holds it never waits for the GIL
  std::list<Journal> journals;
  Layout layout{};
  int64_t (*current_stack)() = nullptr;
  at::CallbackHandle callback = 0;
  std::pmr::map<std::string_view, int64_t> numbers_of_names{pool};  // the old C++ ABI has no pmr::string
  std::pmr::vector<const char*> names{1, "", pool};
  Table<2> operators;  // the caller, and a name
  Table<3> modules;    // the caller, an address, and the name of a class
  Table<6> contexts;   // a stack, modules, operators, a forward context, in backward, builds a graph
  std::pmr::vector<int64_t> ran_backward{pool};  // by context
  std::pmr::vector<Origin> origins{pool};
};

State& state = *new State;
std::atomic<bool> is_on{false};
std::atomic<int64_t> calls{0};
using Guard = std::lock_guard<std::mutex>;

// An operator or an autograd node that this thread is in.
struct Scope {
  const void* record;
  int64_t operators, call, origin;
  uint64_t first_node;  // the sequence number that the next autograd node had at its start
  bool is_backward, is_node, has_grad_mode;
};

thread_local Scope scopes[kMaxDepth + 1];  // the first stands for none
thread_local int depth = 0;
thread_local int64_t last_origin = 0;

int64_t number_of(std::string_view name) {
  auto& numbers = state.numbers_of_names;
  if (auto known = numbers.find(name); known != numbers.end()) return known->second;
  if (state.names.size() >= kMaxRows) return 0;
  char* copy = static_cast<char*>(pool->allocate(name.size() + 1, 1));
  copy[name.copy(copy, name.size())] = '\0';
  numbers.emplace(std::string_view(copy, name.size()), state.names.size());
  state.names.push_back(copy);
  return state.names.size() - 1;
}

char* field(char* object, int64_t offset) {
  uintptr_t word;
  std::memcpy(&word, object + offset, sizeof word);
  return reinterpret_cast<char*>(word & ~uintptr_t(3));  // Python 3.14 tags its references
}

// A thread's frames stand still while it is in a C call, so they can be read without the GIL.
char* top_frame() {
  char* thread = state.layout.previous ? PyGILState_GetThisThreadState() : nullptr;
  if (thread && state.layout.cframe) thread = field(thread, state.layout.cframe);
  return thread ? field(thread, state.layout.frame) : nullptr;
}

int64_t current_modules() {
  const Layout& at = state.layout;
  char* found[kMaxDepth];
  int count = 0;
  for (char* frame = at.locals ? top_frame() : nullptr; frame && count < kMaxDepth; frame = field(frame, at.previous))
    if (int64_t(field(frame, at.code)) == at.module_call)
      if (char* module = field(frame, at.locals)) found[count++] = module;
  int64_t chain = 0;
  while (count--) {
    constexpr int kType = 8, kName = 24;  // ob_type and tp_name
    const char* name = *reinterpret_cast<char**>(field(found[count], kType) + kName);
    chain = state.modules.number({chain, int64_t(found[count]), number_of(name)});
  }
  return chain;
}

int64_t current_context(int64_t stack) {
  const Scope& in = scopes[depth];
  // Autograd makes an operator's node before its kernel runs. In backward, grad mode means recomputation.
  bool has_graph = in.has_grad_mode && (in.is_backward || at::sequence_number::peek() > in.first_node);
  return state.contexts.number({stack, current_modules(), in.operators, in.origin, in.is_backward, has_graph});
}

uint64_t node_key(uint64_t thread, int64_t sequence) { return thread * 0x9E3779B97F4A7C15 + sequence; }

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& record) {
  if (depth == kMaxDepth || !is_on) return nullptr;
  constexpr std::string_view kEngine = "autograd::engine::evaluate_function: ";
  const std::string_view name = record.name();
  const bool is_node = record.scope() == at::RecordScope::BACKWARD_FUNCTION;
  const bool is_engine = name.substr(0, kEngine.size()) == kEngine;
  const bool may_make_node = !is_node && !is_engine && record.seqNr() >= 0;
  const int64_t stack = may_make_node ? state.current_stack() : 0;
  Guard guard(state.lock);
  if (state.journals.empty()) return nullptr;
  Scope scope = scopes[depth];
  if (is_node || is_engine) {
    uint64_t key = node_key(record.forwardThreadId(), record.seqNr());
    if (Origin origin = state.origins[key % kOrigins]; is_node && record.seqNr() >= 0) {
      last_origin = origin.node == key ? origin.context : 0;
      state.ran_backward.resize(state.contexts.rows.size());
      state.ran_backward[last_origin] = true;
    }
    // The engine sums and casts a node's results after the node has returned.
    if (is_node && scope.is_node) scopes[depth].origin = last_origin;
    scope = {nullptr, 0, 0, last_origin, 0, true, true, false};
  } else {
    if (!depth || scope.is_node)
      scope.first_node = at::sequence_number::peek(), scope.has_grad_mode = c10::GradMode::is_enabled();
    if (!scope.call && name.find("::") != name.npos) scope.call = ++calls;
    scope.is_node = false;
  }
  scope.record = &record;
  scope.operators = state.operators.number({scope.operators, number_of(name)});
  scopes[++depth] = scope;
  if (may_make_node) {  // of the operators that see one number, the last has made the node
    uint64_t key = node_key(at::RecordFunction::currentThreadId(), record.seqNr());
    state.origins[key % kOrigins] = {key, current_context(stack)};
  }
  return nullptr;
}

void leave(const at::RecordFunction& record, at::ObserverContext*) {
  for (int i = depth; i > 0; --i)
    if (scopes[i].record == &record) return void(depth = i - 1);
}

bool is_part_of_graph(int64_t context) { return state.contexts.rows[context].back(); }

void note(Device& device, int slot, int64_t address, int64_t size, int64_t kind, int64_t context) {
  Window& now = device.now;
  if (kind == kRefusal) return void((now.refused = size, now.refused_at = device.clock));
  const int64_t time = ++device.clock, key = Device::key(address, kind), call = scopes[depth].call;
  if (size > 0) {
    device.live[key] = now.blocks.size();
    now.blocks.push_back({address, size, kind, context, time, kNever, call});
    if (is_part_of_graph(context)) device.activations += size;
    device.most_activations = std::max(device.most_activations, device.activations);
  } else if (auto found = device.live.find(key); found != device.live.end() && now.blocks[found->second].size == -size) {
    Block& block = device.change(device.gone.emplace_back(found->second));
    block.died = time, block.died_in_backward = scopes[depth].is_backward;
    if (is_part_of_graph(block.context)) device.activations += size;
    if (call && call == block.call) block.call = -1;
    device.live.erase(found);
  } else {  // it is older than the journal, and its going lowers the level all the same
    now.blocks.push_back({address, size, kind, 0, time});
  }
  if (kind == kTensor && (device.level += size) > now.peak) now.peak = device.level, now.peak_at = time;
  if (size < 0 && size_t(time - now.start) > 2 * kMaxBlocks) device.end_step(slot);
}

// Returns the blocks in the order in which they came. Where very many are alive through the whole step, as in a
// data set, those of one origin and segment become one.
std::pmr::vector<Block> summarised(const Window& window) {
  std::pmr::vector<Block> blocks(pool);
  std::pmr::map<int64_t, size_t> segments(pool);
  std::pmr::map<std::array<int64_t, 3>, size_t> merged(pool);
  for (const Block& block : window.blocks)
    if (block.kind == kSegment && block.size > 0) segments.emplace(block.address, segments.size() + 1);
  size_t idle = 0;
  for (Block block : window.blocks) {
    block.padding = block.size > 0 ? -block.size & (kBlockUnit - 1) : 0;
    bool is_idle = block.kind == kTensor && block.size > 0 && block.born <= window.start && block.died == kNever;
    if (is_idle && ++idle > kMaxIdleBlocks) {
      auto above = segments.upper_bound(block.address);
      int64_t segment = above == segments.begin() ? 0 : std::prev(above)->second;
      auto [found, is_new] = merged.insert({{segment, block.context, block.label}, blocks.size()});
      if (!is_new) {
        blocks[found->second].size += block.size, blocks[found->second].padding += block.padding;
        continue;
      }
    }
    blocks.push_back(block);
  }
  std::sort(blocks.begin(), blocks.end(), [](const Block& a, const Block& b) { return a.born < b.born; });
  return blocks;
}

// The readers below return how many numbers there are, and write only if all of them fit.
template <typename Row>
int64_t copy_out(const std::pmr::vector<Row>& rows, int64_t* out, int64_t room) {
  int64_t count = rows.size() * sizeof(Row) / sizeof *out;
  if (count && count <= room) std::memcpy(out, rows.data(), count * sizeof *out);
  return count;
}

}  // namespace

extern "C" {

// The allocators call this. A size below zero is a free.
void memleak_observe(int64_t device, int64_t address, int64_t size, int64_t kind) {
  if (!is_on || !size) return;
  const bool has_context = size > 0 && kind == kTensor;
  const int64_t stack = has_context ? state.current_stack() : 0;
  Guard guard(state.lock);
  const int64_t context = has_context && is_on ? current_context(stack) : 0;
  for (Journal& journal : state.journals) note(journal.devices[device], journal.slot, address, size, kind, context);
}

// The caller's first local is `witness`, which shows where a frame keeps its locals.
int64_t memleak_install(const Layout* layout, char* witness, int64_t (*current_stack)()) {
  state.layout = *layout, state.current_stack = current_stack;
  auto in_child = [] { is_on = false, state.lock.unlock(); };
  pthread_atfork([] { state.lock.lock(); }, [] { state.lock.unlock(); }, in_child);
  char* frame = top_frame();
  for (int64_t offset = 0; frame && offset < 512; offset += 8)
    if (field(frame, offset) == witness) return state.layout.locals = offset;
  return 0;
}

// Python is about to free the frames of daemon threads.
void memleak_stop() { is_on = false; }

Journal* memleak_open() {
  if (!state.callback) {
    auto scopes = {at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION};
    state.callback = at::addGlobalCallback(at::RecordFunctionCallback(enter, leave).scopes(scopes));
  }
  Guard guard(state.lock);
  state.origins.resize(kOrigins);
  is_on = true;
  return &state.journals.emplace_back();
}

void memleak_close(Journal* journal) {
  std::unique_lock guard(state.lock);
  state.journals.remove_if([&](Journal& one) { return &one == journal; });
  if (!state.journals.empty()) return;
  is_on = false;
  state.contexts = {}, state.modules = {};
  state.origins.clear(), state.ran_backward.clear();
  guard.unlock();
  at::removeCallback(std::exchange(state.callback, 0));
}

// Returns the sum of the devices' peaks in this step.
int64_t memleak_step_peak(Journal* journal) {
  Guard guard(state.lock);
  int64_t total = 0;
  for (auto& [_, device] : journal->devices) total += device.now.peak;
  return total;
}

// Keeps the step if it has the highest peak of its slot.
void memleak_end_step(Journal* journal, int64_t slot, int64_t next_slot) {
  Guard guard(state.lock);
  for (auto& [_, device] : journal->devices) device.end_step(slot);
  journal->slot = next_slot;
}

// Takes all steps so far as set-up.
void memleak_restart(Journal* journal) {
  Guard guard(state.lock);
  for (auto& [_, device] : journal->devices) {
    Window* windows = device.windows;
    if (windows[kMeasured].peak > windows[kSetup].peak) windows[kSetup] = windows[kMeasured];
    windows[kMeasured] = {}, windows[kMostActivations] = {};
  }
  journal->slot = kSetup;
}

void memleak_label(Journal* journal, int64_t index, int64_t address, int64_t label) {
  Guard guard(state.lock);
  Device& device = journal->devices[index];
  if (auto found = device.live.find(Device::key(address, kTensor)); found != device.live.end())
    if (device.now.blocks[found->second].label != label) device.change(found->second).label = label;
}

// Writes the window's five figures, and then its blocks.
int64_t memleak_window(int64_t* out, int64_t room, Journal* journal, int64_t device, int64_t slot) {
  Guard guard(state.lock);
  const Window& window = journal->devices[device].windows[slot];
  if (window.peak == -kNever) return 0;
  for (int64_t value : {window.peak, window.peak_at, window.start, window.refused, window.refused_at}) *out++ = value;
  return 5 + copy_out(summarised(window), out, room - 5);
}

int64_t memleak_table(int64_t* out, int64_t room, int64_t which) {
  Guard guard(state.lock);
  if (which == 0) return copy_out(state.contexts.rows, out, room);
  if (which == 1) return copy_out(state.modules.rows, out, room);
  if (which == 2) return copy_out(state.operators.rows, out, room);
  return which == 3 ? copy_out(state.ran_backward, out, room) : copy_out(state.names, out, room);
}
}
