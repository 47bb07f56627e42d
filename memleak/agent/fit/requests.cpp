// Records what a job asks of CUDA's caching allocator, and asks the same of it again in another process.
// requests.py loads this with ctypes.
#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

constexpr size_t kMostRequests = 4 << 20;
constexpr int32_t kEmptyCache = -1;

// An allocation has a size. A free says how many requests ago its block was allocated, so that steps which
// are alike have the same bytes.
struct Request {
  int64_t size;
  int32_t age, stream;
};

struct Record {
  std::mutex lock;
  std::vector<Request> requests;
  std::unordered_map<int64_t, int32_t> blocks;  // where each was allocated, by address
  std::unordered_map<void*, int32_t> streams;
  int device = -1;
  bool is_whole = true;  // it has all requests, and they are all for one card
};

Record& record = *new Record;  // never destroyed: tensors outlive statics

template <class Entry>
void on_event(const Entry& entry) {
  if (entry.action_ != Entry::ALLOC && entry.action_ != Entry::FREE_COMPLETED) return;
  std::lock_guard guard(record.lock);
  if (record.device < 0) record.device = entry.device_;
  record.is_whole &= record.device == entry.device_ && record.requests.size() < kMostRequests;
  if (!record.is_whole) return;
  if (entry.action_ == Entry::ALLOC) {
    record.blocks[entry.addr_] = record.requests.size();
    int32_t stream = record.streams.try_emplace(entry.stream_, record.streams.size()).first->second;
    record.requests.push_back({int64_t(entry.size_), 0, stream});
  } else if (auto freed = record.blocks.extract(entry.addr_)) {
    record.requests.push_back({0, int32_t(record.requests.size()) - freed.mapped(), 0});
  }
}

}  // namespace

extern "C" {

void memleak_attach() {
  allocator::attachAllocatorTraceTracker([](const auto& entry) { on_event(entry); });
}

void memleak_note_empty_cache() {
  std::lock_guard guard(record.lock);
  record.requests.push_back({0, kEmptyCache, 0});
}

// Returns the bytes of the record, or 0 once it is not whole.
int64_t memleak_size() {
  std::lock_guard guard(record.lock);
  return record.is_whole ? record.requests.size() * sizeof(Request) : 0;
}

int64_t memleak_stream_count() { return record.streams.size(); }

void memleak_copy(Request* out, int64_t bytes) {
  std::lock_guard guard(record.lock);
  std::copy_n(record.requests.begin(), bytes / sizeof(Request), out);
}

// Returns whether each request was granted, and leaves the allocator empty.
int64_t memleak_replay(const Request* requests, int64_t bytes, cudaStream_t* streams) {
  std::vector<void*> blocks(bytes / sizeof(Request));
  size_t done = 0;
  try {
    for (; done < blocks.size(); ++done) {
      auto [size, age, stream] = requests[done];
      if (age == kEmptyCache)
        allocator::emptyCache();
      else if (size)
        blocks[done] = allocator::raw_alloc_with_stream(size, streams[stream]);
      else if (void* block = std::exchange(blocks[done - age], nullptr))
        allocator::raw_delete(block);
    }
  } catch (const c10::OutOfMemoryError&) {
  }
  for (void* block : blocks)
    if (block) allocator::raw_delete(block);
  allocator::emptyCache();
  return done == blocks.size();
}
}
