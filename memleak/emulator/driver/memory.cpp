// Device and pinned memory. Both are mappings of the host, so only the pages that are written cost anything.
#include <driver_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "capacity.h"
#include "emulator.h"

namespace emulator {
namespace {

constexpr size_t kGranule = 2 << 20;  // of CUDA's virtual memory calls, and the alignment of segments
constexpr int kHost = -1;

enum class Kind { Allocated, Pooled, Reserved, Managed, Pinned, Registered };

struct Region {
  size_t size;
  int device;
  Kind kind;
};

// The stream-ordered allocator. A real pool reserves more than it hands out, by a rule that is not published.
struct Pool {
  uint64_t used, used_high, reserved_high;
};

struct Physical {
  size_t size;
  int device;
};

std::mutex lock;
std::map<char*, Region>& regions = *new std::map<char*, Region>;  // never destroyed: tensors outlive statics
std::atomic<size_t> managed[kMaxDevices];
Pool pools[kMaxDevices];

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

char* map_device(size_t size) {
  size = round_up(size, kGranule);
  void* mapped = mmap(nullptr, size + kGranule, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  char* raw = static_cast<char*>(mapped);
  char* start = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(raw), kGranule));
  if (start > raw) munmap(raw, start - raw);
  munmap(start + size, raw + kGranule - start);
  madvise(start, size, MADV_NOHUGEPAGE);  // or one written byte would cost 2 MiB
  madvise(start, size, MADV_DONTFORK);
  return start;
}

// A host without the address space must not pass for a full card.
int no_address_space() {
  return fail(memleak_emulator_refuse("more address space than the host allows", kNotSupported));
}

int allocate(void** out, size_t size, Kind kind) {
  *out = nullptr;
  if (was_forked_after_start()) return fail(kNotInitialised);
  if (!size) return 0;
  std::lock_guard guard(lock);
  int device = current_device();
  if (!take(device, size)) return fail(kOutOfMemory);
  end_request();
  char* start = map_device(size);
  if (!start) return give_back(device, size), no_address_space();
  regions[start] = {size, device, kind};
  if (kind == Kind::Pooled) {
    Pool& pool = pools[device];
    pool.used_high = std::max(pool.used_high, pool.used += size);
    pool.reserved_high = std::max(pool.reserved_high, pool.used);
  }
  return *out = start, 0;
}

int release(void* address) {
  if (was_forked_after_start()) return fail(kNotInitialised);
  if (!address) return current_device(), 0;  // the usual way to make a context
  std::lock_guard guard(lock);
  auto found = regions.find(static_cast<char*>(address));
  if (found == regions.end()) return fail(kInvalidValue);
  auto [size, device, kind] = found->second;
  regions.erase(found);
  if (kind == Kind::Allocated || kind == Kind::Pooled) give_back(device, size);
  if (kind == Kind::Pooled) pools[device].used -= size;
  if (kind == Kind::Managed) managed[device] -= size;
  if (kind != Kind::Registered) munmap(address, device == kHost ? size : round_up(size, kGranule));
  set_unknown(address, size, false);
  return 0;
}

// Needs the lock.
const Region* region_of(const void* address) {
  auto after = regions.upper_bound(static_cast<char*>(const_cast<void*>(address)));
  if (after == regions.begin()) return nullptr;
  auto& [start, region] = *--after;
  return address < start + region.size ? &region : nullptr;
}

}  // namespace

bool is_device_memory(const void* address) {
  std::lock_guard guard(lock);
  const Region* region = region_of(address);
  return region && region->device != kHost;
}

Extent region_at(const void* address) {
  std::lock_guard guard(lock);
  const Region* region = region_of(address);
  if (!region || region->device == kHost) return {};
  return {std::prev(regions.upper_bound(static_cast<char*>(const_cast<void*>(address))))->first, region->size};
}

void set_all_unknown() {
  std::lock_guard guard(lock);
  for (auto& [start, region] : regions)
    if (region.device != kHost) set_unknown(start, region.size, true);
}

}  // namespace emulator

using namespace emulator;

extern "C" {

int cudaMalloc(void** out, size_t size) { return allocate(out, size, Kind::Allocated); }
int cudaFree(void* address) { return release(address); }
int cuMemAlloc_v2(void** out, size_t size) { return cudaMalloc(out, size); }
int cuMemFree_v2(void* address) { return release(address); }
int cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = free_bytes(current_device()), *total = card().capacity, 0;
}
int cuMemGetInfo_v2(size_t* free, size_t* total) { return cudaMemGetInfo(free, total); }

// Managed memory may exceed the card, and gives way to all else, so it takes none of the capacity.
int cudaMallocManaged(void** out, size_t size) {
  *out = nullptr;
  if (was_forked_after_start()) return fail(kNotInitialised);
  if (!size) return fail(kInvalidValue);
  note_line(Note::Managed);
  char* start = map_device(size);
  if (!start) return no_address_space();
  std::lock_guard guard(lock);
  regions[start] = {size, current_device(), Kind::Managed};
  managed[current_device()] += size;
  return *out = start, 0;
}
int cuMemAllocManaged(void** out, size_t size) { return cudaMallocManaged(out, size); }
size_t memleak_emulator_managed_bytes(int device) { return managed[device]; }

