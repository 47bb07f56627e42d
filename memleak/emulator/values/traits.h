// What the emulator has to know about each of torch's operators.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <initializer_list>
#include <string_view>

namespace emulator {

inline bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

inline bool contains_one_of(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::any_of(parts.begin(), parts.end(), [&](auto part) { return name.find(part) != name.npos; });
}

struct Traits {
  bool is_aten;
  bool is_wrapped;
  bool launches_from_python;  // its CUDA kernel is Python, but does not work through other operators
  bool allocates_only;  // its result is uninitialised on a real card too
  bool is_copy;
  bool is_zeroing;  // exact at any size, since untouched pages are zero
  bool overwrites;  // it writes its first argument without reading it
  bool counts;      // its CUDA kernel asks the card for the length of its result
  bool shape_depends_on_values;
  bool is_sized_by_first;  // the values of its first argument, and no others, give the shape of its result
  bool returns_to_host;
  bool is_item;
  bool picks;  // its last result holds positions along an axis of its first argument
  bool may_check;  // it is, or can be, a check for NaN or infinity
  bool flags_overflow;
  bool widens;  // the CPU's 16-bit kernel is far slower than its 32-bit one
  bool is_random;
  bool decides;  // it is cheap, safe on any input, and of the kind that conditions are made of
  bool updates_statistics;
  bool updates_arguments = false;  // other than those that are only outputs

  explicit Traits(const c10::OperatorHandle& op) {
    const c10::FunctionSchema& schema = op.schema();
    std::string_view name = schema.name();
    is_aten = name.substr(0, 6) == "aten::";
    if (is_aten) name.remove_prefix(6);
    launches_from_python = is_one_of(name.substr(0, name.find(':')), {"bitsandbytes", "memleak_kernels"});

    allocates_only = is_one_of(name, {"empty", "empty_strided"});
    is_copy = name == "copy_";
    is_zeroing = name == "zero_";
    overwrites =
        is_copy || is_zeroing ||
        is_one_of(name, {"fill_", "_foreach_zero_", "_foreach_copy_", "normal_", "uniform_", "random_",
                         "bernoulli_", "exponential_", "cauchy_", "geometric_", "log_normal_"});
    counts = is_one_of(name, {"nonzero", "_unique", "_unique2", "unique_consecutive", "unique_dim",
                              "unique_dim_consecutive"});
    // Indexing by a mask has the tag too, but gets its shape from `nonzero`.
    shape_depends_on_values =
        counts || (op.hasTag(at::Tag::dynamic_output_shape) && !is_one_of(name, {"index", "masked_select"}));
    is_sized_by_first = counts || is_one_of(name, {"bincount", "repeat_interleave"});
    is_item = name == "_local_scalar_dense";
    returns_to_host = is_item || is_one_of(name, {"equal", "_nested_tensor_from_mask_left_aligned"});
    picks = is_one_of(name, {"topk", "sort", "argsort", "argmax", "argmin", "multinomial", "kthvalue", "mode"}) ||
            (is_one_of(name, {"max", "min", "median", "nanmedian"}) && schema.returns().size() == 2);
    may_check = is_one_of(name, {"isnan", "isinf", "isposinf", "isneginf", "eq", "ne"});
    flags_overflow = name == "_amp_foreach_non_finite_check_and_unscale_";
    widens = is_one_of(name, {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addmv",
                              "_addmm_activation"}) ||
             contains_one_of(name, {"conv", "attention", "cudnn"});
    bool is_convolution = is_one_of(name, {"convolution", "_convolution", "convolution_backward"});
    decides =
        op.hasTag(at::Tag::pointwise) ||
        is_one_of(name, {"copy_", "fill_", "cat", "all", "any", "sum", "mean", "max", "min", "amax", "amin",
                         "cumsum", "isin", "where", "masked_fill_", "softplus", "_softmax", "_log_softmax",
                         "arange"});
    updates_statistics = contains_one_of(name, {"batch_norm"}) && !contains_one_of(name, {"backward"});
    is_random = op.hasTag(at::Tag::nondeterministic_seeded);

    bool has_output = false, is_view = op.hasTag(at::Tag::inplace_view) && !is_copy;
    for (const c10::Argument& argument : schema.arguments()) {
      if (!argument.alias_info()) continue;
      (is_written(argument) ? has_output : is_view) = true;
      updates_arguments |= is_written(argument) && !argument.is_out();
    }
    for (const c10::Argument& result : schema.returns())
      has_output |= contains_one_of(result.type()->str(), {"Tensor"});

    // These change no value, or only through operators that are wrapped themselves.
    bool is_bookkeeping =
        is_one_of(name, {"set_", "resize_", "record_stream", "_efficientzerotensor",
                         "_cudnn_rnn_flatten_weight", "_cudnn_init_dropout_state", "_pin_memory",
                         "_embedding_bag_backward"}) ||
        contains_one_of(schema.name(), {"c10d", "symm_mem::", "inductor::"});
    // Only dense tensors have an alias on the CPU.
    is_bookkeeping |= !returns_to_host && contains_one_of(name, {"_to_sparse", "_nested_", "quantize_per"});
    // These have one kernel for all devices, which launches CUDA kernels without asking the dispatcher.
    bool launches_directly = is_one_of(name, {"copy_", "ldexp", "ldexp_"});
    launches_directly |= is_convolution;  // the CPU has none of the back ends that it chooses among
    launches_directly &= !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
    bool has_kernel = op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
                      (is_aten || launches_from_python || op.hasKernelForDispatchKey(c10::DispatchKey::CPU));
    is_wrapped = (has_kernel || launches_directly) && !is_view && !is_bookkeeping &&
                 (has_output || returns_to_host || name == "_assert_async");
  }

  // Batch normalisation updates its running statistics without saying so in its schema.
  bool writes(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments, size_t at) const {
    const c10::Argument& argument = schema.arguments()[at];
    if (!updates_statistics || !is_one_of(argument.name(), {"running_mean", "running_var"}))
      return is_written(argument);
    std::optional<int> training = schema.argumentIndexWithName("training");
    return !training || arguments[*training].toBool();
  }

  static bool is_written(const c10::Argument& argument) {
    const c10::AliasInfo* alias = argument.alias_info();
    return alias &&
           (alias->isWrite() || (!alias->containedTypes().empty() && alias->containedTypes()[0].isWrite()));
  }
};

}  // namespace emulator
