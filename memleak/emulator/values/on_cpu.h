// Runs an operator on the CPU on the card's behalf.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <optional>
#include <thread>

#include "arguments.h"

namespace emulator {

// Makes an operation, or none, the thread's current one while it lives.
class Within {
 public:
  explicit Within(Operation* operation) : outer_(std::exchange(current_operation(), operation)) {}
  ~Within() { current_operation() = outer_; }

 private:
  Operation* outer_;
};

// While one lives, the program's modes, autocast, autograd, profiler and memory counters see nothing.
class Hidden {
 public:
  Hidden() : was_computing_(std::exchange(*memleak_emulator_computing(), true)) {}
  ~Hidden() { *memleak_emulator_computing() = was_computing_; }

 private:
  static c10::DispatchKeySet excluded() {
    using Key = c10::DispatchKey;
    return c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
           c10::DispatchKeySet({Key::Python, Key::PythonTLSSnapshot});
  }

  bool was_computing_;
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, excluded()};
  at::DisableRecordFunctionGuard profiler_;
};

// A reference is Python, and may use autograd, so it gets the state that a new thread has.
inline const at::ThreadLocalState& fresh_thread_state() {
  static const at::ThreadLocalState* state = [] {
    at::ThreadLocalState* made;
    std::thread([&] { made = new at::ThreadLocalState; }).join();
    return made;
  }();
  return *state;
}

// Returns the operator that references/ defines in place of a CPU kernel that is missing or unlike CUDA's.
inline std::optional<c10::OperatorHandle> find_reference(const c10::OperatorName& name) {
  static std::atomic<bool> is_loaded{false};
  if (!is_loaded) {
    at::ThreadLocalStateGuard state(fresh_thread_state());
    char unused[1];
    call_python("references", "register_all", unused, sizeof unused);
    is_loaded = true;
  }
  if (name.name.rfind("aten::", 0) != 0) return std::nullopt;
  return c10::Dispatcher::singleton().findSchema(
      {"memleak_reference::" + name.name.substr(6), name.overload_name});
}

// Returns the form of an operator that writes into a given tensor. Only a structured operator, which torch
// gives this composite kernel, is sure to do the same in both forms.
inline std::optional<c10::OperatorHandle> find_out_form(const c10::OperatorHandle& op) {
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional))
    return std::nullopt;
  const c10::FunctionSchema& schema = op.schema();
  auto is_same = [](auto& one, auto& other) {
    return one.name() == other.name() && *one.type() == *other.type();
  };
  // A loss computes into a tensor of its input's shape first, and would warn as it resized the one given.
  if (schema.argumentIndexWithName("reduction") && schema.name().find("backward") == std::string::npos)
    return std::nullopt;
  if (schema.is_mutable() || schema.returns().size() != 1 ||
      *schema.returns()[0].type() != *c10::TensorType::get())
    return std::nullopt;
  for (const std::string& overload :
       {schema.overload_name() + "_out", std::string("out"), std::string("grad_input")}) {
    auto form = c10::Dispatcher::singleton().findSchema({schema.name(), overload});
    if (!form || !form->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    const auto &given = schema.arguments(), &wanted = form->schema().arguments();
    if (wanted.size() == given.size() + 1 && wanted.back().is_out() &&
        std::equal(given.begin(), given.end(), wanted.begin(), is_same))
      return form;
  }
  return std::nullopt;
}

struct Computed {
  Stack arguments, results;
};

}  // namespace emulator