// NVIDIA's driver also maps pinned memory as shared pages of /dev/zero.
int cudaHostAlloc(void** out, size_t size, unsigned) {
  *out = nullptr;
  if (was_forked_after_start()) return fail(kNotInitialised);
  if (!size) return 0;
  void* start =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return fail(kOutOfMemory);
  std::lock_guard guard(lock);
  regions[static_cast<char*>(start)] = {size, kHost, Kind::Pinned};
  return *out = start, 0;
}
int cudaMallocHost(void** out, size_t size) { return cudaHostAlloc(out, size, 0); }
int cudaFreeHost(void* address) { return release(address); }
int cudaHostRegister(char* start, size_t size, unsigned) {
  std::lock_guard guard(lock);
  return regions.emplace(start, Region{size, kHost, Kind::Registered}).second
             ? 0
             : fail(cudaErrorHostMemoryAlreadyRegistered);
}
int cudaHostUnregister(void* address) { return release(address); }
int cudaHostGetDevicePointer(void** out, void* address, unsigned) { return *out = address, 0; }

int cudaPointerGetAttributes(cudaPointerAttributes* out, void* address) {
  std::lock_guard guard(lock);
  *out = {};
  out->device = cudaInvalidDeviceId;
  if (const Region* region = region_of(address)) {
    bool is_pinned = region->device == kHost;
    bool is_managed = region->kind == Kind::Managed;
    out->type = is_pinned ? cudaMemoryTypeHost : is_managed ? cudaMemoryTypeManaged : cudaMemoryTypeDevice;
    out->device = std::max(region->device, 0);
    out->devicePointer = address;
    out->hostPointer = is_pinned || is_managed ? address : nullptr;
  }
  return 0;
}

int cuPointerGetAttribute(void* out, int which, void* address) {
  constexpr int kMemoryType = 2, kDevicePointer = 3, kDeviceOrdinal = 9;
  cudaPointerAttributes found;
  cudaPointerGetAttributes(&found, address);
  if (!found.devicePointer) return kInvalidValue;
  switch (which) {
    case kMemoryType: return *static_cast<int*>(out) = found.type, 0;
    case kDevicePointer: return *static_cast<void**>(out) = address, 0;
    case kDeviceOrdinal: return *static_cast<int*>(out) = found.device, 0;
    default: return memleak_emulator_refuse(__func__, kNotSupported);
  }
}

// Expandable segments. A reserved range is usable at once, so physical memory is only a number.
int cuMemGetAllocationGranularity(size_t* out) { return *out = kGranule, 0; }
int cuMemAddressReserve(char** out, size_t size) {
  std::lock_guard guard(lock);
  if (!(*out = map_device(size))) return no_address_space();
  regions[*out] = {size, current_device(), Kind::Reserved};
  return 0;
}
int cuMemAddressFree(void* start, size_t) { return release(start); }
int cuMemCreate(Physical** out, size_t size, const int* properties) {
  int device = properties[3];  // type, handle types, then the location's type and number
  std::lock_guard guard(lock);
  return take(device, size) ? (*out = new Physical{size, device}, 0) : kOutOfMemory;
}
int cuMemRelease(Physical* physical) {
  give_back(physical->device, physical->size);
  return delete physical, 0;
}
int cuMemMap() { return end_request(), 0; }
int cuMemUnmap(void* start, size_t size) { return clear(start, size), set_unknown(start, size, false), 0; }

int cudaMallocAsync(void** out, size_t size) {
  note(Note::Workspace, "cudaMallocAsync's pool");
  return allocate(out, size, Kind::Pooled);
}
int cudaFreeAsync(void* address) { return release(address); }
int cudaDeviceGetDefaultMemPool(Pool** out, int device) { return *out = &pools[device], 0; }
int cudaMemPoolGetAttribute(Pool* pool, int which, uint64_t* out) {
  std::lock_guard guard(lock);
  switch (which) {
    case cudaMemPoolAttrUsedMemCurrent:
    case cudaMemPoolAttrReservedMemCurrent: return *out = pool->used, 0;
    case cudaMemPoolAttrUsedMemHigh: return *out = std::max(pool->used_high, pool->used), 0;
    case cudaMemPoolAttrReservedMemHigh: return *out = std::max(pool->reserved_high, pool->used), 0;
    default: return memleak_emulator_refuse(__func__, kNotSupported);
  }
}
int cudaMemPoolSetAttribute(Pool* pool, int which, void*) {
  std::lock_guard guard(lock);
  if (which == cudaMemPoolAttrUsedMemHigh) pool->used_high = pool->used;
  if (which == cudaMemPoolAttrReservedMemHigh) pool->reserved_high = pool->used;
  return 0;
}
// What a graph allocates under this allocator is counted in the pool.
int cudaDeviceGetGraphMemAttribute(int, int, uint64_t* out) { return *out = 0, 0; }
}
