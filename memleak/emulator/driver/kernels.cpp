// Kernels are registered, compiled and launched, and never run.
#include <cxxabi.h>
#include <dlfcn.h>
#include <driver_types.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

struct Kernel {
  const void* function;
  const char* name;
};

std::mutex lock;
std::atomic<bool> new_kernels{true};

// Libraries register kernels from their static initialisers.
std::deque<Kernel>& kernels() {
  static auto* kernels = new std::deque<Kernel>;
  return *kernels;
}

std::string name_of(const void* function) {
  std::lock_guard guard(lock);
  auto found =
      std::find_if(kernels().rbegin(), kernels().rend(), [=](auto& k) { return k.function == function; });
  if (found == kernels().rend()) return "a kernel";
  char* readable = abi::__cxa_demangle(found->name, nullptr, nullptr, nullptr);
  std::string name = readable ? readable : found->name;
  free(readable);
  for (std::string noise : {"void ", "(anonymous namespace)::"})
    for (size_t at; (at = name.find(noise)) != name.npos;) name.erase(at, noise.size());
  return name.substr(0, name.find_first_of("<("));
}

int launch_registered(const void* function) {
  if (current_operation()) return launch(nullptr);
  std::string name = name_of(function);
  return name == "at::cuda::spin_kernel" ? 0 : launch(name.c_str());  // torch.cuda._sleep only waits
}

// What is loaded again gets the same handle, so that it takes no more memory.
const char* kept(const std::string& text) {
  static auto* texts = new std::set<std::string>;
  std::lock_guard guard(lock);
  return texts->insert(text).first->c_str();
}

// The parameters through which each module's kernel can write, where ptx.py could tell. A module's handle is
// a key here, and so is that of its function, which starts with the kernel's name.
using Positions = std::vector<int>;
std::map<const void*, Positions>& written = *new std::map<const void*, Positions>;
std::atomic<BlockFinder> find_block{region_at};

const Positions* written_by(const void* handle) {
  std::lock_guard guard(lock);
  auto found = written.find(handle);
  return found == written.end() ? nullptr : &found->second;
}

int load_module(const void** out, const char* reader, const char* source) {
  char answer[8192];
  if (!call_python("ptx", reader, answer, sizeof answer, source) || !*answer) return *out = new_handle(), 0;
  std::istringstream words(answer);
  std::string name;
  words >> name;
  Positions positions;
  for (int position; words >> position;) positions.push_back(position);
  *out = kept(name + '\0' + answer);
  std::lock_guard guard(lock);
  return written.emplace(*out, positions), 0;
}

// A pointer says nothing of how far the kernel goes from it, so all of its storage is spoiled.
int launch_loaded(const char* function, void** arguments) {
  const Positions* positions = current_operation() ? nullptr : written_by(function);
  if (!positions || !arguments) return launch(function);
  note(Note::NotComputed, function);
  for (int position : *positions) {
    auto [start, size] = find_block.load()(*static_cast<void**>(arguments[position]));
    if (size) clear(start, size), set_unknown(start, size, true);
  }
  return 0;
}

// CUB picks its tuning by this, and wants an architecture that torch was compiled for.
int architecture() { return card().major == 8 && card().minor > 6 ? 86 : 10 * card().major + card().minor; }

constexpr int kRegisters = 32, kMaxThreads = 1024;

}  // namespace

void set_block_finder(BlockFinder finder) { find_block = finder; }
bool has_new_kernels() { return new_kernels; }
bool take_new_kernels() { return new_kernels.exchange(false); }

int launch(const char* name) {
  if (Operation* operation = current_operation()) {
    operation->launched = true;
  } else {  // no CPU kernel follows, and nothing says what this one would have written
    note(Note::NotComputed, name);
    set_all_unknown();
  }
  return 0;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

int cudaDeviceGetAttribute(int* out, int which, int device);

void memleak_emulator_expect_kernels() { new_kernels = true; }
int memleak_emulator_launch(const char* name) { return launch(name); }

void* __cudaRegisterFatBinary() { return start_python_side(), new_handle(); }
void __cudaRegisterFunction(void*, const void* function, char*, const char* name) {
  std::lock_guard guard(lock);
  kernels().push_back({function, name});
}
int __cudaGetKernel(const void** out, const void* function) { return *out = function, 0; }
int __cudaLaunchKernel(const void* function) { return launch_registered(function); }
int cudaLaunchKernel(const void* function) { return launch_registered(function); }
int cudaLaunchCooperativeKernel(const void* function) { return launch_registered(function); }
int cudaLaunchKernelExC(const void*, const void* function) { return launch_registered(function); }

int cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->maxThreadsPerBlock = kMaxThreads;
  out->numRegs = kRegisters;
  out->ptxVersion = out->binaryVersion = architecture();
  return 0;
}

