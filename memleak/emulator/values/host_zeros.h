// The CPU's operators that only move values. They give the same results, but write no page for large zeros.
// Casts, clones, padding, flattening, sharding and copies to and from a card all come down to these.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cmath>
#include <mutex>
#include <string_view>

#include "arguments.h"
#include "zeros.h"

namespace emulator::host_zeros {

// The kernel that one of ours has replaced.
struct Original {
  c10::OperatorHandle op;
  c10::KernelFunction kernel;

  template <class Result, class... Arguments>
  Result call(Arguments... arguments) const {
    return kernel.call<Result, Arguments...>(op, c10::DispatchKeySet(c10::DispatchKey::CPU), arguments...);
  }
};
inline const Original *usual_copy, *usual_zero, *usual_fill, *usual_cat;

// Whether it lies in the host's memory, and is zero where its bytes are.
inline bool is_plain(const Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor() && tensor.has_storage() &&
         (c10::isFloatingType(tensor.scalar_type()) || c10::isIntegralType(tensor.scalar_type(), true)) &&
         std::string_view(c10::toString(tensor.scalar_type())).find("e8m0") == std::string_view::npos;
}

// The bytes from its first element to its last.
inline size_t extent_of(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// FSDP frees a storage under its tensors.
inline bool has_its_memory(const Tensor& tensor) {
  return is_plain(tensor) && tensor.storage().data() &&
         tensor.storage_offset() * tensor.itemsize() + extent_of(tensor) <= tensor.storage().nbytes();
}

inline bool is_large(const Tensor& tensor) {
  return tensor.defined() && tensor.numel() * tensor.itemsize() >= kLargeBuffer && spares_zeros() &&
         has_its_memory(tensor);
}

inline size_t zero_bytes_of(const Tensor& tensor) {
  size_t zeros = 0;
  each_stretch(tensor.const_data_ptr(), extent_of(tensor),
               [&](size_t, size_t size, bool is_zero) { zeros += is_zero ? size : 0; });
  return zeros;
}
inline bool is_all_zero(const Tensor& tensor) { return zero_bytes_of(tensor) == extent_of(tensor); }

// The gaps between a tensor's elements are not its own, so one with gaps must be zero already.
inline bool try_to_zero(const Tensor& tensor) {
  if (!tensor.is_non_overlapping_and_dense()) return is_all_zero(tensor);
  return give_back(tensor.mutable_data_ptr(), tensor.nbytes()), true;
}

inline bool overlap(const Tensor& one, const Tensor& other) {
  auto* first = static_cast<const char*>(one.const_data_ptr());
  auto* second = static_cast<const char*>(other.const_data_ptr());
  return first < second + extent_of(other) && second < first + extent_of(one);
}

// Some of a dense tensor's elements, in the order in which they lie. Autograd and modes never see it.
inline Tensor part_of(const Tensor& tensor, int64_t start, int64_t count) {
  Tensor part = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  part.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(count), c10::IntArrayRef(int64_t(1)),
                                                    tensor.storage_offset() + start);
  return part;
}

inline Tensor& copy_as_usual(Tensor& target, const Tensor& source, bool non_blocking) {
  return usual_copy->call<Tensor&, Tensor&, const Tensor&, bool>(target, source, non_blocking);
}

// A flat buffer may have real values, such as an adapter's, between its absent weights.
inline void copy_by_stretches(const Tensor& target, const Tensor& source) {
  const size_t item = source.itemsize();
  target.mutable_data_ptr();  // a lazy clone gets memory of its own
  int64_t done = 0;
  auto copy_up_to = [&](int64_t end) {
    if (done == end) return;
    Tensor part = part_of(target, done, end - done);
    copy_as_usual(part, part_of(source, done, end - done), false);
  };
  each_stretch(source.const_data_ptr(), source.nbytes(), [&](size_t offset, size_t size, bool is_zero) {
    if (!is_zero) return;
    int64_t first = (offset + item - 1) / item, end = (offset + size) / item;
    copy_up_to(first);
    try_to_zero(part_of(target, first, end - first));
    done = end;
  });
  copy_up_to(source.numel());
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (!is_large(target) && !is_large(source)) return copy_as_usual(target, source, non_blocking);
  if (!has_its_memory(target) || !has_its_memory(source) || target.sizes() != source.sizes() ||
      overlap(target, source))
    return copy_as_usual(target, source, non_blocking);
  if (target.is_non_overlapping_and_dense() &&
      (target.strides() == source.strides() || (target.is_contiguous() && source.is_contiguous())))
    return copy_by_stretches(target, source), target;
  return is_all_zero(source) && try_to_zero(target) ? target : copy_as_usual(target, source, non_blocking);
}

// A kernel that computes for the card writes next what it has zeroed, so it keeps its pages.
inline bool try_to_spare(const Tensor& tensor) {
  return is_large(tensor) && !*memleak_emulator_computing() && try_to_zero(tensor);
}

inline Tensor& zero(Tensor& tensor) {
  return try_to_spare(tensor) ? tensor : usual_zero->call<Tensor&, Tensor&>(tensor);
}

inline Tensor& fill(Tensor& tensor, const c10::Scalar& value) {
  bool is_zero = !value.isSymbolic() && !value.isComplex() && !value.toDouble() && !std::signbit(value.toDouble());
  if (is_zero && try_to_spare(tensor)) return tensor;
  return usual_fill->call<Tensor&, Tensor&, const c10::Scalar&>(tensor, value);
}

// Returns nothing unless the parts are alike but for one axis. torch then promotes them, or says what is wrong.
inline std::optional<std::vector<int64_t>> joined_sizes(const at::ITensorListRef& parts, int64_t axis) {
  const Tensor& first = parts.front();
  if (axis < 0 || axis >= first.dim()) return std::nullopt;
  std::vector<int64_t> sizes = first.sizes().vec();
  int64_t length = 0;
  for (const Tensor& part : parts) {
    if (!is_plain(part) || part.dtype() != first.dtype() || part.dim() != first.dim() ||
        part.suggest_memory_format() != c10::MemoryFormat::Contiguous)
      return std::nullopt;
    length += sizes[axis] = part.size(axis);
    if (part.sizes() != c10::IntArrayRef(sizes)) return std::nullopt;
  }
  return sizes[axis] = length, sizes;
}

inline Tensor cat(const at::ITensorListRef& parts, int64_t dim) {
  bool has_zeros = false;
  for (const Tensor& part : parts) has_zeros = has_zeros || (is_large(part) && zero_bytes_of(part));
  const int64_t axis = has_zeros && dim < 0 ? dim + parts.front().dim() : dim;
  auto sizes = has_zeros ? joined_sizes(parts, axis) : std::nullopt;
  if (!sizes) return usual_cat->call<Tensor, const at::ITensorListRef&, int64_t>(parts, dim);
  Tensor result = at::detail::empty_cpu(*sizes, parts.front().scalar_type());
  try_to_zero(result);
  int64_t done = 0;
  for (const Tensor& part : parts) {
    Tensor place = part_of(result, 0, 0);
    place.unsafeGetTensorImpl()->set_sizes_and_strides(part.sizes(), result.strides(), done * result.stride(axis));
    done += part.size(axis);
    if (!is_large(part) || !is_all_zero(part)) copy(place, part, false);
  }
  return result;
}

template <class Function>
void replace(const char* name, const char* overload, const Original*& original, Function* function) {
  auto& dispatcher = c10::Dispatcher::singleton();
  c10::OperatorHandle op = dispatcher.findSchemaOrThrow(name, overload);
  original = new Original{op, op.operatorDef_->op.lookup(c10::DispatchKeySet(c10::DispatchKey::CPU))};
  new auto(dispatcher.registerImpl(op.operator_name(), c10::DispatchKey::CPU,
                                   c10::KernelFunction::makeFromUnboxedRuntimeFunction(function), std::nullopt,
                                   nullptr, "memleak's emulator"));
}

}  // namespace emulator::host_zeros

extern "C" void memleak_wrap_host_operators() {
  using namespace emulator::host_zeros;
  static std::once_flag once;
  std::call_once(once, [] {
    struct : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } silence;  // torch warns of each kernel that is replaced
    c10::WarningUtils::WarningHandlerGuard warnings(&silence);
    replace("aten::copy_", "", usual_copy, copy);
    replace("aten::zero_", "", usual_zero, zero);
    replace("aten::fill_", "Scalar", usual_fill, fill);
    replace("aten::cat", "", usual_cat, cat);
  });
}
