// Looks on as operators run, to tell three things that no allocator can: which blocks were made afresh and which
// from the one that they replace, which blocks are used at all, and which autograd nodes get a backward pass.
// operators.py loads it with ctypes.
#define NDEBUG  // as torch is built, or RecordFunction has other fields
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

#include "../../system/native/pages.h"

namespace {

constexpr size_t kMaxStorages = 1 << 20;  // further ones are not known to be fresh
constexpr size_t kMaxOrigins = 4;         // of one storage, the nearest first
constexpr int64_t kMostLengthening = 16;  // times its length, that a copy of an unknown origin may have
enum Interest { kOrigins, kUses, kBackward };

using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;
using Makers = std::array<const char*, 2>;  // the operators that made a storage and its forerunner; null if unseen

// A storage of an earlier step, from which something was computed.
struct Origin {
  c10::StorageImpl* storage;
  int64_t serial, size;
  Makers makers;
};

struct Origins {
  std::array<Origin, kMaxOrigins> items;
  size_t count = 0;

  Origin* begin() { return items.data(); }
  Origin* end() { return items.data() + count; }
  void add(const Origin& origin) {
    auto is_same = [&](Origin& known) { return known.serial == origin.serial; };
    if (count < kMaxOrigins && std::none_of(begin(), end(), is_same)) items[count++] = origin;
  }
};

struct Entry {
  Weak storage;
  int64_t serial, born, size;
  Makers makers;
  bool is_fresh;
  Origins origins;
};

struct Nodes {
  int64_t first, end;  // sequence numbers
  bool has_run;
};

struct State {
  std::mutex lock;  // whoever holds it never waits for the GIL
  Pages pages;
  std::pmr::unsynchronized_pool_resource pool{&pages};
  int readers[3] = {};  // by interest
  at::CallbackHandle callbacks[3] = {};
  int64_t step = 0, serials = 0;
  std::pmr::unordered_map<c10::StorageImpl*, Entry> entries{&pool};
  std::pmr::unordered_set<int64_t> used{&pool};  // addresses
  std::pmr::vector<Nodes> nodes{&pool};
};

State& state = *new State;  // never destroyed: tensors outlive statics
using Guard = std::lock_guard<std::mutex>;

// The outermost operator that this thread is in. What it calls in turn adds nothing.
thread_local struct {
  const at::RecordFunction* record;
  Origins origins;
  bool is_opaque;  // a sparse input, say, whose storages cannot be seen
} running;

// Calls `visit` for each tensor, with null where it has no plain storage.
template <typename Values, typename Visit>
void for_storages(const Values& values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isList()) for_storages(value.toListRef(), visit);
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    c10::TensorImpl* tensor = value.unsafeToTensorImpl();
    if (tensor->is_wrapped_number()) continue;
    c10::StorageImpl* storage = tensor->unsafe_storage().unsafeGetStorageImpl();
    bool is_traced = tensor->is_python_dispatch() || tensor->key_set().has(c10::DispatchKey::Functionalize);
    bool is_real = storage && storage->device_type() != c10::kMeta && !storage->sym_nbytes().is_heap_allocated();
    visit(is_real && !is_traced ? storage : nullptr);
  }
}

