// Loaded into a running process by gdb. It only starts a thread, so that gdb can let go at once.
// That thread waits for the GIL like any other, which makes every point at which it runs a safe one.
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

// The process has these, whichever Python it is.
extern "C" {
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyDict_New();
void* PyRun_StringFlags(const char*, int, void*, void*, void*);
void PyErr_Clear();
void Py_DecRef(void*);
}

namespace {

constexpr int kFileInput = 257;
constexpr size_t kMostBytes = 1 << 16;

void* run(void* source) {
  if (Py_IsInitialized()) {
    int state = PyGILState_Ensure();
    if (void* globals = PyDict_New()) {
      Py_DecRef(PyRun_StringFlags(static_cast<char*>(source), kFileInput, globals, globals, nullptr));
      Py_DecRef(globals);
    }
    PyErr_Clear();
    PyGILState_Release(state);
  }
  free(source);
  return nullptr;
}

}  // namespace

// Runs a Python file in a new thread. Returns 1 if that has started.
extern "C" int memleak_visit(const char* path) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
  if (file < 0) return 0;
  void* source = calloc(1, kMostBytes + 1);
  bool is_read = source && read(file, source, kMostBytes) > 0;
  close(file);
  sigset_t all, before;
  sigfillset(&all);  // the program's signals are for its own threads
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  bool has_started = is_read && pthread_create(&thread, nullptr, run, source) == 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (has_started) {
    pthread_detach(thread);
  } else {
    free(source);
  }
  return has_started;
}
