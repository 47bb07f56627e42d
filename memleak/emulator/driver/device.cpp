// The cards, as the environment describes them.
#include <dlfcn.h>
#include <driver_types.h>
#include <link.h>
#include <pthread.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "capacity.h"
#include "emulator.h"

namespace emulator {
namespace {

thread_local int device_here = 0;
std::atomic<uint64_t> contexts{0};  // a bit for each device that was used
bool forked_after_start = false;
Card chosen_card;  // of a process that was forked to run on another card than its parent's

Card card_from_environment() {
  Card card{};
  if (const char* text = getenv("MEMLEAK_EMULATOR_CARD"))
    sscanf(text, "%zu %d.%d %d %127[^\n]", &card.capacity, &card.major, &card.minor, &card.multiprocessors,
           card.name);
  return card;
}

// An entry is a card's number, or a start of its UUID that no other has. Returns -1 if it names no card.
int card_named(const std::string& entry) {
  char *end, uuid[kUuidText];
  long found = strtol(entry.c_str(), &end, 10);
  if (end != entry.c_str()) return found < card_count() ? found : -1;
  int matches = 0;
  for (int index = 0; entry.rfind("GPU-", 0) == 0 && index < card_count(); ++index)
    if (write_uuid(index, uuid), !strncmp(uuid, entry.c_str(), entry.size())) found = index, ++matches;
  return matches == 1 ? found : -1;
}

// CUDA reads the variable once, and stops at the first entry that is no card.
const std::vector<int>& visible_cards() {
  static const auto* cards = [] {
    pthread_atfork(nullptr, nullptr, [] { forked_after_start = true; });
    auto* cards = new std::vector<int>;
    const char* text = getenv("CUDA_VISIBLE_DEVICES");
    for (int index = 0; !text && index < card_count(); ++index) cards->push_back(index);
    for (const char* end; text; text = *end ? end + 1 : nullptr) {
      int index = card_named({text, end = strchrnul(text, ',')});
      if (index < 0) break;
      cards->push_back(index);
    }
    return cards;
  }();
  return *cards;
}

// The limits of each compute capability, from the CUDA C++ Programming Guide.
struct Limits {
  int threads, blocks, shared_kib;  // of one multiprocessor
};

Limits limits() {
  switch (10 * card().major + card().minor) {
    case 75: return {1024, 16, 64};
    case 80: return {2048, 32, 164};
    case 86: return {1536, 16, 100};
    case 90:
    case 100: return {2048, 32, 228};
    default: return {1536, 24, 100};
  }
}

// The runtime and the driver number the attributes alike. A feature that is not listed is absent.
int attribute(int which, int device) {
  constexpr int kVirtualMemory = 102, kClockRate = 13, kMemoryClockRate = 36;
  int reserved_shared = card().major >= 8 ? 1024 : 0;
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return card().major;
    case cudaDevAttrComputeCapabilityMinor: return card().minor;
    case cudaDevAttrMultiProcessorCount: return card().multiprocessors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return limits().threads;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return limits().blocks;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return limits().shared_kib << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return (limits().shared_kib << 10) - reserved_shared;
    case cudaDevAttrReservedSharedMemoryPerBlock: return reserved_shared;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
    case cudaDevAttrTotalConstantMemory: return 65536;
    case cudaDevAttrPciBusId: return card_of(device) + 1;
    case cudaDevAttrMemoryPoolsSupported:
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrManagedMemory:
    case cudaDevAttrConcurrentManagedAccess:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrHostRegisterSupported:
    case cudaDevAttrCanUseHostPointerForRegisteredMem:
    case kVirtualMemory: return 1;
    // These describe speed alone, and are nominal. Callers divide by them.
    case kClockRate:
    case kMemoryClockRate: return 1000000;
    case cudaDevAttrGlobalMemoryBusWidth: return 1024;
    case cudaDevAttrL2CacheSize: return 4 << 20;
    default: return 0;
  }
}

// torch asks for the number of devices before it runs any operator, so that is when they are wrapped.
bool wrap_operators() {
  void* torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!torch) return true;
  link_map* loaded;
  struct stat file;
  dlinfo(torch, RTLD_DI_LINKMAP, &loaded);
  if (stat(loaded->l_name, &file) || file.st_size != TORCH_CUDA_BYTES) {
    fprintf(stderr,
            "memleak: the emulator was built for another torch than %s. Install memleak beside that one.\n",
            loaded->l_name);
    return false;
  }
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&card), &self);
  std::string path = self.dli_fname;
  void* values = dlopen((path.substr(0, path.rfind('/')) + "/values.so").c_str(), RTLD_NOW);
  if (!values) {
    fprintf(stderr, "memleak: the emulator cannot compute values: %s\n", dlerror());
    return false;
  }
  reinterpret_cast<void (*)()>(dlsym(values, "memleak_wrap_operators"))();
  return true;
}

int check(int device) { return device >= 0 && device < device_count() ? 0 : fail(kInvalidDevice); }

}  // namespace

const Card& card() {
  static const Card card = card_from_environment();
  return chosen_card.capacity ? chosen_card : card;
}

void reread_card() { chosen_card = card_from_environment(); }

int card_count() {
  const char* text = getenv("MEMLEAK_EMULATOR_GPUS");
  if (!text) text = getenv("LOCAL_WORLD_SIZE");  // a card for each rank
  return card().capacity ? std::clamp(text ? atoi(text) : 1, 1, kMaxDevices) : 0;
}

