"""Walks from the names that a user knows to everything they keep alive, through autograd too.

It reads objects only through the collector and built-in slots, so none of the user's code runs.
"""

import functools
import gc
import inspect
import itertools
import math
import operator
import sys
import threading
import time
import traceback
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from memleak.agent.probes.tensors import cached_by_type, is_node_type, is_tensor, node_links, tensor_links
from memleak.system.host_memory import available_bytes
from memleak.system.stacks import is_harness_file, is_user_file
from memleak.system.threads import program_thread

MAX_OBJECTS = 3_000_000
MAX_SECONDS = 15.0
SAVED = "saved tensors"  # ends the path to what an autograd graph holds
HANDLED = "the exception that is being handled"
_ROOM_PER_OBJECT = 1024  # four times what a walk takes, so that it never uses up the memory itself
_AT_ONCE = 10_000  # items of one collection, so that a data set does not keep the other names waiting
_MANY, _DATA_DEPTH, _MOST_AT_A_LEVEL = 100, 6, 50 * _AT_ONCE  # for a look at many items together
LEAVES = frozenset({str, bytes, bytearray, int, float, complex, bool, type(None), types.CodeType, range})
_RESUMABLE = frozenset({types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType})
_BOOKKEEPING = ("__builtins__", "__loader__", "__spec__", "__cached__", "__doc__")

Root = tuple[str, Any]
in_flight: list[object] = []  # the arguments and result of a call that is just returning, which have no name


class LocalName(str):
    """The name of a local variable, with the place of its frame in its thread's stack."""

    depth = 0  # from the outermost frame, which is 1; it stays 0 on other threads
    is_library = False
    is_of_threading = False  # its frame only starts a thread, or waits in one


def is_array(thing: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(thing), numpy.ndarray)


@cached_by_type
def is_opaque_type(kind: type) -> bool:
    """Say whether its instances are handles to C++ objects, whose contents no walk can see."""
    is_bound = any(meta.__name__ == "pybind11_type" for meta in type(kind).__mro__)
    return is_bound or kind.__name__ == "PyCapsule" or kind is sys.modules["torch"].Generator


def closure_of(function: types.FunctionType) -> list[Root]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [(name, content) for name, cell in cells for content in gc.get_referents(cell)]


def locals_of(frame: types.FrameType) -> list[Root]:
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # a module or class body
        return []
    snapshot = frame.f_locals
    names = list(snapshot.items())
    # Before Python 3.13 the frame keeps this copy, which would keep its tensors alive in turn.
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return names


def named_links(thing: Any) -> list[Root]:
    """Return the references that need a name of their own, or that the collector does not report."""
    kind = type(thing)
    if kind is types.FunctionType:
        # Its globals are roots, and reading its __dict__ would create one.
        shared = (id(thing.__globals__), id(thing.__builtins__))
        tables = [part for part in gc.get_referents(thing) if type(part) is dict and id(part) not in shared]
        closure = [(f" closure {name}", content) for name, content in closure_of(thing)]
        return [*closure, (".__defaults__", thing.__defaults__), *(("", table) for table in tables)]
    if kind is types.FrameType:
        is_harness = is_harness_file(thing.f_code.co_filename)
        return [] if is_harness else [(f" local {name}", value) for name, value in locals_of(thing)]
    if is_tensor(thing):
        return tensor_links(thing)
    if is_node_type(kind):
        return node_links(thing)
    if is_array(thing):
        array_type = sys.modules["numpy"].ndarray
        holds_objects = array_type.dtype.__get__(thing).kind == "O"
        items = array_type.flat.__get__(thing) if holds_objects else ()
        return [(".base", array_type.base.__get__(thing)), *(("[...]", item) for item in items)]
    return []


@cached_by_type
def _has_named_links(kind: type) -> bool:
    arrays = (sys.modules["numpy"].ndarray,) if "numpy" in sys.modules else ()
    special = (types.FunctionType, types.FrameType, sys.modules["torch"].Tensor, *arrays)
    return issubclass(kind, special) or is_node_type(kind)


def referents(thing: Any) -> list[Any]:
    kind = type(thing)
    if kind in _RESUMABLE:  # whoever holds its emptied copy of the locals stops `locals_of` from emptying it
        return [part for part in gc.get_referents(thing) if type(part) is not dict or part]
    if not _has_named_links(kind):
        return gc.get_referents(thing)
    if kind is sys.modules["torch"].Tensor:
        links = tensor_links(thing)
        return [target for _, target in links] + gc.get_referents(thing) if links else gc.get_referents(thing)
    named = [target for _, target in named_links(thing)]
    return named if kind in (types.FunctionType, types.FrameType) else named + gc.get_referents(thing)


