// Finds zeros by asking Linux which pages exist. No record is kept, so no write can make one stale.
#include "zeros.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

constexpr size_t kShortestStretch = 64 << 10;  // of zeros among data

std::atomic<bool> has_had_zeros{false};

size_t page_size() { return sysconf(_SC_PAGESIZE); }

bool holds_zeros(uintptr_t address, size_t size) {
  auto* bytes = reinterpret_cast<const char*>(address);
  return !bytes[0] && !memcmp(bytes, bytes + 1, size - 1);
}

struct Mapping {
  uintptr_t start, end;
  bool is_shared;
  uint64_t offset, inode;
  std::string path;

  bool is_private_memory() const { return !is_shared && !inode; }
  bool is_shared_memory() const { return is_shared && path == "/dev/zero (deleted)"; }  // as pinned memory is
};

// Returns the parts of the mappings that lie between two addresses.
std::vector<Mapping> mappings_in(uintptr_t start, uintptr_t end) {
  std::vector<Mapping> found;
  FILE* list = fopen("/proc/self/maps", "re");
  if (!list) return found;
  char* line = nullptr;
  for (size_t room = 0; start < end && getline(&line, &room, list) > 0;) {
    Mapping one;
    char access[5];
    int path_at = 0;
    if (sscanf(line, "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNx64 " %*s %" SCNu64 " %n", &one.start, &one.end, access,
               &one.offset, &one.inode, &path_at) < 5 ||
        one.start > start)
      break;
    if (one.end <= start) continue;
    one.is_shared = access[3] == 's';
    one.path.assign(line + path_at, strcspn(line + path_at, "\n"));
    one.offset += start - one.start;
    one.start = start;
    start = one.end = std::min(one.end, end);
    found.push_back(one);
  }
  free(line);
  fclose(list);
  return found;
}

// Says of each page whether this process has it, in memory or in swap. In doubt, it has.
std::vector<bool> pages_in_use(uintptr_t first, size_t count) {
  constexpr uint64_t kPresentOrSwapped = uint64_t(3) << 62;
  constexpr size_t kAtOnce = 4096;
  std::vector<bool> in_use(count, true);
  std::vector<uint64_t> entries(kAtOnce);
  int table = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (table < 0) return in_use;
  auto read_entries = [&](uintptr_t address, size_t pages) {
    return pread(table, entries.data(), 8 * pages, 8 * (address / page_size()));
  };
  // A sandbox may give an empty table, which must not pass for zeros. This stack is surely in use.
  bool is_true = read_entries(reinterpret_cast<uintptr_t>(&table), 1) == 8 && entries[0] & kPresentOrSwapped;
  for (size_t done = 0; is_true && done < count; done += kAtOnce) {
    ssize_t bytes = read_entries(first + done * page_size(), std::min(kAtOnce, count - done));
    for (ssize_t at = 0; at < bytes / 8; ++at) in_use[done + at] = entries[at] & kPresentOrSwapped;
  }
  close(table);
  return in_use;
}

// Says of each page whether it would be zeros if the process had not touched it.
std::vector<bool> pages_over_nothing(uintptr_t first, size_t count) {
  const size_t page = page_size();
  std::vector<bool> is_empty(count, false);
  for (const Mapping& mapping : mappings_in(first, first + count * page)) {
    auto pages = is_empty.begin() + (mapping.start - first) / page;
    const size_t size = mapping.end - mapping.start;
    if (mapping.is_private_memory()) {
      std::fill_n(pages, size / page, true);
    } else if (mapping.is_shared_memory()) {  // another process may have written it, and swap would hide that
      std::vector<unsigned char> resident(size / page);
      struct sysinfo system;
      if (mincore(reinterpret_cast<void*>(mapping.start), size, resident.data()) || sysinfo(&system)) continue;
      if (system.freeswap == system.totalswap)
        std::transform(resident.begin(), resident.end(), pages, [](auto flags) { return !(flags & 1); });
    } else if (Holes holes(mapping.path.c_str()); holes.is_of(mapping.inode)) {
      bool is_hole;
      for (size_t at = 0, length; at < size; at += length) {
        length = holes.stretch_at(mapping.offset + at, size - at, &is_hole);
        size_t from = (at + page - 1) / page, to = (at + length) / page;
        if (is_hole && from < to) std::fill(pages + from, pages + to, true);
      }
    }
  }
  return is_empty;
}

}  // namespace

