// Where the CPU kernel of a random operator gets its numbers.
//
// When torch.manual_seed seeded both generators, they come from the CPU's own, so that a run equals one on
// the CPU. Otherwise they follow from the state of the CUDA generator, as they do on a card.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <array>
#include <mutex>
#include <optional>

#include "arguments.h"

namespace emulator {

class Randomness {
 public:
  // Create it before the CUDA kernel runs, which moves the CUDA generator on.
  explicit Randomness(c10::ArrayRef<IValue> arguments) {
    std::optional<at::Generator> given;
    c10::Device device(c10::kCUDA, current_device());
    for (const IValue& value : arguments) {
      if (value.isGenerator() && value.toGenerator().defined()) given = value.toGenerator();
      if (value.isTensor() && is_on_card(value.toTensor())) device = value.toTensor().device();
    }
    const at::Generator& usual = at::globalContext().defaultGenerator(device);
    cuda_ = given && given->device().is_cuda() ? *given : usual;
    draw_ = {device.index(), cuda_.current_seed(), cuda_.get_offset(), cpu_engine()};
    if (cuda_ != usual || draw_.seed != draw_.engine.seed()) {
      uint64_t mixed = (draw_.seed * 0x9E3779B97F4A7C15ull ^ draw_.offset) * 0xBF58476D1CE4E5B9ull;
      own_ = at::mt19937(mixed ^ mixed >> 32);
      return;
    }
    // If the CUDA generator alone was set back, its earlier numbers must come again.
    std::lock_guard guard(lock_);
    const Draw& earlier = slot_of(draw_);
    bool is_repeat =
        earlier.device == draw_.device && earlier.seed == draw_.seed && earlier.offset == draw_.offset;
    if (is_repeat && is_same(draw_.engine, after_last_draw_)) own_ = earlier.engine;
  }

  ~Randomness() {
    if (own_ || cuda_.get_offset() == draw_.offset) return;
    std::lock_guard guard(lock_);
    slot_of(draw_) = draw_;
    after_last_draw_ = cpu_engine();
  }

  // Returns the generator to draw from, or nothing for the CPU's own.
  std::optional<at::Generator> generator() const {
    if (!own_) return std::nullopt;
    at::Generator generator = at::detail::createCPUGenerator();
    generator.get<at::CPUGeneratorImpl>()->set_engine(*own_);
    return generator;
  }

  // How far the CUDA generator had come.
  uint64_t offset() const { return draw_.offset; }

 private:
  struct Draw {
    int device;
    uint64_t seed, offset;
    at::mt19937 engine{0};  // the CPU's, just before
  };

  static at::mt19937 cpu_engine() {
    return at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>()->engine();
  }

  static bool is_same(const at::mt19937& one, const at::mt19937& other) {
    const auto &first = one.data(), &second = other.data();
    return first.next_ == second.next_ && first.state_ == second.state_;
  }

  // The first draw after a seed keeps its place. The table is fixed, or filling it would look like a leak.
  static Draw& slot_of(const Draw& draw) {
    static std::array<Draw, 1022> draws{};
    return draws[draw.offset ? 1 + (draw.offset / 4 + 509 * draw.device) % (draws.size() - 1) : 0];
  }

  static inline std::mutex lock_;
  static inline at::mt19937 after_last_draw_{0};
  at::Generator cuda_;
  Draw draw_;
  std::optional<at::mt19937> own_;
};

// Lends its state to the CPU's generator while it lives, for an operator that takes none as an argument.
class Lent {
 public:
  explicit Lent(const at::Generator& lender) : state_(generator_.get_state()) {
    generator_.set_state(lender.get_state());
  }
  ~Lent() { generator_.set_state(state_); }

 private:
  at::Generator generator_ = at::detail::getDefaultCPUGenerator();
  Tensor state_;
};

}  // namespace emulator