// A kernel's registers are not known, so only its threads and shared memory limit it.
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* out, const void*, int threads, size_t shared) {
  int most_threads, most_blocks, most_shared;
  cudaDeviceGetAttribute(&most_threads, cudaDevAttrMaxThreadsPerMultiProcessor, 0);
  cudaDeviceGetAttribute(&most_blocks, cudaDevAttrMaxBlocksPerMultiprocessor, 0);
  cudaDeviceGetAttribute(&most_shared, cudaDevAttrMaxSharedMemoryPerMultiprocessor, 0);
  *out = std::min(
      {most_blocks, most_threads / std::max(threads, 1), int(most_shared / std::max<size_t>(shared, 1))});
  return 0;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out, const void* kernel, int threads,
                                                           size_t shared) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(out, kernel, threads, shared);
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* out, const void* kernel, int threads, size_t shared) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(out, kernel, threads, shared);
}

int cuModuleLoad(const void** out, const char* path) { return load_module(out, "describe_file", path); }
int cuModuleLoadData(const void** out, const char* image) {
  if (strncmp(image, "\177ELF", 4)) return *out = new_handle(), 0;
  return load_module(out, "describe_image", std::to_string(reinterpret_cast<uintptr_t>(image)).c_str());
}
int cuModuleGetFunction(const char** out, const char* module, const char* name) {
  return *out = written_by(module) && !strcmp(module, name) ? module : kept(name), 0;
}
int cuLaunchKernel(const char* function, int, int, int, int, int, int, int, void*, void** arguments) {
  return launch_loaded(function, arguments);
}
int cuLaunchCooperativeKernel(const char* function, int, int, int, int, int, int, int, void*, void** arguments) {
  return launch_loaded(function, arguments);
}
int cuLaunchKernelEx(const void*, const char* function, void** arguments) {
  return launch_loaded(function, arguments);
}
int cuFuncGetAttribute(int* out, int which, const char*) {
  constexpr int kMaxThreadsPerBlock = 0, kNumRegs = 4;
  return *out = which == kMaxThreadsPerBlock ? kMaxThreads : which == kNumRegs ? kRegisters : 0, 0;
}

int cuGetProcAddress(const char* name, void** out) {
  // The newest version of a function is the one that current headers mean by its name.
  for (const char* suffix : {"_v3", "_v2", ""})
    if ((*out = dlsym(RTLD_DEFAULT, (std::string(name) + suffix).c_str()))) break;
  return 0;
}
int cuGetProcAddress_v2(const char* name, void** out, int, uint64_t, int* status) {
  cuGetProcAddress(name, out);
  if (status) *status = *out ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return 0;
}
int cudaGetDriverEntryPoint(const char* name, void** out, uint64_t flags, int* status) {
  return cuGetProcAddress_v2(name, out, CUDA_NUMBER, flags, status);
}
int cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned version, uint64_t flags,
                                     int* status) {
  return cuGetProcAddress_v2(name, out, version, flags, status);
}

// NVRTC makes an empty program.
int nvrtcVersion(int* major, int* minor) {
  return *major = CUDA_NUMBER / 1000, *minor = CUDA_NUMBER % 1000 / 10, 0;
}
int nvrtcGetPTXSize(void*, size_t* out) { return *out = 1, 0; }
int nvrtcGetCUBINSize(void*, size_t* out) { return *out = 1, 0; }
int nvrtcGetProgramLogSize(void*, size_t* out) { return *out = 1, 0; }
int nvrtcGetPTX(void*, char* out) { return *out = 0, 0; }
int nvrtcGetCUBIN(void*, char* out) { return *out = 0, 0; }
int nvrtcGetProgramLog(void*, char* out) { return *out = 0, 0; }
int nvrtcGetLoweredName(void*, const char* name, const char** out) { return *out = kept(name), 0; }

// cuBLAS works in the workspace that torch allocates for it.
int cublasGetMathMode(void*, int* out) { return *out = 0, 0; }
int cublasGetPointerMode_v2(void*, int* out) { return *out = 0, 0; }
size_t cublasLtGetVersion() { return CUBLAS_NUMBER; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* count) {
  return *count = 1, 0;
}

// These three report bad arguments through a number on the host.
#define BATCHED(type)                                                                              \
  int cublas##type##geqrfBatched(void*, int, int, void*, int, void*, int* info) {                  \
    return *info = 0, launch(__func__);                                                            \
  }                                                                                                \
  int cublas##type##gelsBatched(void*, int, int, int, int, void*, int, void*, int, int* info) {    \
    return *info = 0, launch(__func__);                                                            \
  }                                                                                                \
  int cublas##type##getrsBatched(void*, int, int, int, void*, int, void*, void*, int, int* info) { \
    return *info = 0, launch(__func__);                                                            \
  }
BATCHED(S)
BATCHED(D)
BATCHED(C)
BATCHED(Z)

int cufftCreate(int* plan) { return *plan = 1, 0; }
}
