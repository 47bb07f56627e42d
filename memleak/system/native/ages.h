// Counts a device's live blocks by the step of their birth. The blocks of one step are a generation.
#pragma once
#include <cstdint>
#include <memory_resource>
#include <unordered_map>
#include <utility>

namespace {

struct Ages {
  std::pmr::unordered_map<uint32_t, int64_t> older;  // live blocks by step
  uint32_t now = 0;
  int64_t newest = 0;    // live blocks of the step that is under way
  int64_t turnover = 0;  // the sum of the ages at which generations have died out

  explicit Ages(std::pmr::memory_resource* pool) : older(pool) {}

  uint32_t add() { return ++newest, now; }  // returns the block's stamp

  void remove(uint32_t born) {
    if (born == now) return void(--newest);
    if (auto found = older.find(born); found != older.end() && !--found->second)
      older.erase(found), turnover += now - born;
  }

  int64_t oldest_since(int64_t first) const {  // returns its age
    uint32_t born = now;
    for (auto& [step, _] : older)
      if (first <= step && step < born) born = step;
    return now - born;
  }

  void end_step() {
    if (newest) older[now] = std::exchange(newest, 0);
    ++now;
  }
};

}  // namespace