// Borrowed memory, such as NumPy's, cannot be resized, and no allocator of torch's counts it.
Entry* entry_of(c10::StorageImpl* storage, const char* maker) {
  if (auto known = state.entries.find(storage); known != state.entries.end()) return &known->second;
  if (!storage || (storage->device().is_cpu() && !storage->resizable())) return nullptr;
  if (state.entries.size() >= kMaxStorages) return nullptr;
  Weak weak(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
  Entry entry{std::move(weak), ++state.serials, maker ? state.step : -1, 0, {maker}, maker != nullptr};
  return &state.entries.emplace(storage, std::move(entry)).first->second;
}

// Custom functions, compiled graphs and the autograd engine's own work are recorded too.
bool is_operator(std::string_view name) { return name.find("::") != name.npos && name.rfind("autograd::", 0) != 0; }

std::unique_ptr<at::ObserverContext> note_inputs(const at::RecordFunction& record) {
  if (running.record || !is_operator(record.name())) return nullptr;
  running = {&record};
  Guard guard(state.lock);
  if (!state.readers[kOrigins]) return nullptr;
  Origins inherited;
  for_storages(record.inputs(), [&](c10::StorageImpl* storage) {
    running.is_opaque |= !storage;
    Entry* entry = entry_of(storage, nullptr);
    if (!entry) return;
    if (entry->born != state.step) return running.origins.add({storage, entry->serial, int64_t(storage->nbytes()), entry->makers});
    for (Origin& origin : entry->origins) inherited.add(origin);
  });
  for (Origin& origin : inherited) running.origins.add(origin);
  return nullptr;
}

void note_outputs(const at::RecordFunction& record, at::ObserverContext*) {
  if (running.record != &record) return;
  running.record = nullptr;
  Guard guard(state.lock);
  if (!state.readers[kOrigins]) return;
  for_storages(record.outputs(), [&](c10::StorageImpl* storage) {
    Entry* entry = entry_of(storage, running.is_opaque ? nullptr : record.name());
    if (!entry || entry->born != state.step) return;
    Origins earlier = std::exchange(entry->origins, running.origins);
    for (Origin& origin : earlier) entry->origins.add(origin);
  });
}

std::unique_ptr<at::ObserverContext> note_uses(const at::RecordFunction& record) {
  Guard guard(state.lock);
  for_storages(record.inputs(), [](c10::StorageImpl* storage) {
    if (storage) state.used.insert(int64_t(storage->_mutable_data_ptr_no_checks().get()));
  });
  return nullptr;
}

std::unique_ptr<at::ObserverContext> note_node(const at::RecordFunction& record) {
  Guard guard(state.lock);
  for (Nodes& nodes : state.nodes) nodes.has_run |= nodes.first <= record.seqNr() && record.seqNr() < nodes.end;
  return nullptr;
}

at::RecordFunctionCallback callback_for(int64_t interest) {
  if (interest == kBackward) return at::RecordFunctionCallback(note_node).scopes({at::RecordScope::BACKWARD_FUNCTION});
  auto callback = interest == kUses ? at::RecordFunctionCallback(note_uses)
                                    : at::RecordFunctionCallback(note_inputs, note_outputs).needsOutputs(true);
  return callback.needsInputs(true).scopes({at::RecordScope::FUNCTION});
}

// A storage is a copy of an origin that has died, if the same operator made both: that can go on for ever. A batch
// that becomes logits cannot. An origin whose making was not seen may have had any maker, if it is of like size.
void settle(Entry& entry, int64_t size) {
  Origins alive;
  for (Origin& origin : entry.origins) {
    auto found = state.entries.find(origin.storage);
    if (found != state.entries.end() && found->second.serial == origin.serial && !found->second.storage.expired()) {
      alive.add(origin);
    } else if (entry.is_fresh) {
      bool is_alike = origin.makers[0] == entry.makers[0] || origin.makers[1] == entry.makers[0];
      entry.is_fresh = origin.makers[0] ? !is_alike : size > kMostLengthening * origin.size;
      entry.makers[1] = origin.makers[0];
    }
  }
  entry.origins = alive;
}

int64_t number_of(c10::Device device) { return device.is_cuda() ? device.index() : device.is_cpu() ? -1 : -2; }

}  // namespace

extern "C" {

void memleak_install() {
  auto unlock = [] { state.lock.unlock(); };
  pthread_atfork([] { state.lock.lock(); }, unlock, unlock);
}

void memleak_open(int64_t interest) {
  if (!state.readers[interest]++) state.callbacks[interest] = at::addGlobalCallback(callback_for(interest));
}

void memleak_close(int64_t interest) {
  if (--state.readers[interest]) return;
  at::removeCallback(state.callbacks[interest]);
  std::pmr::vector<Weak> dropped(&state.pages);  // after the lock, since a storage's end may run Python
  Guard guard(state.lock);
  if (interest == kUses) state.used.clear();
  if (interest == kBackward) state.nodes.clear();
  if (interest != kOrigins) return;
  for (auto& [_, entry] : state.entries) dropped.push_back(std::move(entry.storage));
  state.entries.clear();
}

// Ends a step, and writes the fresh bytes of each device, from sim and the CPU up.
void memleak_end_step(int64_t* out, int64_t room) {
  std::vector<Weak> dead;  // as above, these two outlast the lock
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> alive;
  Guard guard(state.lock);
  std::fill_n(out, room, 0);
  for (auto at = state.entries.begin(); at != state.entries.end();) {
    Entry& entry = at->second;
    if (c10::StorageImpl* storage = alive.emplace_back(entry.storage.lock()).get()) {
      int64_t size = storage->nbytes(), slot = number_of(storage->device()) + 2;
      settle(entry, size);
      entry.is_fresh &= entry.born == state.step || size <= entry.size;  // resize_ copies
      entry.size = size;
      if (entry.is_fresh && slot < room) out[slot] += size;
      ++at;
    } else {
      dead.push_back(std::move(entry.storage));
      at = state.entries.erase(at);
    }
  }
  ++state.step;
}

// Writes the addresses of the fresh storages, if all of them fit, and returns their number.
int64_t memleak_fresh(int64_t* out, int64_t room) {
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> fresh;
  Guard guard(state.lock);
  for (auto& [_, entry] : state.entries)
    if (entry.is_fresh && entry.born != state.step && !fresh.emplace_back(entry.storage.lock())) fresh.pop_back();
  if (int64_t(fresh.size()) <= room)
    for (auto& storage : fresh) *out++ = int64_t(storage->_mutable_data_ptr_no_checks().get());
  return fresh.size();
}

int64_t memleak_is_used(int64_t address) {
  Guard guard(state.lock);
  return state.used.count(address);
}

int64_t memleak_watch_nodes(int64_t first, int64_t end) {
  Guard guard(state.lock);
  state.nodes.push_back({first, end, false});
  return state.nodes.size() - 1;
}

int64_t memleak_has_run(int64_t number) {
  Guard guard(state.lock);
  return state.nodes[number].has_run;
}
}
