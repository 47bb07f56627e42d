// Tells a listener of each return from a Python function, by taking the place of its entry point from C.
// A hook or a wrapper would be seen by torch.compile, by pickle and by torch's own fast paths. This is not.
// calls.py loads it with ctypes. All of it runs with the GIL.
#include <cstddef>
#include <cstdint>
#include <deque>
#include <initializer_list>
#include <utility>

using Entry = void* (*)(void* function, void* const* arguments, size_t count, void* keywords);

// Declared here so that users need no Python headers.
extern "C" {
extern char PyFunction_Type[], _Py_NoneStruct[];
void Py_IncRef(void*);
void Py_DecRef(void*);
void* PyTuple_New(long);
long PyTuple_Size(void*);
int PyTuple_SetItem(void*, long, void*);
void* PyObject_CallObject(void*, void*);
void* PyObject_CallFunctionObjArgs(void*, ...);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
[[gnu::weak]] void PyFunction_SetVectorcall(void*, Entry);  // from Python 3.12
}

namespace {

struct Observed {
  void* function;
  Entry entry;
  void* listener;  // null once it is no longer observed
  bool is_outermost_only;  // which holds for one function at most
};

auto& observed = *new std::deque<Observed>;  // never destroyed: daemon threads outlive statics
void* set_eval_frame;                        // of torch.compile, which would compile the listener
thread_local bool is_inside;                 // that function

Entry& entry_of(void* function) {
  constexpr int kOffsetOfEntry = 56;  // tp_vectorcall_offset
  return *reinterpret_cast<Entry*>(static_cast<char*>(function) +
                                   *reinterpret_cast<long*>(PyFunction_Type + kOffsetOfEntry));
}

void set_entry(void* function, Entry entry) {
  if (PyFunction_SetVectorcall) PyFunction_SetVectorcall(function, entry);
  else entry_of(function) = entry;
}

Observed* find(void* function) {
  for (Observed& one : observed)
    if (one.function == function) return &one;
  return nullptr;
}

// Calls the listener with the result and then the arguments. Returns false if it raised.
bool tell(void* listener, void* result, void* const* arguments, long count) {
  void* values = PyTuple_New(count + 1);
  void* compiler = values ? PyObject_CallFunctionObjArgs(set_eval_frame, _Py_NoneStruct, nullptr) : nullptr;
  if (!compiler) return Py_DecRef(values), false;
  for (long index = 0; index <= count; ++index) {
    void* value = index ? arguments[index - 1] : result;
    Py_IncRef(value);
    PyTuple_SetItem(values, index, value);
  }
  Py_IncRef(listener);  // it may remove itself
  void *answer = PyObject_CallObject(listener, values), *error[3];
  PyErr_Fetch(error, error + 1, error + 2);
  for (void* owned :
       {answer, listener, values, PyObject_CallFunctionObjArgs(set_eval_frame, compiler, nullptr), compiler})
    Py_DecRef(owned);
  PyErr_Restore(error[0], error[1], error[2]);
  return answer;
}

void* call(void* function, void* const* arguments, size_t count, void* keywords) {
  Observed& one = *find(function);
  const bool hides_inner = one.is_outermost_only;
  if (hides_inner && std::exchange(is_inside, true)) return one.entry(function, arguments, count, keywords);
  void* result = one.entry(function, arguments, count, keywords);
  if (hides_inner) is_inside = false;
  long positional = count << 1 >> 1;  // the top bit is a flag
  if (!result || !one.listener || !positional) return result;
  if (tell(one.listener, result, arguments, positional + (keywords ? PyTuple_Size(keywords) : 0))) return result;
  return Py_DecRef(result), nullptr;
}

}  // namespace

extern "C" {

void memleak_shield_with(void* function) { Py_IncRef(set_eval_frame = function); }

// A function has one listener. A null one ends the observation.
void memleak_observe_calls(void* function, void* listener, int64_t is_outermost_only) {
  Observed* one = find(function);
  if (!one) Py_IncRef(function), one = &observed.emplace_back(Observed{function, entry_of(function)});
  void* earlier = one->listener;
  Py_IncRef(listener);
  *one = {function, one->entry, listener, bool(is_outermost_only)};
  set_entry(function, listener ? call : one->entry);
  Py_DecRef(earlier);
}
}
