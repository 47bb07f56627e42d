// Puts a wrapper in the place of each of torch's CUDA kernels, and of those that extensions register later.
#include <mutex>
#include <typeinfo>
#include <unordered_set>

#include "blocks.h"
#include "host_zeros.h"
#include "other_layouts.h"
#include "wrapper.h"

namespace emulator {
namespace {

using Key = c10::DispatchKey;

// The dispatcher holds its lock while it tells of an operator, so the wrapping waits for the next call.
struct Listener final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override { memleak_emulator_expect_kernels(); }
  void onOperatorDeregistered(const c10::OperatorHandle&) override {}
};

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// A kernel in Python does its work through other operators.
bool is_python(const c10::KernelFunction& kernel) {
  const c10::OperatorKernel* functor = kernel.boxed_kernel_func_.functor_.get();
  return functor && contains_one_of(typeid(*functor).name(), {"Python"});
}

// Returns whether there is nothing more to wait for. An extension may register its kernel later.
bool wrap(const c10::OperatorHandle& op) {
  const Traits traits(op);
  if (!traits.is_aten && !op.hasKernelForDispatchKey(Key::CUDA)) return false;
  for (Key key : {Key::CUDA, Key::SparseCUDA, Key::SparseCsrCUDA, Key::NestedTensorCUDA}) {
    bool on_copies = op.hasKernelForDispatchKey(key) && is_computed_on_copies(op.schema().name(), key);
    if (!on_copies && !(key == Key::CUDA && traits.is_wrapped)) continue;
    const c10::KernelFunction& kernel = op.operatorDef_->op.lookup(c10::DispatchKeySet(key));
    if (is_python(kernel) && !traits.launches_from_python) continue;
    auto wrapper =
        on_copies ? c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<OnCopies>(kernel))
                  : c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(op, traits, kernel));
    // A registration lasts as long as its handle, which is never freed.
    new auto(c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(wrapper),
                                                       std::nullopt, nullptr, "memleak's emulator"));
  }
  return true;
}

}  // namespace

void wrap_new_operators() {
  if (!has_new_kernels()) return;
  static std::mutex lock;
  static auto* seen = new std::unordered_set<c10::OperatorName>;
  auto& dispatcher = c10::Dispatcher::singleton();
  std::lock_guard guard(lock);
  [[maybe_unused]] static auto* listening =
      new auto(dispatcher.addRegistrationListener(std::make_unique<Listener>()));
  if (!take_new_kernels()) return;
  Silence silence;  // torch warns of each kernel that is replaced
  c10::WarningUtils::WarningHandlerGuard warnings(&silence);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames())
    if (auto op = dispatcher.findSchema(name); op && !seen->count(name) && wrap(*op)) seen->insert(name);
}

}  // namespace emulator

extern "C" void memleak_wrap_operators() {
  emulator::set_block_finder(emulator::Blocks::find);
  memleak_wrap_host_operators();
  emulator::wrap_new_operators();
}