bool spares_zeros() {
  if (!has_had_zeros && any_unknown()) has_had_zeros = true;
  return has_had_zeros;
}

void each_stretch(const void* buffer, size_t size, StretchVisitor visit, void* context) {
  const size_t page = page_size();
  const uintptr_t start = reinterpret_cast<uintptr_t>(buffer), end = start + size, first = start / page * page;
  const size_t count = (end - first + page - 1) / page;
  const std::vector<bool> in_use = pages_in_use(first, count);
  std::vector<bool> is_empty;
  if (std::find(in_use.begin(), in_use.end(), false) != in_use.end()) is_empty = pages_over_nothing(first, count);

  uintptr_t told = start, zeros = start;  // the zeros that lead up to the page at hand start at `zeros`
  auto end_zeros = [&](uintptr_t at) {
    if (at - zeros < std::min(kShortestStretch, size)) return;
    if (told < zeros) visit(context, told - start, zeros - told, false);
    visit(context, zeros - start, at - zeros, true);
    told = at;
  };
  for (size_t at = 0; at < count; ++at) {
    uintptr_t from = std::max(start, first + at * page), to = std::min(end, first + (at + 1) * page);
    // A buffer's end shares its page with other things, which may be data.
    bool must_look = in_use[at] || (to - from < page && !is_empty[at]);
    if (!(must_look ? holds_zeros(from, to - from) : is_empty[at])) end_zeros(from), zeros = to;
  }
  if (size) end_zeros(end);
  if (told < end) visit(context, told - start, end - told, false);
}

void give_back(void* buffer, size_t size) {
  const size_t page = page_size();
  uintptr_t done = reinterpret_cast<uintptr_t>(buffer);
  const uintptr_t end = done + size, first = (done + page - 1) / page * page, last = end / page * page;
  for (const Mapping& mapping : mappings_in(first, last)) {
    // Dropping the pages of a private copy of a file would uncover the file.
    if (!mapping.is_private_memory() && !mapping.is_shared) continue;
    int advice = mapping.is_shared ? MADV_REMOVE : MADV_DONTNEED;
    if (madvise(reinterpret_cast<void*>(mapping.start), mapping.end - mapping.start, advice)) continue;
    memset(reinterpret_cast<void*>(done), 0, mapping.start - done);
    done = mapping.end;
  }
  memset(reinterpret_cast<void*>(done), 0, end - done);
}

Holes::Holes(const char* path) {
  struct stat file;  // opening a device may do something
  descriptor_ = !stat(path, &file) && S_ISREG(file.st_mode) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
}
Holes::Holes(int descriptor) : Holes(("/proc/self/fd/" + std::to_string(descriptor)).c_str()) {}
Holes::~Holes() {
  if (descriptor_ >= 0) close(descriptor_);
}

bool Holes::is_of(ino_t inode) const {
  struct stat file;
  return descriptor_ >= 0 && !fstat(descriptor_, &file) && file.st_ino == inode;
}

size_t Holes::stretch_at(off_t offset, size_t most, bool* is_hole) const {
  off_t next = lseek(descriptor_, offset, SEEK_DATA);
  *is_hole = next > offset || (next < 0 && errno == ENXIO);
  if (next == offset) next = lseek(descriptor_, offset, SEEK_HOLE);
  return next > offset ? std::min<size_t>(most, next - offset) : most;
}

}  // namespace emulator

// Weights are often loaded before torch has asked for a card, which is when the values' library comes.
extern "C" void memleak_emulator_spare_zeros() {
  emulator::has_had_zeros = true;
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&emulator::spares_zeros), &self);
  std::string path = self.dli_fname;
  if (void* values = dlopen((path.substr(0, path.rfind('/')) + "/values.so").c_str(), RTLD_NOW))
    reinterpret_cast<void (*)()>(dlsym(values, "memleak_wrap_host_operators"))();
}