int device_count() { return visible_cards().size(); }
int card_of(int device) { return visible_cards()[device]; }
bool has_context(int device) { return contexts >> device & 1; }
bool was_forked_after_start() { return forked_after_start; }

int current_device() {
  contexts |= uint64_t(1) << device_here;
  return device_here;
}

void uuid_of(int card_index, unsigned char* out) {
  out[0] = card_index;  // first, so that a short start of it names the card
  memcpy(out + 1, "memleak-emulate", 15);
}

void write_uuid(int card_index, char* out) {
  unsigned char bytes[16];
  uuid_of(card_index, bytes);
  out += sprintf(out, "GPU");
  for (int at = 0; at < 16; ++at)
    out += sprintf(out, at == 0 || (at >= 4 && at <= 10 && at % 2 == 0) ? "-%02x" : "%02x", bytes[at]);
}

void* new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return reinterpret_cast<void*>(last += 16);
}

}  // namespace emulator

using namespace emulator;

extern "C" {

int memleak_emulator_create(void** handle) { return *handle = new_handle(), 0; }

// For an operator that may be the very next to run.
void memleak_emulator_wrap_kernels() { memleak_emulator_expect_kernels(), wrap_operators(); }

int cudaGetDeviceCount(int* out) {
  *out = wrap_operators() ? device_count() : 0;
  return *out ? 0 : fail(kNoDevice);
}
int cudaGetDevice(int* out) { return *out = device_here, 0; }
int cudaSetDevice(int device) {
  if (int error = check(device)) return error;
  device_here = device;
  current_device();
  return 0;
}
int cudaDriverGetVersion(int* out) { return *out = CUDA_NUMBER, 0; }
int cudaRuntimeGetVersion(int* out) { return *out = CUDA_NUMBER, 0; }
int cudaDeviceGetAttribute(int* out, int which, int device) {
  if (int error = check(device)) return error;
  return *out = attribute(which, device), 0;
}
int cudaDeviceCanAccessPeer(int* out, int one, int other) { return *out = one != other, 0; }
int cudaDeviceGetPCIBusId(char* out, int room, int device) {
  return snprintf(out, room, "0000:%02X:00.0", attribute(cudaDevAttrPciBusId, device)), 0;
}

int cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  if (int error = check(device)) return error;
  auto get = [device](int which) { return attribute(which, device); };
  *out = {};
  strcpy(out->name, card().name);
  uuid_of(card_of(device), reinterpret_cast<unsigned char*>(out->uuid.bytes));
  out->totalGlobalMem = card().capacity;
  out->major = card().major;
  out->minor = card().minor;
  out->multiProcessorCount = card().multiprocessors;
  out->warpSize = get(cudaDevAttrWarpSize);
  out->maxThreadsPerBlock = get(cudaDevAttrMaxThreadsPerBlock);
  out->maxThreadsPerMultiProcessor = get(cudaDevAttrMaxThreadsPerMultiProcessor);
  out->maxBlocksPerMultiProcessor = get(cudaDevAttrMaxBlocksPerMultiprocessor);
  out->regsPerBlock = get(cudaDevAttrMaxRegistersPerBlock);
  out->regsPerMultiprocessor = get(cudaDevAttrMaxRegistersPerMultiprocessor);
  out->sharedMemPerBlock = get(cudaDevAttrMaxSharedMemoryPerBlock);
  out->sharedMemPerBlockOptin = get(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  out->sharedMemPerMultiprocessor = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  out->reservedSharedMemPerBlock = get(cudaDevAttrReservedSharedMemoryPerBlock);
  out->totalConstMem = get(cudaDevAttrTotalConstantMemory);
  out->l2CacheSize = get(cudaDevAttrL2CacheSize);
  out->memoryBusWidth = get(cudaDevAttrGlobalMemoryBusWidth);
  out->pciBusID = get(cudaDevAttrPciBusId);
  out->unifiedAddressing = out->canMapHostMemory = out->cooperativeLaunch = out->memoryPoolsSupported = 1;
  out->managedMemory = out->concurrentManagedAccess = 1;
  for (int axis = 0; axis < 3; ++axis) {
    out->maxThreadsDim[axis] = get(cudaDevAttrMaxBlockDimX + axis);
    out->maxGridSize[axis] = get(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}
int cudaGetDeviceProperties_v2(cudaDeviceProp* out, int device) {
  return cudaGetDeviceProperties(out, device);
}

// A context is its device's number, plus one.
int cuInit(unsigned) { return device_count() ? 0 : kNoDevice; }
int cuDriverGetVersion(int* out) { return cudaDriverGetVersion(out); }
int cuDeviceGetCount(int* out) { return *out = device_count(), 0; }
int cuDeviceGet(int* out, int device) { return *out = device, check(device); }
int cuDeviceGetAttribute(int* out, int which, int device) {
  return cudaDeviceGetAttribute(out, which, device);
}
int cuDeviceGetName(char* out, int room, int) { return snprintf(out, room, "%s", card().name), 0; }
int cuDeviceTotalMem_v2(size_t* out, int) { return *out = card().capacity, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  return *flags = 0, *active = has_context(device), 0;
}
int cuDevicePrimaryCtxRetain(intptr_t* out, int device) { return *out = device + 1, 0; }
int cuCtxGetCurrent(intptr_t* out) { return *out = current_device() + 1, 0; }
int cuCtxSetCurrent(intptr_t context) { return context ? cudaSetDevice(context - 1) : 0; }
int cuCtxGetDevice(int* out) { return cudaGetDevice(out); }
int cuCtxGetLimit(size_t* out, int) { return *out = 0, 0; }
}