def _classes_of_data(things: list[Any]) -> list[type] | None:
    """Return the classes that these lead to, if all else is plain data. It takes a whole level at a time."""
    classes: dict[int, type] = {}
    for _ in range(_DATA_DEPTH):
        kinds = dict(zip(map(id, map(type, things)), map(type, things), strict=True))
        if len(things) > _MOST_AT_A_LEVEL or not all(map(_may_be_data, kinds.values())):
            return None
        if metaclasses := {key for key, kind in kinds.items() if issubclass(kind, type)}:
            are_classes = list(map(metaclasses.__contains__, map(id, map(type, things))))
            found = list(itertools.compress(things, are_classes))
            classes.update(zip(map(id, found), found, strict=True))
            things = list(itertools.compress(things, map(operator.not_, are_classes)))
        if not (things := gc.get_referents(*things)):
            return list(classes.values())
    return None


@cached_by_type
def _may_be_data(kind: type) -> bool:
    holds_more = issubclass(kind, (types.ModuleType, sys.modules["torch"].UntypedStorage))
    return not (holds_more or _has_named_links(kind))


def namespace_of(module: object) -> dict[str, Any]:
    """Lazy modules import on attribute access, so their dictionary is read directly."""
    is_module = issubclass(type(module), types.ModuleType)
    return vars(types.ModuleType)["__dict__"].__get__(module) if is_module else {}


def file_of_module(name: object) -> str:
    file = namespace_of(sys.modules.get(name) if type(name) is str else None).get("__file__")
    return file if type(file) is str else "<stdin>" if name == "__main__" else "<built-in>"


def _file_of_class(kind: type) -> str:
    return file_of_module(type.__dict__["__dict__"].__get__(kind).get("__module__"))


# Only for the types of instances: caching every class that is met would run its metaclass's __hash__.
_file_of_type = cached_by_type(_file_of_class)


def _own_roots(workload: object) -> list[Root]:
    """Return the names that belong to the workload itself."""
    users: list[Root] = []
    if type(workload) is types.FunctionType:
        users += closure_of(workload)
    elif type(workload) is functools.partial:  # such as a test with its fixtures
        users += [*workload.keywords.items(), *_own_roots(workload.func)]
    elif type(workload) is types.MethodType:
        users.append(("self", workload.__self__))
    generator = workload
    while type(generator) is types.GeneratorType and generator.gi_frame is not None:
        users += locals_of(generator.gi_frame)
        generator = generator.gi_yieldfrom
    return users


def _roots_of_error(error: object) -> Iterator[tuple[Root, bool]]:
    """Yield the locals of the frames that an exception has ended, and whether each is a library's."""
    for frame, _ in traceback.walk_tb(error.__traceback__ if isinstance(error, BaseException) else None):
        file = frame.f_code.co_filename
        for name, value in () if is_harness_file(file) else locals_of(frame):
            is_library = not is_user_file(file)
            yield (f"{frame.f_code.co_name}(): {name}" if is_library else name, value), is_library


def _handled_errors(workload: object) -> list[Root]:
    """Return the exceptions whose `except` blocks are running, or were when the workload failed."""
    states = sys._current_exceptions().values()
    errors: list[Any] = [state[1] if type(state) is tuple else state for state in states]
    errors += [workload.__context__] if isinstance(workload, BaseException) else []
    return [(HANDLED, error) for error in errors if error is not None and error is not workload]


def drop_copies_of_locals(workload: object) -> None:
    """Before Python 3.13, tracing a frame leaves a copy of its locals, which keeps a step's tensors."""
    _own_roots(workload)
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not is_harness_file(frame.f_code.co_filename):
            locals_of(frame)


def find_roots(workload: object) -> tuple[list[Root], list[Root]]:
    """Return the user's names and the libraries' names: closure variables, locals and globals."""
    users, libraries = _own_roots(workload), list[Root]()
    for root, is_library in _roots_of_error(workload):
        (libraries if is_library else users).append(root)
    # A frame that refers to itself is garbage, and would keep all that the callers have walked to.
    for thread, innermost in (sys._current_frames() | {threading.get_ident(): sys._getframe(1)}).items():
        frames = [frame for frame, _ in traceback.walk_stack(innermost)]
        is_own = thread == program_thread()
        for depth, frame in enumerate(reversed(frames), start=1):
            code, where = frame.f_code, "" if is_own else " on another thread"
            for name, value in () if is_harness_file(code.co_filename) else locals_of(frame):
                local = LocalName(f"{code.co_name}(){where}: {name}")
                local.depth, local.is_library = depth * is_own, not is_user_file(code.co_filename)
                local.is_of_threading = code.co_filename == threading.__file__
                (libraries if local.is_library else users).append((local, value))
    for module_name, module in list(sys.modules.items()):
        file = file_of_module(module_name)
        if not is_harness_file(file):
            prefix = "" if module_name == "__main__" else f"{module_name}."
            members = list(namespace_of(module).items())
            names = [(f"{prefix}{name}", value) for name, value in members if name not in _BOOKKEEPING]
            (users if is_user_file(file) else libraries).extend(names)
    returning = LocalName("the call that is returning")
    returning.depth, returning.is_library = len(list(traceback.walk_stack(None))), True
    libraries += [(returning, values) for values in in_flight]
    if not (workload is None or isinstance(workload, BaseException)):
        users.append(("step", workload))
    return users + _handled_errors(workload), libraries


