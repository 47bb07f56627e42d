// Gives an operator real values. Its CUDA kernel runs first, so that it checks its arguments and allocates as
// it does on a card, and then the CPU's kernel computes what it would have.
#pragma once

#include <atomic>

#include "made_up.h"
#include "on_cpu.h"
#include "randomness.h"
#include "traits.h"

namespace emulator {

// Wraps the operators that were registered since the last call.
void wrap_new_operators();

class Wrapper final : public c10::OperatorKernel {
 public:
  Wrapper(const c10::OperatorHandle& op, const Traits& traits, c10::KernelFunction kernel)
      : op_(op),
        name_(op.schema().name()),
        traits_(traits),
        kernel_(std::move(kernel)),
        needs_inner_values_(traits.shape_depends_on_values && !traits.counts) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, Stack* stack) {
    Operation* outer = current_operation();
    if (traits_.allocates_only) {
      kernel_.callBoxed(op_, keys, stack);
      return set_content(stack->back().toTensor(), Content::Known);
    }
    // An operator that a dry one calls is dry too, unless its caller needs a length from it.
    if (outer && outer->dry && !traits_.counts) return run_inner(*outer, keys, stack);
    if (traits_.is_item) return outer ? kernel_.callBoxed(op_, keys, stack) : read_item(keys, stack);
    if (!outer) wrap_new_operators();

    const Stack arguments(stack->end() - op_.schema().arguments().size(), stack->end());
    const size_t base = stack->size() - arguments.size();
    const Content given = content_of_inputs(arguments);
    // An error is the program's only if its own values gave it.
    const bool may_raise = !outer && given == Content::Known;
    const auto randomness = traits_.is_random ? std::make_unique<Randomness>(arguments) : nullptr;
    const Randomness* random = randomness.get();
    std::optional<Computed> computed;
    Operation operation;
    if (traits_.counts) {
      if (given != Content::Unknown) computed = compute(arguments, random, may_raise);
      if (outer && outer->launched) outer->guessed = outer->miscounted = true;
      operation.count = computed ? length_of(*computed) : 0;
    }

    try {
      run_cuda_kernel(operation, arguments, keys, stack);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
      if (!operation.guessed || given == Content::Unknown || outer ||
          !replace_cuda_kernel(arguments, given, random, base, stack))
        throw;
      return;
    }

    c10::ArrayRef<IValue> results(stack->data() + base, stack->size() - base);
    if (traits_.is_zeroing && zero(arguments[0].toTensor())) return;
    // What decides a shape, or goes to the host, is needed whatever its size.
    const bool steers = traits_.shape_depends_on_values || traits_.returns_to_host || operation.miscounted ||
                        (operation.guessed && !traits_.is_aten) ||
                        (traits_.is_copy && copies_to_host(arguments));
    Content made = given;
    if (!traits_.counts && given != Content::Unknown) {
      if (steers || is_affordable(arguments, results, given)) {
        computed = compute(arguments, random, may_raise, results);
      } else if (is_worth_working_out(arguments, results, given)) {
        computed = compute(arguments, random, false, results);
        made = std::max(given, Content::Presumed);
      }
    }
    if (given != Content::Known) note(Note::Inherited, "");
    if (steers && (!outer || traits_.counts))
      note_steering(arguments, operation, computed ? given : Content::Unknown);
    if (!computed) {
      leave_unknown(arguments, results, operation, given);
      return make_up(op_.schema(), traits_, arguments, results, random ? random->offset() : 0);
    }
    if (traits_.returns_to_host) return void(stack->back() = computed->results[0]);
    deliver(*computed, arguments, results, operation, made);
  }

 private:
  static constexpr size_t kPlaceholderBytes = 1 << 20;
  // Room for a table of tokens by experts, which is the largest thing that routing makes of its indices.
  static constexpr size_t kDerivedIndexBytes = 256 << 20;

  struct Forms {
    std::optional<c10::OperatorHandle> reference, out;
  };

