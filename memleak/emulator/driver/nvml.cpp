// NVML's view of the cards. It knows this process alone.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "emulator.h"

using namespace emulator;

namespace {

constexpr int kInvalidArgument = 2, kNotFound = 6, kInsufficientSize = 7;

// A handle is the card's number, plus one. Returns -1 for a card that this process has not used.
int device_of(intptr_t handle) {
  for (int device = 0; device < kMaxDevices; ++device)  // asking for the devices would start CUDA
    if (has_context(device) && device < device_count() && card_of(device) == handle - 1) return device;
  return -1;
}

size_t used_on(intptr_t handle) { return device_of(handle) < 0 ? 0 : used_bytes(device_of(handle)); }

struct Process {
  unsigned pid;
  unsigned long long bytes;
};

struct Bus {  // nvmlPciInfo_t
  char short_id[16];
  unsigned domain, bus, device, product, subsystem;
  char id[32];
};

}  // namespace

extern "C" {

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags() { return 0; }
int nvmlShutdown() { return 0; }
const char* nvmlErrorString(int) { return "not available on memleak's emulated GPU"; }
int nvmlSystemGetCudaDriverVersion_v2(int* out) { return *out = CUDA_NUMBER, 0; }
int nvmlDeviceGetCount_v2(unsigned* out) { return *out = card_count(), 0; }
int nvmlDeviceGetName(intptr_t, char* out, unsigned room) {
  return snprintf(out, room, "%s", card().name), 0;
}
int nvmlDeviceGetGpuFabricInfoV() { return 0; }  // the caller's zeros say that there is no fabric
int nvmlDeviceGetIndex(intptr_t handle, unsigned* out) { return *out = handle - 1, 0; }
int nvmlDeviceGetCudaComputeCapability(intptr_t, int* major, int* minor) {
  return *major = card().major, *minor = card().minor, 0;
}

int nvmlDeviceGetUUID(intptr_t handle, char* out, unsigned room) {
  return room < kUuidText ? kInsufficientSize : (write_uuid(handle - 1, out), 0);
}
int nvmlDeviceGetPciInfo_v3(intptr_t handle, Bus* out) {
  *out = {"", 0, unsigned(handle)};
  snprintf(out->short_id, sizeof out->short_id, "0000:%02X:00.0", out->bus % 256);
  return snprintf(out->id, sizeof out->id, "0000%s", out->short_id), 0;
}
// The first driver of this CUDA's major version.
int nvmlSystemGetDriverVersion(char* out, unsigned room) {
  return snprintf(out, room, "%s", CUDA_NUMBER < 13000 ? "525.60.13" : "580.65.06"), 0;
}

// Loggers ask for these. No card is at work, so each is zero.
int nvmlDeviceGetUtilizationRates(intptr_t, unsigned* out) { return out[0] = out[1] = 0; }
int nvmlDeviceGetTemperature(intptr_t, int, unsigned* out) { return *out = 0; }
int nvmlDeviceGetTemperatureV(intptr_t, int* out) { return out[2] = 0; }  // after a version and a sensor
int nvmlDeviceGetPowerUsage(intptr_t, unsigned* out) { return *out = 0; }
int nvmlDeviceGetClockInfo(intptr_t, int, unsigned* out) { return *out = 0; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(intptr_t, unsigned* count) { return *count = 0; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t* out) {
  return *out = index + 1, index < unsigned(card_count()) ? 0 : kInvalidArgument;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, intptr_t* out) {
  const char* bus = strchr(id, ':');
  return bus ? nvmlDeviceGetHandleByIndex_v2(strtol(bus + 1, nullptr, 16) - 1, out) : kInvalidArgument;
}
int nvmlDeviceGetHandleByUUID(const char* wanted, intptr_t* out) {
  char uuid[kUuidText];
  for (*out = 1; *out <= card_count(); ++*out)
    if (nvmlDeviceGetUUID(*out, uuid, sizeof uuid), !strcmp(uuid, wanted)) return 0;
  return kNotFound;
}

int nvmlDeviceGetMemoryInfo(intptr_t handle, unsigned long long* out) {
  size_t used = used_on(handle);
  return out[0] = card().capacity, out[1] = card().capacity - used, out[2] = used, 0;
}
int nvmlDeviceGetMemoryInfo_v2(intptr_t handle,
                               unsigned long long* out) {  // version, total, reserved, free, used
  size_t used = used_on(handle);
  return out[1] = card().capacity, out[2] = 0, out[3] = card().capacity - used, out[4] = used, 0;
}

// Every version of the structure starts with the same two fields.
int nvmlDeviceGetComputeRunningProcesses(intptr_t handle, unsigned* count, Process* out) {
  unsigned room = *count;
  *count = device_of(handle) >= 0;
  if (*count > room) return kInsufficientSize;
  if (*count) *out = {unsigned(getpid()), used_on(handle)};
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses_v2(intptr_t handle, unsigned* count, Process* out) {
  return nvmlDeviceGetComputeRunningProcesses(handle, count, out);
}
int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned* count, Process* out) {
  return nvmlDeviceGetComputeRunningProcesses(handle, count, out);
}
}
