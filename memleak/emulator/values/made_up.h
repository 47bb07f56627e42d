// Results that are made up where zeros would send the program down a path that no real run takes.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "on_cpu.h"
#include "traits.h"

namespace emulator {

// Returns the start of an order of all the positions along an axis, which is scattered throughout. Those near
// the two ends come last: a vocabulary has its special tokens there, and one of them would end the text.
inline std::vector<int64_t> scattered(int64_t width, int64_t count, uint64_t turn) {
  constexpr double kGoldenRatio = 0.618;
  const int64_t margin = width / 16, inner = width - 2 * margin;
  int64_t stride = inner * kGoldenRatio;
  while (std::gcd(stride, inner) != 1) ++stride;
  int64_t next = (inner / 2 + turn * 0x9E3779B97F4A7C15ull % inner) % inner;
  std::vector<int64_t> order(std::min(width, count));
  for (int64_t place = 0; place < int64_t(order.size()); ++place) {
    order[place] = place < inner ? margin + next : (margin + place) % width;
    if ((next += stride) >= inner) next -= inner;
  }
  return order;
}

// Deals the positions out to the rows, like cards. It keeps no state, since a checkpoint that runs its
// function again must get the same shapes. `turn` varies the draws of a random operator.
inline void deal_indices(const Tensor& scores, std::optional<int64_t> axis, const Tensor& indices, uint64_t turn) {
  constexpr size_t kLargest = 64 << 20;  // more than this is the order of a whole vocabulary, for each token
  if (!is_on_card(indices) || !indices.numel() || !scores.numel() || indices.nbytes() > kLargest) return;
  const int64_t width = axis && scores.dim() ? scores.size(*axis) : scores.numel();
  const int64_t rows = scores.numel() / width, each = indices.numel() / rows;
  // Once the rows have used the positions equally often, they move on by one. So each column is even too.
  const int64_t round = width / std::gcd(width, each);
  const std::vector<int64_t> order = scattered(width, rows * each, turn);
  Hidden hidden;
  Tensor dealt = at::detail::empty_cpu({rows, each}, c10::kLong);
  int64_t* next = dealt.mutable_data_ptr<int64_t>();
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t at = 0, place = (row * each + row / round) % width; at < each; ++at) {
      *next++ = order[place];
      if (++place == width) place = 0;
    }
  Tensor target = alias_on_cpu(indices);
  if (each > 1) target = target.movedim(*axis, -1);
  target.copy_(dealt.view(target.sizes()));
  set_content(indices, Content::Plausible);
}

// Returns what a check gives on finite numbers. torch builds `isfinite` from `x == x` and `|x| != inf`.
inline std::optional<bool> healthy_answer(const std::string& name, const Stack& arguments) {
  if (name != "aten::eq" && name != "aten::ne") return false;
  const IValue& other = arguments[1];
  if (other.isTensor() && other.toTensor().is_same(arguments[0].toTensor())) return name == "aten::eq";
  if (other.isDouble() && other.toDouble() == INFINITY) return name == "aten::ne";
  return std::nullopt;
}

inline void presume(const Tensor& flags, bool answer) {
  if (!is_on_card(flags) || !may_copy(flags.nbytes())) return;
  Hidden hidden;
  alias_on_cpu(flags).fill_(answer);
  set_content(flags, Content::Presumed);
}

// Improves on the results of an operator that was not computed.
inline void make_up(const c10::FunctionSchema& schema, const Traits& traits, const Stack& arguments,
                    c10::ArrayRef<IValue> results, uint64_t turn) {
  if (traits.picks) {
    std::optional<int> dim = schema.argumentIndexWithName("dim");
    std::optional<int64_t> axis = dim ? arguments[*dim].toOptional<int64_t>() : std::optional<int64_t>(-1);
    deal_indices(arguments[0].toTensor(), axis, results.back().toTensor(), turn);
  } else if (traits.may_check) {
    if (auto answer = healthy_answer(schema.name(), arguments)) presume(results[0].toTensor(), *answer);
  } else if (traits.flags_overflow) {
    set_content(arguments[1].toTensor(), Content::Presumed);  // the flag stays as it was
  }
}

}  // namespace emulator
