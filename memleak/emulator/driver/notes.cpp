// Errors, and the record of everything that the emulation left out.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "emulator.h"

// From Python's stable ABI. They are weak, since the driver is loaded into every child process.
#define PYTHON extern "C" __attribute__((weak))
PYTHON int Py_IsInitialized();
PYTHON int PyGILState_Ensure();
PYTHON void PyGILState_Release(int);
PYTHON void* PyImport_ImportModule(const char*);
PYTHON void* PyObject_CallMethod(void*, const char*, const char*, ...);
PYTHON const char* PyUnicode_AsUTF8AndSize(void*, long*);
PYTHON void PyErr_Fetch(void**, void**, void**);
PYTHON void PyErr_Restore(void*, void*, void*);
PYTHON void Py_DecRef(void*);
PYTHON int Py_AddPendingCall(int (*)(void*), void*);

namespace emulator {
namespace {

struct Record {
  std::mutex lock;
  std::map<std::string, int64_t, std::less<>> counts[int(Note::Count)];
};

Record& record() {
  static Record* record = [] {
    pthread_atfork([] { emulator::record().lock.lock(); }, [] { emulator::record().lock.unlock(); },
                   [] { emulator::record().lock.unlock(); });
    return new Record;
  }();
  return *record;
}

thread_local int last_error = 0;
thread_local char last_refusal[256] = "operation not supported";

// `memleak emulate` makes no report, so each note is printed when it first applies. `watch` prints the
// first unknown read, since a script that it misleads may never end.
void announce(Note kind, const char* subject, bool is_first_of_kind) {
  static const char* const sentences[] = {
      "some operations are skipped, starting with %s; --values all computes them",
      "%s did not run, so its values are unknown",
      "%s reads a value that was not computed",
      "%s is not emulated, and was refused",
      "the workspace of %s is not modelled",
      "the temporaries of %s are only approximate",
      "%s allocates managed memory, which takes none of the card's capacity",
      "the workspaces of convolutions are from cuDNN's heuristics, and a real card may choose others",
      "the workspaces of convolutions are estimates, since no cuDNN 9.8 or later could be asked",
      nullptr,
      "%s goes by made-up indices, since the scores behind them were not computed",
      "%s takes a shape from a value that was not computed",
      nullptr,
  };
  bool is_told_once = kind == Note::Skipped || kind == Note::Heuristic || kind == Note::Estimated;
  bool is_told_already = !sentences[int(kind)] || (is_told_once && !is_first_of_kind);
  const char* wanted = getenv("MEMLEAK_EMULATOR_ANNOUNCES");
  if (is_told_already || !wanted) return;
  bool may_mislead = kind == Note::UnknownRead || kind == Note::UnknownShape || kind == Note::Plausible;
  if (!strcmp(wanted, "first read") && !(may_mislead && is_first_of_kind)) return;
  char line[1024];
  snprintf(line, sizeof line, sentences[int(kind)], subject);
  fprintf(stderr, "memleak: %s\n", line);
}

// Tells the undo log that this run's files must not stand. Its byte exists already, so a full disk does no harm.
void mark_inexact() {
  const char* log = getenv("MEMLEAK_UNDO_LOG");
  int flag = log ? syscall(SYS_openat, AT_FDCWD, (std::string(log) + "/inexact").c_str(), O_WRONLY | O_CLOEXEC) : -1;
  if (flag >= 0) syscall(SYS_write, flag, "1", 1), syscall(SYS_close, flag);
}

}  // namespace

int fail(int error) { return last_error = error; }

const char* error_text(int error) {
  switch (error) {
    case 0: return "no error";
    case kInvalidValue: return "invalid argument";
    case kOutOfMemory: return "out of memory";
    case kNotInitialised: return "initialization error";
    case kNoDevice: return "no CUDA-capable device is detected";
    case kInvalidDevice: return "invalid device ordinal";
    case kCaptureUnsupported: return "operation not permitted when stream is capturing";
    case kCaptureInvalidated: return "operation failed due to a previous error during capture";
    default: return last_refusal;
  }
}

void note(Note kind, const char* subject) {
  std::lock_guard guard(record().lock);
  auto& counts = record().counts[int(kind)];
  auto found = counts.find(subject);
  if (found == counts.end()) {
    announce(kind, subject, counts.empty());
    if (kind <= Note::Refused || kind >= Note::Inherited) mark_inexact();
    found = counts.emplace(subject, 0).first;
  }
  ++found->second;
}

bool call_python(const char* module, const char* function, char* out, size_t room, const char* argument) {
  if (!Py_IsInitialized || !Py_IsInitialized()) return false;
  int gil = PyGILState_Ensure();
  void *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  void* imported = PyImport_ImportModule((std::string("memleak.emulator.") + module).c_str());
  void* returned = imported ? PyObject_CallMethod(imported, function, argument ? "s" : nullptr, argument) : nullptr;
  const char* text = returned ? PyUnicode_AsUTF8AndSize(returned, nullptr) : nullptr;
  if (text) snprintf(out, room, "%s", text);
  Py_DecRef(returned);
  Py_DecRef(imported);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  return text;
}

// Libraries are loaded under the loader's lock, so the call is left to Python's main thread.
void start_python_side() {
  static std::atomic<bool> is_started{false};
  if (!Py_IsInitialized || !Py_IsInitialized() || is_started.exchange(true)) return;
  Py_AddPendingCall(
      [](void*) {
        char unused[1];
        if (!call_python("start", "adapt_libraries", unused, sizeof unused))
          fprintf(stderr, "memleak: this Python cannot import memleak, which the emulated GPU needs.\n");
        return 0;
      },
      nullptr);
}

void note_line(Note kind) {
  char line[768] = "a line outside Python";
  call_python("notes", "current_line", line, sizeof line);
  note(kind, line);
}

void note_read(Content content, const char* form) {
  if (content == Content::Known) return;
  if (content == Content::Presumed) return note(Note::Inherited, "");
  if (content == Content::Plausible) return note_line(Note::Plausible);
  char unused[1];
  if (!call_python("reads", "note_unknown_read", unused, sizeof unused, form))
    note_line(strcmp(form, "shape") ? Note::UnknownRead : Note::UnknownShape);
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// Returns the length of the record, and writes it if it fits: kind, count and subject, each ended by a NUL.
size_t memleak_emulator_notes(char* out, size_t room) {
  std::string text;
  std::lock_guard guard(record().lock);
  for (int kind = 0; kind < int(Note::Count); ++kind)
    for (auto& [subject, count] : record().counts[kind])
      text += std::to_string(kind) + '\0' + std::to_string(count) + '\0' + subject + '\0';
  if (text.size() <= room) memcpy(out, text.data(), text.size());
  return text.size();
}

void memleak_emulator_note(int kind, const char* subject) { note(Note(kind), subject); }

int memleak_emulator_refuse(const char* name, int error) {
  snprintf(last_refusal, sizeof last_refusal, "memleak's emulated GPU does not support %s", name);
  note(Note::Refused, name);
  return strncmp(name, "cuda", 4) ? error : fail(error);
}

int memleak_emulator_no_workspace(const char* name) {
  note(Note::Workspace, name);
  return 0;
}

int cudaPeekAtLastError() { return last_error; }
int cudaGetLastError() {
  int error = last_error;
  last_error = 0;
  return error;
}

const char* cudaGetErrorString(int error) { return error_text(error); }
const char* cudaGetErrorName(int error) { return error_text(error); }
int cuGetErrorString(int error, const char** out) { return *out = error_text(error), 0; }
int cuGetErrorName(int error, const char** out) { return cuGetErrorString(error, out); }
int cuptiGetResultString(int, const char** out) { return *out = "the emulated GPU cannot be profiled", 0; }
const char* cublasGetStatusString(int) { return last_refusal; }
const char* cudnnGetErrorString(int) { return last_refusal; }
void cudnnGetLastErrorString(char* out, size_t room) { snprintf(out, room, "%s", last_refusal); }
const char* cusparseGetErrorString(int) { return last_refusal; }
const char* nvrtcGetErrorString(int) { return last_refusal; }
}
