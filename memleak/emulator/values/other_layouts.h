// Sparse and nested tensors. They have no alias on the CPU, so their operators are computed on copies.
#pragma once

#include "on_cpu.h"
#include "traits.h"

namespace emulator {

// The operators that launch kernels of their own. The others work through dense ones.
inline bool is_computed_on_copies(std::string_view name, c10::DispatchKey key) {
  switch (key) {
    case c10::DispatchKey::CUDA:
      return is_one_of(name, {"aten::_nested_tensor_from_mask", "aten::_nested_from_padded"}) ||
             contains_one_of(name, {"aten::_to_sparse_cs", "aten::_to_sparse_bs"});
    case c10::DispatchKey::NestedTensorCUDA:
      return is_one_of(name, {"aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention",
                              "aten::to_padded_tensor", "aten::native_layer_norm", "aten::bmm"});
    default:
      return is_one_of(name, {"aten::_coalesce", "aten::add", "aten::add_", "aten::sub", "aten::sub_",
                              "aten::mul", "aten::mul_", "aten::mm", "aten::bmm", "aten::mv", "aten::addmm",
                              "aten::addmm_", "aten::addmv", "aten::index_select", "aten::sparse_mask",
                              "aten::sparse_sampled_addmm"}) ||
             contains_one_of(name, {"aten::_to_sparse", "softmax", "aten::_sparse_sparse_matmul",
                                    "aten::_sparse_sum_backward"});
  }
}

class OnCopies final : public c10::OperatorKernel {
 public:
  explicit OnCopies(c10::KernelFunction kernel) : kernel_(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (current_operation() && current_operation()->dry) return kernel_.callBoxed(op, keys, stack);
    const c10::FunctionSchema& schema = op.schema();
    const Stack arguments(stack->end() - schema.arguments().size(), stack->end());
    stack->resize(stack->size() - arguments.size());
    note(Note::Guessed, schema.name().c_str());
    if (!schema.is_mutable()) allocate_temporaries(op, keys, arguments);

    Hidden hidden;
    Within within(nullptr);
    c10::Device device(c10::kCUDA, current_device());
    const char* form = contains_one_of(schema.name(), {"_to_sparse", "_from_mask"}) ? "shape" : "bytes";
    Stack copies;
    for (const IValue& value : arguments) {
      bool is_cuda = value.isTensor() && value.toTensor().defined() && value.toTensor().is_cuda();
      if (is_cuda) device = value.toTensor().device();
      copies.push_back(is_cuda ? on_host(value.toTensor(), form) : value);
    }
    Stack results = copies;
    op.callBoxed(results);
    for (size_t at = 0; at < arguments.size(); ++at) {
      if (!Traits::is_written(schema.arguments()[at])) continue;
      const Tensor& target = arguments[at].toTensor();
      const Tensor& source = copies[at].toTensor();
      if (!is_on_card(target))
        target.resize_as_sparse_(source.to(device)).copy_(source.to(device));
      else if (source.const_data_ptr() != target.const_data_ptr())
        target.resize_(source.sizes()).copy_(source);
      return stack->push_back(target);
    }
    for (const IValue& result : results)
      stack->push_back(result.isTensor() && result.toTensor().defined() ? result.toTensor().to(device)
                                                                        : result);
  }

 private:
  // Every length that the kernel asks the card for is zero, so it may well fail.
  void allocate_temporaries(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack arguments) {
    Operation operation;
    Within within(&operation);
    try {
      kernel_.callBoxed(op, keys, &arguments);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
      if (!operation.guessed) throw;
    }
  }

  static Tensor on_host(const Tensor& tensor, const char* form) {
    note_read(content_of(tensor), form);
    return is_on_card(tensor) && tensor.numel() ? alias_on_cpu(tensor) : tensor.cpu();
  }

  const c10::KernelFunction kernel_;
};

}  // namespace emulator
