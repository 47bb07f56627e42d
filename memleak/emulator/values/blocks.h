// Which of the caching allocator's blocks has an address. The driver knows only whole segments.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <map>
#include <mutex>

#include "emulator.h"

namespace emulator {

class Blocks {
 public:
  // Following the allocator has a cost, so it starts with the first kernel that needs it.
  static Extent find(const void* address) {
    static Blocks* blocks = new Blocks;
    std::lock_guard guard(blocks->lock_);
    const uintptr_t wanted = reinterpret_cast<uintptr_t>(address);
    if (auto after = blocks->sizes_.upper_bound(wanted); after != blocks->sizes_.begin())
      if (auto [start, size] = *--after; wanted < start + size) return {reinterpret_cast<char*>(start), size};
    return region_at(address);
  }

 private:
  Blocks() {
    namespace allocator = c10::cuda::CUDACachingAllocator;
    if (allocator::name() != "native") return;  // the others ask the driver for each block
    allocator::attachAllocatorTraceTracker([this](const auto& event) {
      using Action = decltype(event.action_);
      std::lock_guard guard(lock_);
      if (event.action_ == Action::ALLOC) sizes_[event.addr_] = event.size_;
      if (event.action_ == Action::FREE_COMPLETED) sizes_.erase(event.addr_);
    });
    const auto snapshot = allocator::snapshot();
    std::lock_guard guard(lock_);
    for (const auto& segment : snapshot.segments) {
      uintptr_t start = segment.address;
      for (const auto& block : segment.blocks) {
        if (block.active) sizes_.emplace(start, block.requested_size);
        start += block.size;
      }
    }
  }

  std::mutex lock_;
  std::map<uintptr_t, size_t> sizes_;
};

}  // namespace emulator
