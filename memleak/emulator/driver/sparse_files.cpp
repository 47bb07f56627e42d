// Stands before the C library's reads and writes, so that large zeros go to a file as holes, and come back
// from it as pages that were never touched. The file holds the same bytes either way.
#undef _FORTIFY_SOURCE  // which defines `read` in the header
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

#include "zeros.h"

#define NEXT(name)                                                               \
  [] {                                                                           \
    static auto next = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name)); \
    return next;                                                                 \
  }()

using namespace emulator;

namespace {

bool is_worth_a_look(int descriptor, size_t size, int wrong_access) {
  struct stat file;
  if (size < kLargeBuffer || !spares_zeros() || fstat(descriptor, &file) || !S_ISREG(file.st_mode)) return false;
  int flags = fcntl(descriptor, F_GETFL);
  return !(flags & (O_APPEND | O_DIRECT | O_PATH)) && (flags & O_ACCMODE) != wrong_access;
}

// Counts the bytes of a call that is made in parts. It ends with the first part that falls short.
struct Progress {
  size_t done = 0;
  bool has_ended = false, has_failed = false;

  void add(ssize_t result, size_t wanted) {
    done += std::max<ssize_t>(result, 0);
    has_failed = result < 0;
    has_ended = size_t(result) != wanted;
  }
  ssize_t result() const { return has_failed && !done ? -1 : done; }
};

ssize_t write_with_holes(int descriptor, const char* data, size_t size) {
  const off_t start = lseek(descriptor, 0, SEEK_CUR);
  if (start < 0) return NEXT(write)(descriptor, data, size);
  const Holes holes(descriptor);
  Progress progress;
  // The last byte is always written, which gives the file its length.
  each_stretch(data, size - 1, [&](size_t offset, size_t length, bool is_zero) {
    while (!progress.has_ended && progress.done < offset + length) {
      size_t at = progress.done, part = offset + length - at;
      bool is_hole = false;
      if (is_zero) part = holes.stretch_at(start + at, part, &is_hole);
      bool is_skipped = is_hole && lseek(descriptor, part, SEEK_CUR) >= 0;
      progress.add(is_skipped ? part : NEXT(write)(descriptor, data + at, part), part);
    }
  });
  if (!progress.has_ended) progress.add(NEXT(write)(descriptor, data + size - 1, 1), 1);
  return progress.result();
}

ssize_t read_with_holes(int descriptor, char* data, size_t size, off_t start) {
  struct stat file;
  if (start < 0 || fstat(descriptor, &file) || start >= file.st_size)
    return NEXT(pread)(descriptor, data, size, start);
  size = std::min<size_t>(size, file.st_size - start);
  const Holes holes(descriptor);
  Progress progress;
  while (!progress.has_ended && progress.done < size) {
    bool is_hole;
    size_t at = progress.done, part = holes.stretch_at(start + at, size - at, &is_hole);
    if (is_hole) give_back(data + at, part);
    progress.add(is_hole ? part : NEXT(pread)(descriptor, data + at, part, start + at), part);
  }
  return progress.result();
}

}  // namespace

extern "C" {

ssize_t write(int descriptor, const void* data, size_t size) {
  if (!is_worth_a_look(descriptor, size, O_RDONLY)) return NEXT(write)(descriptor, data, size);
  return write_with_holes(descriptor, static_cast<const char*>(data), size);
}

// A C++ stream sends its buffer, and then the large block that did not fit in it.
ssize_t writev(int descriptor, const iovec* parts, int count) {
  if (count < 1 || !is_worth_a_look(descriptor, parts[count - 1].iov_len, O_RDONLY))
    return NEXT(writev)(descriptor, parts, count);
  Progress progress;
  for (const iovec* part = parts; part < parts + count && !progress.has_ended; ++part)
    progress.add(write(descriptor, part->iov_base, part->iov_len), part->iov_len);
  return progress.result();
}

ssize_t read(int descriptor, void* data, size_t size) {
  off_t start = is_worth_a_look(descriptor, size, O_WRONLY) ? lseek(descriptor, 0, SEEK_CUR) : -1;
  if (start < 0) return NEXT(read)(descriptor, data, size);
  ssize_t result = read_with_holes(descriptor, static_cast<char*>(data), size, start);
  if (result > 0) lseek(descriptor, start + result, SEEK_SET);
  return result;
}

ssize_t pread64(int descriptor, void* data, size_t size, off64_t start) {
  if (!is_worth_a_look(descriptor, size, O_WRONLY)) return NEXT(pread64)(descriptor, data, size, start);
  return read_with_holes(descriptor, static_cast<char*>(data), size, start);
}
}