  void run_inner(Operation& outer, c10::DispatchKeySet keys, Stack* stack) {
    bool had_launched = outer.launched;  // what an inner operator launches could be computed after all
    kernel_.callBoxed(op_, keys, stack);
    outer.launched = had_launched;
  }

  static const char* form_of(const Tensor& tensor, const char* integers) {
    return tensor.scalar_type() == c10::kBool ? "flags" : is_integral(tensor) ? integers : "floats";
  }

  void read_item(c10::DispatchKeySet keys, Stack* stack) {
    const Tensor tensor = stack->back().toTensor();
    Operation operation;
    operation.dry = false;
    {
      Within within(&operation);
      kernel_.callBoxed(op_, keys, stack);
    }
    note_read(content_of(tensor), form_of(tensor, "integer"));
  }

  void note_steering(const Stack& arguments, const Operation& operation, Content content) const {
    if (content == Content::Known) return;
    if (traits_.is_copy) return note_read(content, form_of(arguments[1].toTensor(), "integers"));
    if (traits_.returns_to_host) return note_read(content, "flags");
    if (traits_.is_sized_by_first) {
      std::optional<int> size = op_.schema().argumentIndexWithName("output_size");
      if (size && !arguments[*size].isNone()) return;
      return note_read(traits_.counts ? content : content_of(arguments[0].toTensor()), "shape");
    }
    // torch's others, such as the CTC loss, take their shapes from lengths that the host has.
    if (!traits_.is_aten || operation.miscounted) note_read(content, "shape");
  }

  // A kernel that reads back what its inner operators made is run again with those computed.
  void run_cuda_kernel(Operation& operation, const Stack& arguments, c10::DispatchKeySet keys, Stack* stack) {
    const size_t base = stack->size() - arguments.size();
    operation.is_copy = traits_.is_copy;
    operation.dry = !needs_inner_values_;
    auto must_repeat = [&] { return operation.answerable && !traits_.updates_arguments; };
    try {
      Within within(&operation);
      kernel_.callBoxed(op_, keys, stack);
    } catch (const c10::Error&) {
      if (!must_repeat()) throw;
    }
    if (!must_repeat()) return;
    needs_inner_values_ = true;
    operation = {};
    stack->resize(base);
    stack->insert(stack->end(), arguments.begin(), arguments.end());
    run_cuda_kernel(operation, arguments, keys, stack);
  }

  // A kernel that rejects the answers it was given leaves only its results to be allocated.
  bool replace_cuda_kernel(const Stack& arguments, Content given, const Randomness* random, size_t base,
                           Stack* stack) {
    std::optional<Computed> computed =
        op_.schema().is_mutable() ? std::nullopt : compute(arguments, random, given == Content::Known);
    if (!computed) return false;
    note(Note::Guessed, name_.c_str());
    stack->resize(base);
    for (const IValue& result : computed->results)
      stack->push_back(result.isTensor() ? result.toTensor().to(c10::Device(c10::kCUDA, current_device()))
                                         : result);
    for (size_t at = base; at < stack->size(); ++at)
      each_tensor((*stack)[at], [&](auto& tensor) { set_content(tensor, given); });
    return true;
  }

  Content content_of_inputs(const Stack& arguments) const {
    Content worst = Content::Known;
    for (size_t at = traits_.overwrites; any_unknown() && at < arguments.size(); ++at)
      if (!op_.schema().arguments()[at].is_out())
        each_tensor(arguments[at], [&](auto& tensor) {
          if (worst != Content::Unknown) worst = std::max(worst, content_of(tensor));
        });
    return worst;
  }

  static bool copies_to_host(const Stack& arguments) { return !arguments[0].toTensor().is_cuda(); }

  static size_t largest_tensor(const Stack& arguments, c10::ArrayRef<IValue> results) {
    size_t largest = 0;
    auto measure = [&](const Tensor& tensor) {
      largest = std::max(largest, is_on_card(tensor) ? size_t(tensor.nbytes()) : 0);
    };
    for (const IValue& value : arguments) each_tensor(value, measure);
    for (const IValue& value : results) each_tensor(value, measure);
    return largest;
  }

