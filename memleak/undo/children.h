// Carries the protection into each program of a job, however that was started.
#pragma once
#include <alloca.h>

#include "paths.h"

// From Python's stable ABI. They are weak, since most programs have no Python.
#define PYTHON extern "C" __attribute__((weak, visibility("default")))
PYTHON int Py_IsInitialized();
PYTHON int Py_AddPendingCall(int (*)(void*), void*);
PYTHON void* PyImport_ImportModule(const char*);
PYTHON void* PyObject_CallMethod(void*, const char*, const char*, ...);
PYTHON void PyErr_Clear();
PYTHON void Py_DecRef(void*);

namespace {

using List = char* const*;
constexpr char kLogVariable[] = "MEMLEAK_UNDO_LOG";
const char* library = "";  // this one's path

const char* value_of(const char* entry, const char* variable) {
  size_t length = strlen(variable);
  return !strncmp(entry, variable, length) && entry[length] == '=' ? entry + length + 1 : nullptr;
}

// Calls `start` with the given environment, and in it what makes a program log its changes.
template <typename Start>
int with_logging(List given, Start start) {
  if (!*undo_folder.text || !*library || strpbrk(library, " :")) return start(given);
  size_t count = 0, kept = 0;
  while (given && given[count]) ++count;
  char** entries = static_cast<char**>(alloca((count + 3) * sizeof(char*)));
  const char *log = undo_folder, *others = "";
  for (size_t index = 0; index < count; ++index)
    if (const char* value = value_of(given[index], kLogVariable)) log = value;
    else if ((value = value_of(given[index], "LD_PRELOAD"))) others = value;
    else entries[kept++] = given[index];
  Path log_entry, preload_entry;
  const char* missing = strstr(others, strrchr(library, '/') + 1) ? "" : library;
  if (!log_entry.print(0, "%s=%s", kLogVariable, log) ||
      !preload_entry.print(0, "LD_PRELOAD=%s%s%s", others, *others && *missing ? ":" : "", missing))
    return start(given);
  entries[kept++] = log_entry.text, entries[kept++] = preload_entry.text, entries[kept] = nullptr;
  return start(entries);
}

// Has uploads.py run once a Python program begins to import huggingface_hub.
void notice_import(const char* opened) {
  static bool is_noticed;
  if (is_noticed || !Py_IsInitialized || !*undo_folder.text || !opened || !strstr(opened, "/huggingface_hub/"))
    return;
  is_noticed = Py_IsInitialized() &&
               !Py_AddPendingCall(
                   [](void*) {
                     void* module = PyImport_ImportModule("memleak.undo.uploads");
                     Py_DecRef(module ? PyObject_CallMethod(module, "guard_uploads", nullptr) : nullptr);
                     Py_DecRef(module);
                     return PyErr_Clear(), 0;  // another Python may not have memleak
                   },
                   nullptr);
}

}  // namespace
