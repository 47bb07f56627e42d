// What device memory holds: which bytes are unknown, and the calls that copy and set them.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

// Under `--values auto`. A model that is too large to compute whole gains nothing from its first layers,
// so the limit falls once the cards hold much.
constexpr size_t kOperandLimit = 64 << 20, kLargeModel = size_t(2) << 30, kLargeModelOperandLimit = 4 << 20;

struct Stretch {
  const char* end;
  Content content;
};

std::mutex lock;
auto& stretches = *new std::map<const char*, Stretch>;  // all that is not known; no two alike touch
std::atomic<bool> is_empty{true};

bool values_are(const char* mode) {
  const char* chosen = getenv("MEMLEAK_EMULATOR_VALUES");
  return chosen && !strcmp(chosen, mode);
}

uintptr_t page_size() {
  static const uintptr_t size = sysconf(_SC_PAGESIZE);
  return size;
}

Extent whole_pages(char* start, size_t size) {
  const uintptr_t page = page_size(), from = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (from + page - 1) / page * page, last = (from + size) / page * page;
  return first < last ? Extent{start + (first - from), last - first} : Extent{start, 0};
}

// A kernel's question to the card, such as how many elements it found.
void answer(Operation& operation, void* to, size_t size) {
  memset(to, 0, size);
  if (operation.count >= 0 && (size == 4 || size == 8)) {
    memcpy(to, &operation.count, size);
  } else {
    operation.guessed = true;
    operation.answerable |= operation.dry && !operation.launched;
  }
}

int copy(void* to, const void* from, size_t size) {
  if (!size) return 0;
  bool to_device = is_device_memory(to);
  if (Operation* operation = current_operation()) {
    if (operation->is_copy || (to_device && operation->dry)) return 0;
    if (!to_device && (operation->dry || operation->launched)) return answer(*operation, to, size), 0;
  }
  Content content = content_of(from, size);
  if (!to_device) {
    if (!current_operation()) note_read(content, "bytes");  // an operator tells of its own reads
    return memmove(to, from, size), 0;
  }
  if (content != Content::Unknown && !may_copy(size)) {
    note(Note::Skipped, "cudaMemcpy");
    content = Content::Unknown;
  }
  content == Content::Unknown ? clear(to, size) : void(memmove(to, from, size));
  return set_content(to, size, content), 0;
}

int set(void* to, int value, size_t size) {
  if (current_operation() && current_operation()->dry) return 0;
  bool is_known = !value || may_copy(size);
  if (!is_known) note(Note::Skipped, "cudaMemset");
  !is_device_memory(to) || (value && is_known) ? void(memset(to, value, size)) : clear(to, size);
  return set_unknown(to, size, !is_known), 0;
}

}  // namespace

Operation*& current_operation() {
  thread_local Operation* operation = nullptr;
  return operation;
}

bool may_copy(size_t bytes) {
  static const bool all = values_are("all");
  if (all || bytes <= kLargeModelOperandLimit) return true;
  size_t held = 0;
  for (int device = 0; device < device_count(); ++device) held += used_bytes(device);
  return bytes <= kOperandLimit && held <= kLargeModel;
}

bool may_compute(size_t bytes) {
  static const bool none = values_are("none");
  return !none && may_copy(bytes);
}

bool any_unknown() { return !is_empty; }

Content content_of(const void* address, size_t size) {
  Content worst = Content::Known;
  if (is_empty || !size) return worst;
  auto* start = static_cast<const char*>(address);
  std::lock_guard guard(lock);
  auto at = stretches.lower_bound(start + size);
  while (worst != Content::Unknown && at != stretches.begin() && (--at)->second.end > start)
    worst = std::max(worst, at->second.content);
  return worst;
}

void set_content(const void* address, size_t size, Content content) {
  if (!size || (is_empty && content == Content::Known)) return;
  const char *start = static_cast<const char*>(address), *end = start + size;
  std::lock_guard guard(lock);
  auto at = stretches.upper_bound(start);
  if (at != stretches.begin() && std::prev(at)->second.end >= start) --at;
  while (at != stretches.end() && at->first <= end) {
    const auto [first, met] = *at;
    if (met.content == content && first <= start && end <= met.end) return;
    at = stretches.erase(at);
    if (met.content == content) {
      start = std::min(start, first), end = std::max(end, met.end);
      continue;
    }
    if (first < start) stretches.emplace_hint(at, first, Stretch{start, met.content});
    if (end < met.end) stretches.emplace_hint(at, end, met);
  }
  if (content != Content::Known) stretches[start] = {end, content};
  is_empty = stretches.empty();
}

void clear(void* address, size_t size) {
  char *start = static_cast<char*>(address), *end = start + size;
  auto [first, length] = whole_pages(start, size);
  memset(start, 0, first - start);
  if (length) madvise(first, length, MADV_DONTNEED);
  memset(first + length, 0, end - first - length);
}

bool is_untouched(const void* address, size_t size) {
  char *start = static_cast<char*>(const_cast<void*>(address)), *end = start + size;
  auto [first, length] = whole_pages(start, size);
  std::vector<unsigned char> are_mapped(length / page_size());
  auto is_set = [](unsigned char byte) { return byte != 0; };
  return !(length && mincore(first, length, are_mapped.data())) &&
         std::none_of(are_mapped.begin(), are_mapped.end(), is_set) && std::none_of(start, first, is_set) &&
         std::none_of(first + length, end, is_set);
}

}  // namespace emulator

using namespace emulator;

extern "C" {

bool* memleak_emulator_computing() {
  thread_local bool computing = false;
  return &computing;
}

int cudaMemcpy(void* to, const void* from, size_t size) { return copy(to, from, size); }
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return copy(to, from, size); }
int cudaMemcpyPeer(void* to, int, const void* from, int, size_t size) { return copy(to, from, size); }
int cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size) { return copy(to, from, size); }
int cudaMemcpy2DAsync(char* to, size_t to_pitch, const char* from, size_t from_pitch, size_t width,
                      size_t rows) {
  for (size_t row = 0; row < rows; ++row) copy(to + row * to_pitch, from + row * from_pitch, width);
  return 0;
}
int cudaMemset(void* to, int value, size_t size) { return set(to, value, size); }
int cudaMemsetAsync(void* to, int value, size_t size) { return set(to, value, size); }
int cuMemcpyHtoD_v2(void* to, const void* from, size_t size) { return copy(to, from, size); }
int cuMemcpyDtoH_v2(void* to, const void* from, size_t size) { return copy(to, from, size); }
}
