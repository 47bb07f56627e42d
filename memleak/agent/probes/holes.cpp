// Takes malloc's smallest free chunks, and gives them back. holes.py loads it with ctypes.
#include <cstdint>
#include <cstdlib>
#include <utility>

namespace {
void* taken = nullptr;  // each chunk points to the one before
}

extern "C" {

void memleak_take(int64_t count) {
  while (void* chunk = count-- > 0 ? std::malloc(sizeof taken) : nullptr)
    *static_cast<void**>(chunk) = std::exchange(taken, chunk);
}

void memleak_give_back() {
  while (taken) std::free(std::exchange(taken, *static_cast<void**>(taken)));
}
}
