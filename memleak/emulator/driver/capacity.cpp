// Under `fit` a card grows at the moment when torch would give up. Up to there the run is the same as on the
// card as it is, and after that it shows how much more the job needs.
#include "capacity.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "convolutions.h"
#include "emulator.h"

namespace emulator {
namespace {

constexpr size_t kLargestCard = size_t(16) << 40;  // a program that allocates until it is refused must end

std::mutex lock;
std::atomic<size_t> used[kMaxDevices], highest[kMaxDevices], for_communicators[kMaxDevices];
bool may_grow = false;
size_t communicator_bytes = 0, limit = kLargestCard;
// torch answers a first refusal by freeing its cache, and gives up at the second.
thread_local bool was_refused = false;

// These two need the lock.
void add(int device, size_t size) { highest[device] = std::max<size_t>(highest[device], used[device] += size); }
size_t left_of(size_t capacity, int device) { return capacity - std::min<size_t>(capacity, used[device]); }

size_t largest(const std::atomic<size_t> (&sizes)[kMaxDevices]) {
  return *std::max_element(std::begin(sizes), std::end(sizes));
}

}  // namespace

bool take(int device, size_t size) {
  std::lock_guard guard(lock);
  if (size > left_of(limit, device)) return false;
  if (size > left_of(std::max<size_t>(card().capacity, highest[device]), device)) {
    if (!may_grow || is_asking_for_workspace()) return false;
    if (!std::exchange(was_refused, true)) return false;
  }
  return add(device, size), true;
}

void end_request() { was_refused = false; }
void give_back(int device, size_t size) { used[device] -= size; }
size_t used_bytes(int device) { return std::min<size_t>(used[device], card().capacity); }
size_t free_bytes(int device) { return card().capacity - used_bytes(device); }

void take_for_communicator(int device) {
  std::lock_guard guard(lock);
  add(device, communicator_bytes);
  for_communicators[device] += communicator_bytes;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// Call it before CUDA starts. Nobody would see a child's card grow, so that one does not.
void memleak_emulator_start_fit(bool grows, size_t bytes_per_communicator) {
  reread_card();
  may_grow = grows, communicator_bytes = bytes_per_communicator;
  pthread_atfork(nullptr, nullptr, [] { may_grow = false; });
}

// Lets no more of a card be taken than this, whatever capacity it reports.
void memleak_emulator_set_limit(size_t bytes) { limit = bytes; }

// Of the fullest card.
size_t memleak_emulator_highest_bytes() { return largest(highest); }
size_t memleak_emulator_communicator_bytes() { return largest(for_communicators); }
}