@dataclass(slots=True)
class Visit:
    thing: Any
    parent: "Visit | None"
    name: str = ""  # of a root
    namesakes: int = 0  # roots of that name before it

    def path(self) -> list["Visit"]:
        path = [self]
        while (parent := path[-1].parent) is not None:
            path.append(parent)
        return path[::-1]


class Walk:
    """Breadth first, so that each object is reached by a shortest path. Its cost is bounded."""

    latest = math.inf  # when any walk must end, by the monotonic clock

    def __init__(self, share: float = 1, *, skips_data: bool = False) -> None:
        """It may take this `share` of the time that is left.

        One that `skips_data` does not visit the items of a large collection that lead to no tensor.
        """
        self._skips_data = skips_data
        self.visits: dict[int, Visit] = {}
        self.is_complete = True
        self._names: Counter[str] = Counter()
        self._most = min(MAX_OBJECTS, available_bytes() // _ROOM_PER_OBJECT)
        self._deadline = time.monotonic() + share * min(MAX_SECONDS, Walk.latest - time.monotonic())
        namespaces = (namespace_of(module) for module in list(sys.modules.values()))
        self._namespaces = {id(namespace) for namespace in namespaces if namespace}

    def spread(
        self, roots: Iterable[Root], *, into_libraries: bool, last: tuple[type, ...] = ()
    ) -> Iterator[tuple[Visit, list[Any]]]:
        """Yield each object that is newly reached from the roots, with all that it refers to.

        Instances of the classes in `last` wait until there is nothing else.
        """
        visits, queue, unfinished = self.visits, deque[Visit](), dict[int, Iterator[Any]]()
        waiting, passed = deque[Visit](), set[int]()  # the second has classes that are not entered

        def reach(thing: Any, parent: Visit | None, name: str = "") -> None:
            kind = type(thing)
            is_module = issubclass(kind, types.ModuleType) or id(thing) in self._namespaces
            if issubclass(kind, type):
                file = _file_of_class(thing)
                if is_harness_file(file) or not (into_libraries or is_user_file(file)):
                    passed.add(id(thing))
                    return
            elif is_module or is_harness_file(_file_of_type(kind)):
                return
            visit = visits[id(thing)] = Visit(thing, parent, name, self._names[name] if name else 0)
            (waiting if last and issubclass(kind, last) else queue).append(visit)

        for name, thing in roots:
            if id(thing) not in visits:
                reach(thing, None, name)
            self._names[name] += 1
        while queue or waiting:
            if len(visits) > self._most or time.monotonic() > self._deadline:
                self.is_complete = False
                return
            visit = (queue or waiting).popleft()
            if (rest := unfinished.pop(id(visit), None)) is None:
                targets = referents(visit.thing)
                yield visit, targets
                rest = iter(targets)
            part = list(itertools.islice(rest, _AT_ONCE))
            classes = _classes_of_data(part) if self._skips_data and len(part) >= _MANY else None
            for target in part if classes is None else classes:
                if type(target) not in LEAVES and id(target) not in visits and id(target) not in passed:
                    reach(target, visit)
            if len(part) == _AT_ONCE:
                unfinished[id(visit)] = rest
                queue.append(visit)


def unfinished_collections(objects: list[Any], walk: Walk) -> list[Root]:
    """Return what a comprehension is filling. It lies on a frame's stack, which the collector cannot see."""
    codes = [frame.f_code for frame, _ in traceback.walk_stack(None)][::-1]
    is_call = (code.co_name == "<module>" or not code.co_name.startswith("<") for code in codes)
    depths = [d for d, is_one in enumerate(is_call, 1) if is_one and is_user_file(codes[d - 1].co_filename)]
    if not depths:
        return []
    nameless = {
        id(thing): thing
        for thing in objects
        if type(thing) in (list, dict) and len(thing) > 4 and id(thing) not in walk.visits
    }
    owners, tuples = list(objects), set[int]()  # `objects` has none of those
    while owners:
        for target in gc.get_referents(owners.pop()):
            nameless.pop(id(target), None)
            if type(target) is tuple and id(target) not in tuples:
                tuples.add(id(target))
                owners.append(target)
    name = LocalName(f"{codes[depths[-1] - 1].co_name}(): an unfinished comprehension")
    name.depth = depths[-1]
    return [(name, thing) for thing in nameless.values()]
