// Large stretches of zeros in the host's memory and files, which need no pages and no disk.
// Absent weights and unknown values are such zeros, and there may be more of them than the host could hold.
#pragma once

#include <sys/types.h>

#include <cstddef>

namespace emulator {

// Smaller buffers are handled as usual, since looking at them would cost more than it saves.
constexpr size_t kLargeBuffer = 1 << 20;

// Whether the process has had absent weights or unknown values. Until then its host memory is left as it is.
bool spares_zeros();

// Goes through a buffer from start to end, in stretches. It touches no page that was never written, where
// Linux can tell which those are. Zeros may be reported as data, but never the reverse.
using StretchVisitor = void (*)(void* context, size_t offset, size_t size, bool is_zero);
void each_stretch(const void* start, size_t size, StretchVisitor visit, void* context);

template <class Visit>
void each_stretch(const void* start, size_t size, Visit visit) {
  auto call = [](void* context, size_t offset, size_t length, bool is_zero) {
    (*static_cast<Visit*>(context))(offset, length, is_zero);
  };
  each_stretch(start, size, call, &visit);
}

// Zeroes any memory, and gives its whole pages back to the system if its mapping allows that.
void give_back(void* start, size_t size);

// Finds the holes of a file. It opens the file again, because searching moves a descriptor's position.
class Holes {
 public:
  explicit Holes(const char* path);
  explicit Holes(int descriptor);
  Holes(const Holes&) = delete;
  ~Holes();

  bool is_of(ino_t inode) const;
  // Returns how many bytes from an offset, up to `most`, are all hole or all data. Past the end is a hole.
  size_t stretch_at(off_t offset, size_t most, bool* is_hole) const;

 private:
  int descriptor_;
};

}  // namespace emulator