  bool is_affordable(const Stack& arguments, c10::ArrayRef<IValue> results, Content given) const {
    size_t largest = largest_tensor(arguments, results);
    if (traits_.is_copy ? may_copy(largest) : may_compute(largest)) return true;
    if (given == Content::Known) note(Note::Skipped, name_.c_str());
    return false;
  }

  // Masks, counts and indices decide shapes later on, so they are carried past the limit that `values` sets.
  bool is_worth_working_out(const Stack& arguments, c10::ArrayRef<IValue> results, Content given) const {
    bool gives_indices = !results.empty();
    for (const IValue& value : results)
      each_tensor(value, [&](auto& tensor) { gives_indices &= !tensor.defined() || is_integral(tensor); });
    gives_indices |= traits_.picks;
    size_t largest = largest_tensor(arguments, results);
    if (given == Content::Plausible) return gives_indices ? largest <= kDerivedIndexBytes : may_copy(largest);
    return gives_indices ? may_copy(largest) : traits_.decides && largest <= kPlaceholderBytes;
  }

  static bool zero(const Tensor& tensor) {
    if (!tensor.is_non_overlapping_and_dense()) return false;
    Span span(tensor);
    // Once values are unknown, most zeros are never looked at, and touching their pages is what costs.
    bool is_used_soon = may_copy(span.size) && !any_unknown();
    is_used_soon ? void(memset(span.start, 0, span.size)) : clear(span.start, span.size);
    return set_content(tensor, Content::Known), true;
  }

  int64_t length_of(const Computed& computed) const {
    const Tensor& result = computed.results[0].toTensor();
    std::optional<int> axis = op_.schema().argumentIndexWithName("dim");
    return result.dim()
               ? result.size(axis && computed.arguments[*axis].isInt() ? computed.arguments[*axis].toInt()
                                                                       : 0)
               : 1;
  }

  Computed call_cpu_kernel(const Stack& arguments, const Randomness* random, bool is_second_try,
                           c10::ArrayRef<IValue> results = {}) {
    Hidden hidden;
    Within within(nullptr);
    const Forms& forms = find_forms();
    std::optional<at::ThreadLocalStateGuard> state;
    if (forms.reference) state.emplace(fresh_thread_state());
    std::optional<at::Generator> generator = random ? random->generator() : std::nullopt;
    std::optional<int> generator_at = random ? op_.schema().argumentIndexWithName("generator") : std::nullopt;
    std::optional<Lent> lent;
    if (generator && !generator_at) lent.emplace(*generator);
    Translator translate(traits_.widens || is_second_try);
    Computed computed;
    computed.arguments.reserve(arguments.size());
    for (size_t at = 0; at < arguments.size(); ++at)
      computed.arguments.push_back(
          arguments[at].isGenerator()
              ? IValue()
              : translate(arguments[at], op_.schema().arguments()[at], traits_.counts || is_second_try));
    if (generator && generator_at) computed.arguments[*generator_at] = *generator;
    computed.results.reserve(arguments.size() + 1);
    computed.results = computed.arguments;
    // Computing straight into the CUDA kernel's result spares a copy.
    if (forms.out && !is_second_try && !results.empty() && is_on_card(results[0].toTensor()) &&
        !(traits_.widens && is_narrow(results[0].toTensor().scalar_type()))) {
      computed.results.push_back(alias_on_cpu(results[0].toTensor()));
      forms.out->callBoxed(computed.results);
    } else {
      forms.reference.value_or(op_).callBoxed(computed.results);
    }
    return computed;
  }

  // Looking takes the GIL, so no lock may be held meanwhile. Threads that race find the same.
  const Forms& find_forms() {
    if (!forms_) {
      auto reference = find_reference(op_.operator_name());
      forms_ = new Forms{reference,
                         reference || traits_.shape_depends_on_values ? std::nullopt : find_out_form(op_)};
    }
    return *forms_;
  }

  // CUDA kernels take more types, and mixes of types, than the CPU's, so a second try is made in 32 bits.
  std::optional<Computed> compute(const Stack& arguments, const Randomness* random, bool may_raise,
                                  c10::ArrayRef<IValue> results = {}) {
    std::exception_ptr failure;
    bool is_missing = false;
    for (bool is_second_try : {false, true}) {
      if (!is_second_try && needs_second_try(arguments)) continue;
      try {
        Computed computed = call_cpu_kernel(arguments, random, is_second_try, results);
        if (failure) failed_types_ = types_of(arguments);
        return computed;
      } catch (const c10::NotImplementedError&) {
        failure = std::current_exception(), is_missing = true;
      } catch (const c10::Error& error) {
        failure = std::current_exception(), is_missing = !is_about_values(error);
      } catch (const std::exception&) {
        failure = std::current_exception(), is_missing = true;
      }
    }
    if (!may_raise) return std::nullopt;  // an inner operator may have been given what a kernel never wrote
    if (!is_missing) std::rethrow_exception(failure);
    if (getenv("MEMLEAK_EMULATOR_RAISES"))
      std::rethrow_exception(failure);  // for those who write a reference
    note(Note::NotComputed, name_.c_str());
    return std::nullopt;
  }

  // A real card stops at these with a device-side assertion.
  bool is_about_values(const c10::Error& error) const {
    return dynamic_cast<const c10::IndexError*>(&error) || dynamic_cast<const c10::LinAlgError*>(&error) ||
           name_ == "aten::_assert_async" ||
           contains_one_of(error.msg(), {"out of bounds", "out of range", "between 0 and 1",
                                         "probability tensor", "invalid multinomial"});
  }

  // An exception costs as much as many operators, so the types that failed last are not tried again.
  static uint64_t types_of(const Stack& arguments) {
    uint64_t hash = 1;
    for (const IValue& value : arguments)
      each_tensor(value, [&](auto& tensor) {
        hash = hash * 61 + (tensor.defined() ? int(tensor.scalar_type()) : 60);
      });
    return hash;
  }
  bool needs_second_try(const Stack& arguments) const {
    return failed_types_ && failed_types_ == types_of(arguments);
  }

  void deliver(const Computed& computed, const Stack& arguments, c10::ArrayRef<IValue> results,
               const Operation& operation, Content content) {
    const c10::FunctionSchema& schema = op_.schema();
    for (size_t at = 0; at < arguments.size(); ++at)
      if (traits_.writes(schema, arguments, at))
        deliver(arguments[at], computed.arguments[at], operation, content);
    for (size_t at = 0; at < results.size(); ++at)
      if (!schema.returns()[at].alias_info()) deliver(results[at], computed.results[at], operation, content);
  }

  void deliver(const IValue& targets, const IValue& values, const Operation& operation, Content content) {
    Tensors sources;
    each_tensor(values, [&](auto& tensor) { sources.push_back(tensor); });
    size_t at = 0;
    each_tensor(targets, [&](const Tensor& target) {
      Tensor source = at < sources.size() ? sources[at++] : Tensor();
      if (!target.defined()) return;
      if (source.defined() && source.numel() != target.numel() && operation.guessed) {
        note(Note::Guessed, name_.c_str());
        target.resize_(source.sizes());
      }
      // A reference gives None for what only CUDA's own backward kernel would read.
      if (!source.defined() || !target.numel()) return set_content(target, content);
      if (source.numel() != target.numel())
        return note(Note::NotComputed, name_.c_str()), forget(target, true);
      if (!is_in_place(target, source)) {
        Hidden hidden;
        write(target, source);
      }
      set_content(target, content);
    });
  }

  void leave_unknown(const Stack& arguments, c10::ArrayRef<IValue> results, const Operation& operation,
                     Content given) {
    const c10::FunctionSchema& schema = op_.schema();
    if (traits_.is_copy && copies_to_host(arguments)) return void(call_cpu_kernel(arguments, nullptr, false));
    bool has_placeholders = traits_.decides && given == Content::Unknown &&
                            largest_tensor(arguments, results) <= kPlaceholderBytes && !is_idle_copy(arguments) &&
                            compute_placeholders(arguments, results, operation);
    auto forget_result = [&](const Tensor& tensor, bool is_overwritten) {
      if (has_placeholders && is_on_card(tensor) && tensor.is_floating_point()) remove_nans(tensor);
      forget(tensor, is_overwritten && !has_placeholders);
    };
    for (size_t at = 0; at < arguments.size(); ++at)
      if (traits_.writes(schema, arguments, at))
        each_tensor(arguments[at], [&](auto& tensor) {
          forget_result(tensor, schema.arguments()[at].is_out() || traits_.overwrites);
        });
    for (size_t at = 0; at < results.size(); ++at)
      if (!schema.returns()[at].alias_info())
        each_tensor(results[at], [&](auto& tensor) {
          if (!is_argument(tensor, arguments)) forget_result(tensor, true);
        });
  }

  // Were every unknown result zero, `x == x` would be false, checks would fail and loops would never end.
  // So small comparisons and the like are worked out on the zeros, and their results stay unknown.
  bool compute_placeholders(const Stack& arguments, c10::ArrayRef<IValue> results,
                            const Operation& operation) {
    std::optional<Computed> computed = compute(arguments, nullptr, false, results);
    if (computed) deliver(*computed, arguments, results, operation, Content::Unknown);
    return computed.has_value();
  }

  // Mixed precision casts every weight and gradient at every step, and no condition is made of those.
  bool is_idle_copy(const Stack& arguments) const {
    constexpr size_t kCheapBytes = 16 << 10;
    if (!traits_.is_copy) return false;
    const Tensor &target = arguments[0].toTensor(), &source = arguments[1].toTensor();
    if (target.nbytes() <= kCheapBytes || !is_on_card(source) || !target.is_non_overlapping_and_dense())
      return false;
    Span span(source);
    return (is_narrow(target.scalar_type()) && source.scalar_type() == c10::kFloat) ||
           is_untouched(span.start, span.size);
  }

  // 0 / 0 must not make a script give up, or a GradScaler skip its steps.
  static void remove_nans(const Tensor& tensor) {
    if (c10::isFloat8Type(tensor.scalar_type())) return;
    Hidden hidden;
    Tensor alias = alias_on_cpu(tensor);
    if (!tensor.is_non_overlapping_and_dense()) return void(alias.masked_fill_(alias.isnan(), 0));
    alias.nan_to_num_(0, INFINITY, -INFINITY);  // in one pass
  }

  // Results are zeroed, so that a run does not depend on what lay there before.
  static void forget(const Tensor& tensor, bool is_overwritten) {
    Span span(tensor);
    if (is_overwritten && span.size && tensor.is_non_overlapping_and_dense()) clear(span.start, span.size);
    set_unknown(span.start, span.size, true);
  }

  // Some operators return an argument without saying so.
  static bool is_argument(const Tensor& result, const Stack& arguments) {
    if (!is_on_card(result) || (result.use_count() == 1 && result.storage().use_count() == 1)) return false;
    bool found = false;
    for (const IValue& value : arguments)
      each_tensor(value, [&](auto& tensor) { found |= is_on_card(tensor) && tensor.is_alias_of(result); });
    return found;
  }

  const c10::OperatorHandle op_;
  const std::string name_;
  const Traits traits_;
  const c10::KernelFunction kernel_;
  std::atomic<bool> needs_inner_values_;
  std::atomic<uint64_t> failed_types_{0};
  std::atomic<const Forms*> forms_{nullptr};
};

}  // namespace emulator
