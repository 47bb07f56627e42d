// An operator's arguments as the CPU sees them. Device memory is host memory, so nothing is copied.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <cstring>
#include <vector>

#include "emulator.h"

namespace emulator {

using at::Tensor;
using c10::IValue;
using Stack = std::vector<IValue>;
using Tensors = c10::SmallVector<Tensor, 4>;

// Calls `visit` with each tensor in a value. Undefined ones count, so that lists keep their positions.
template <class Visit>
void each_tensor(const IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef()) {
      if (item.isTensor())
        visit(item.toTensor());
      else if (!item.isNone())
        break;
    }
  }
}

inline bool is_on_card(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cuda() && tensor.has_storage() && !tensor.is_nested();
}

// The bytes from a tensor's first element to its last.
struct Span {
  char* start = nullptr;
  size_t size = 0;

  explicit Span(const Tensor& tensor) {
    if (!is_on_card(tensor) || !tensor.numel() || !tensor.storage().data()) return;
    size_t last = 0;
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) last += (tensor.size(axis) - 1) * tensor.stride(axis);
    start = static_cast<char*>(const_cast<void*>(tensor.storage().data())) +
            tensor.storage_offset() * tensor.itemsize();
    size = (last + 1) * tensor.itemsize();
  }
};

inline Content content_of(const Tensor& tensor) {
  if (!any_unknown()) return Content::Known;
  Span span(tensor);
  return content_of(span.start, span.size);
}

// A tensor with gaps says nothing about the bytes in between, so it cannot make its span any better.
inline void set_content(const Tensor& tensor, Content content) {
  if (!is_on_card(tensor) || (content == Content::Known && !any_unknown())) return;
  if (!tensor.is_non_overlapping_and_dense() && content <= content_of(tensor)) return;
  Span span(tensor);
  set_content(span.start, span.size, content);
}

inline Tensor alias_on_cpu(const Tensor& tensor) {
  if (!is_on_card(tensor)) return tensor;
  void* data = const_cast<void*>(tensor.storage().data());
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       c10::DataPtr(data, c10::kCPU));
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

inline bool is_integral(const Tensor& tensor) { return c10::isIntegralType(tensor.scalar_type(), true); }

inline bool is_narrow(c10::ScalarType type) {
  return c10::isReducedFloatingType(type) || type == c10::kComplexHalf;
}
inline c10::ScalarType widened(c10::ScalarType type) {
  return type == c10::kComplexHalf ? c10::kComplexFloat : c10::kFloat;
}

inline bool has_same_layout(const Tensor& one, const Tensor& other) {
  return one.scalar_type() == other.scalar_type() && one.sizes() == other.sizes() &&
         one.strides() == other.strides() && one.is_conj() == other.is_conj() &&
         one.is_neg() == other.is_neg();
}

inline bool is_in_place(const Tensor& target, const Tensor& result) {
  return result.const_data_ptr() == target.const_data_ptr() && has_same_layout(target, result);
}

// Writes a CPU kernel's result into the tensor that the CUDA kernel made for it.
inline void write(const Tensor& target, Tensor result) {
  // The CPU kernel may have laid the same memory out in another order.
  if (result.const_data_ptr() == target.const_data_ptr()) result = result.clone();
  if (has_same_layout(target, result) && target.is_non_overlapping_and_dense())
    memcpy(const_cast<void*>(target.const_data_ptr()), result.const_data_ptr(), target.nbytes());
  else
    alias_on_cpu(target).copy_(result.reshape(target.sizes()));
}

// Turns arguments for the CUDA kernel into arguments for the CPU's.
class Translator {
 public:
  // `widens` computes 16-bit and 8-bit floats in 32 bits, as CUDA kernels do inside.
  explicit Translator(bool widens) : widens_(widens) {}

  IValue operator()(const IValue& value, const c10::Argument& argument, bool needs_own_output) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (value.isTensor()) {
      const Tensor& tensor = value.toTensor();
      if (needs_own_output && argument.is_out()) return Tensor(at::detail::empty_cpu({0}, type_for(tensor)));
      // Kernels ask whether two arguments are one tensor.
      for (auto& [original, alias] : seen_)
        if (original == tensor.unsafeGetTensorImpl()) return alias;
      return seen_.emplace_back(tensor.unsafeGetTensorImpl(), translate(tensor)).second;
    }
    if (value.isTensorList() || value.isOptionalTensorList()) {
      c10::impl::GenericList list(value.toList().elementType());
      list.reserve(value.toListRef().size());
      for (const IValue& item : value.toListRef())
        list.push_back(item.isTensor() ? translate(item.toTensor()) : item);
      return list;
    }
    if (widens_ && value.isInt() && argument.name().find("dtype") != std::string::npos)
      if (auto type = value.toScalarType(); is_narrow(type)) return widened(type);
    return value;
  }

 private:
  c10::ScalarType type_for(const Tensor& tensor) const {
    return widens_ && is_narrow(tensor.scalar_type()) ? widened(tensor.scalar_type()) : tensor.scalar_type();
  }
  Tensor translate(const Tensor& tensor) const {
    Tensor alias = alias_on_cpu(tensor);
    return alias.defined() && type_for(alias) != alias.scalar_type() ? alias.to(type_for(alias)) : alias;
  }

  bool widens_;
  c10::SmallVector<std::pair<c10::TensorImpl*, Tensor>, 4> seen_;
};

}  // namespace emulator
