// What the parts of the stand-in driver share, with each other and with the library that computes values.
// It uses no class of the standard library, because the two may be built for different C++ ABIs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// Error numbers, which CUDA's runtime and driver share.
constexpr int kInvalidValue = 1, kOutOfMemory = 2, kNotInitialised = 3, kNoDevice = 100, kInvalidDevice = 101,
              kNotSupported = 801, kCaptureUnsupported = 900, kCaptureInvalidated = 901;
constexpr int kMaxDevices = 64;

struct Card {
  size_t capacity;
  int major, minor, multiprocessors;
  char name[128];
};

const Card& card();
int card_count();    // as NVML counts them
int device_count();  // those that CUDA_VISIBLE_DEVICES leaves
int current_device();
bool has_context(int device);
int card_of(int device);
void uuid_of(int card_index, unsigned char* sixteen_bytes);
constexpr size_t kUuidText = 41;  // with its NUL
void write_uuid(int card_index, char* out);
bool was_forked_after_start();
size_t used_bytes(int device);
bool is_device_memory(const void* address);
void* new_handle();

// Sets the runtime's last error, and returns it.
int fail(int error);
// The text of an error that any of the libraries returned.
const char* error_text(int error);

// What a result must say about the emulation. notes.py has the same list.
enum class Note {
  Skipped, NotComputed, UnknownRead, Refused, Workspace, Guessed, Managed, Heuristic, Estimated, Inherited,
  Plausible, UnknownShape, QuietRead, Count
};
void note(Note kind, const char* subject);
// The subject is the user's line that is running.
void note_line(Note kind);
// Calls a function of the `memleak.emulator` package, and copies out the string that it returns.
bool call_python(const char* module, const char* function, char* out, size_t room,
                 const char* argument = nullptr);
// Has start.py run, once, when the first library with kernels is loaded.
void start_python_side();

// What bytes of device memory hold. A result is no better than the worst of its inputs.
enum class Content {
  Known,
  Presumed,   // not computed, but what a healthy run has, such as the answer to a check for NaN
  Plausible,  // made-up indices, and what was worked out from them
  Unknown
};
// The worst in a stretch.
Content content_of(const void* start, size_t size);
void set_content(const void* start, size_t size, Content content);
// To these, all that is not known is unknown.
bool any_unknown();
inline bool is_unknown(const void* start, size_t size) { return content_of(start, size) != Content::Known; }
inline void set_unknown(const void* start, size_t size, bool unknown) {
  set_content(start, size, unknown ? Content::Unknown : Content::Known);
}
void set_all_unknown();
// Records that the program has used such content. reads.py lists the forms, and judges the use.
void note_read(Content content, const char* form);

struct Extent {
  char* start;
  size_t size;
};
// The piece of device memory, as the driver gave it out, that has this address. It is empty if there is none.
Extent region_at(const void* address);
// Narrows that down to one of torch's blocks. The library that computes values sets it.
using BlockFinder = Extent (*)(const void* address);
void set_block_finder(BlockFinder finder);
// Zeroes device memory, and gives whole pages back to the system.
void clear(void* start, size_t size);
// Whether it is still as `clear` left it. Unlike reading it, asking maps no page.
bool is_untouched(const void* start, size_t size);

// Whether the `values` setting lets an operand of this size be computed, or copied.
bool may_compute(size_t bytes);
bool may_copy(size_t bytes);

// The operator whose CUDA kernel a thread is in. Its CPU kernel provides the values afterwards.
struct Operation {
  bool dry = true;          // copies and the operators that it calls write nothing
  bool is_copy = false;     // what it copies to the host is its result, not a question
  int64_t count = -1;       // the answer to a question about the size of its result
  bool launched = false;    // it has launched a kernel of its own
  bool guessed = false;     // it asked for a value that no kernel had computed
  bool miscounted = false;  // an operator that it called counted what no kernel had computed
  bool answerable = false;  // the operators that it called could have computed that value
};
Operation*& current_operation();
// Whether there may be CUDA kernels that have no wrapper yet. Taking the answer resets it.
bool has_new_kernels();
bool take_new_kernels();
// Takes the place of running a kernel.
int launch(const char* name);

}  // namespace emulator

extern "C" {
// Whether this thread runs a CPU kernel for the card. Its allocations are then not the program's.
bool* memleak_emulator_computing();
void memleak_emulator_expect_kernels();
// The bodies of the generated functions; see stubs.py.
int memleak_emulator_refuse(const char* name, int error);
int memleak_emulator_launch(const char* name);
int memleak_emulator_create(void** handle);
int memleak_emulator_no_workspace(const char* name);
}
