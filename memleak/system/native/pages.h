// Memory for memleak's own tables. It stays out of malloc's heap, where the host probe would take it for a leak.
#pragma once
#include <sys/mman.h>

#include <cstdint>
#include <memory_resource>

namespace {

struct Pages : std::pmr::memory_resource {
  void* do_allocate(size_t bytes, size_t alignment) override {
    // The pool may ask for more than page alignment; the slack is address space only.
    size_t slack = alignment > 4096 ? alignment : 0;
    void* start = mmap(nullptr, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    return reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(start) + alignment - 1) & ~(alignment - 1));
  }
  void do_deallocate(void* start, size_t bytes, size_t) override { munmap(start, bytes); }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace
