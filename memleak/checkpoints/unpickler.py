"""Interpret a pickle without importing or calling anything that it names.

`pickle.Unpickler` with stand-in classes is not enough for damaged files: one wrong memo index makes it
allocate gigabytes, and hashing a deep tuple crashes it. Nor can it skip large strings or say where a
number lies. So the arguments are decoded by `pickletools`, and the instructions are carried out here.
"""

import io
import pickletools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

from memleak.checkpoints import limits
from memleak.checkpoints.limits import LARGE_STRING_BYTES, Unreadable, excerpt
from memleak.checkpoints.lookahead import look_ahead
from memleak.checkpoints.streams import INFLATE_ERRORS

_CHECK_INTERVAL = 2**14
_LOOK_AHEAD_AT = 2**18  # instructions; a shorter pickle is over before that would pay


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by its dotted name."""

    name: str


@dataclass(eq=False, slots=True)
class Call:
    """What calling `function` would have made, and what the pickle then put into it."""

    function: Any
    args: Any
    state: Any = None
    items: dict[Any, Any] | None = None
    appended: list[Any] | None = None

    @property
    def name(self) -> str:
        return self.function.name if type(self.function) is Global else ""


@dataclass(eq=False, slots=True)
class Persistent:
    """A reference to something outside the pickle."""

    id: Any


@dataclass(eq=False, slots=True)
class Skipped:
    """A string above `LARGE_STRING_BYTES`, such as a NumPy array's data, that was not read."""

    length: int


class Located(int):
    """An integer that knows which bytes of the pickle wrote it."""

    start: int
    end: int
    shared = False  # the pickle uses it in more than one place


@dataclass
class Pickle:
    """Dicts, lists, tuples and scalars come back as they were, and sets as lists."""

    root: Any = None
    persistent: list[Persistent] = field(default_factory=list)
    frames: list[int] = field(default_factory=list)  # where each FRAME instruction starts


def load_inert(stream: IO[bytes], *, locate: bool = False, max_instructions: int | None = None) -> Pickle:
    """Read one pickle from a buffered, seekable stream, and leave the stream just after it.

    With `locate`, integers are `Located`. Damage, and anything beyond the limits, raises `Unreadable`.
    """
    try:
        return _Machine(stream, locate).run(max_instructions or limits.MAX_INSTRUCTIONS)
    except Unreadable:
        raise
    except INFLATE_ERRORS as error:
        raise Unreadable(f"its compressed pickle is damaged ({excerpt(error)})") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        if not stream.read(1):
            raise Unreadable("it is truncated: its pickle ends early") from None
        raise Unreadable(f"its pickle is damaged near byte {stream.tell() - 1:,}") from None


def _as_key(value: Any) -> Any:
    """Hash only what is cheap to hash. Other keys are wrapped, and so compared by identity."""
    parts = value if type(value) is tuple and len(value) <= 16 else (value,)
    if all(isinstance(part, str | bytes | int | float | Global | Call | None) for part in parts):
        return value
    return Call(None, (value,))


_OPCODES = {opcode.name: opcode for opcode in pickletools.opcodes}
_INTEGERS = ("BININT", "BININT1", "BININT2", "LONG1", "INT", "LONG")
_SCALARS = ("BINFLOAT", "FLOAT", "SHORT_BINUNICODE", "SHORT_BINSTRING", "SHORT_BINBYTES", "UNICODE", "STRING")
_LINES = ("INT", "LONG", "FLOAT", "UNICODE", "STRING", "GET", "PUT", "PERSID")


class _Machine:
    def __init__(self, stream: IO[bytes], locate: bool) -> None:
        self.stream, self.locate = stream, locate
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.result = Pickle()
        self.uncounted = stream.tell()  # bytes before the pickle, and those skipped within it

    def run(self, max_instructions: int) -> Pickle:
        read, actions = self.stream.read, self._actions()
        for done in range(0, max_instructions - _CHECK_INTERVAL + 1, _CHECK_INTERVAL):
            if done == _LOOK_AHEAD_AT:
                look_ahead(self.stream, self.uncounted, len(self.result.persistent), done, max_instructions)
            for _ in range(_CHECK_INTERVAL):
                code = read(1)
                if code == b".":
                    self._check_limits()
                    self.result.root = self.stack.pop()
                    self.memo.clear()
                    return self.result
                actions[code]()
            self._check_limits()
        raise Unreadable(f"its pickle is over the limit of {max_instructions:,} instructions")

    def _check_limits(self) -> None:
        limits.require_tensor_count(len(self.result.persistent))
        self._check_size()
        limits.require_at_most(limits.MAX_NESTING, len(self.marks), "its pickle", "levels of nesting")
        limits.require_at_most(limits.MAX_STACK, len(self.stack), "its pickle", "unfinished objects")

    def _check_size(self) -> None:
        if self.stream.tell() - self.uncounted > limits.MAX_PICKLE_BYTES:
            raise Unreadable(f"its pickle is over the limit of {limits.MAX_PICKLE_BYTES:,} bytes")

    def _actions(self) -> dict[bytes, Callable[[], object]]:
        stack, memo, push, pop = self.stack, self.memo, self.stack.append, self.stack.pop
        actions: dict[str, Callable[[], object]] = {
            "PROTO": lambda: self.stream.read(1),
            "FRAME": self._frame,
            "MARK": lambda: self.marks.append(len(stack)),
            "POP": lambda: self.marks.pop() if self.marks[-1:] == [len(stack)] else pop(),
            "POP_MARK": self._marked,
            "DUP": lambda: push(self._reuse(stack[-1])),
            "MEMOIZE": lambda: memo.__setitem__(len(memo), stack[-1]),
            "NONE": lambda: push(None),
            "NEWTRUE": lambda: push(True),
            "NEWFALSE": lambda: push(False),
            "LONG4": lambda: push(self._long()),
            "BINUNICODE": lambda: self._string(4, "utf-8"),
            "BINUNICODE8": lambda: self._string(8, "utf-8"),
            "BINSTRING": lambda: self._string(4, "latin-1"),
            "BINBYTES": lambda: self._string(4, None),
            **dict.fromkeys(("BINBYTES8", "BYTEARRAY8"), lambda: self._string(8, None)),
            "READONLY_BUFFER": lambda: None,
            "EMPTY_TUPLE": lambda: push(()),
            **dict.fromkeys(("EMPTY_LIST", "EMPTY_SET"), lambda: push([])),
            "EMPTY_DICT": lambda: push({}),
            "TUPLE": lambda: push(tuple(self._marked())),
            "TUPLE1": lambda: push((pop(),)),
            "TUPLE2": lambda: push((pop(-2), pop())),
            "TUPLE3": lambda: push((pop(-3), pop(-2), pop())),
            **dict.fromkeys(("LIST", "FROZENSET"), lambda: push(self._marked())),
            "DICT": self._dict,
            "APPEND": lambda: self._extend([pop()]),
            **dict.fromkeys(("APPENDS", "ADDITEMS"), lambda: self._extend(self._marked())),
            "SETITEM": lambda: self._update([pop(-2), pop()]),
            "SETITEMS": lambda: self._update(self._marked()),
            "GLOBAL": lambda: push(self._global()),
            "STACK_GLOBAL": lambda: push(Global(".".join((pop(-2), pop())))),
            **dict.fromkeys(("REDUCE", "NEWOBJ"), lambda: push(Call(pop(-2), pop()))),
            "NEWOBJ_EX": lambda: push(Call(pop(-3), (pop(-2), pop()))),
            "INST": lambda: push(Call(self._global(), tuple(self._marked()))),
            "OBJ": self._object,
            "BUILD": self._build,
            "BINPERSID": lambda: self._persistent(pop()),
        }
        with_argument: dict[str, Callable[[Any], object]] = {
            **dict.fromkeys(_SCALARS + _INTEGERS, push),
            **dict.fromkeys(("BINPUT", "PUT"), lambda at: memo.__setitem__(at, stack[-1])),
            **dict.fromkeys(("BINGET", "LONG_BINGET", "GET"), lambda at: push(self._reuse(memo[at]))),
            **dict.fromkeys(("EXT1", "EXT2", "EXT4"), lambda code: push(Global(f"extension {code}"))),
            "PERSID": self._persistent,
        }
        actions |= {name: self._decoding(name, action) for name, action in with_argument.items()}
        # Every third instruction that torch writes is this one, so it earns a shorter path.
        read, from_bytes = self.stream.read, int.from_bytes
        actions["LONG_BINPUT"] = lambda: memo.__setitem__(from_bytes(read(4), "little"), stack[-1])
        return {_OPCODES[name].code.encode("latin-1"): action for name, action in actions.items()}

    def _decoding(self, name: str, action: Callable[[Any], object]) -> Callable[[], object]:
        argument, stream = _OPCODES[name].arg, self.stream
        assert argument is not None
        decode = argument.reader

        def decode_line(_: IO[bytes]) -> Any:
            with warnings.catch_warnings():  # damaged escapes are only deprecated
                warnings.simplefilter("ignore")
                return argument.reader(io.BytesIO(self._line()))

        def locate() -> None:
            start = stream.tell() - 1
            number = Located(decode(stream))
            number.start, number.end = start, stream.tell()
            action(number)

        if name in _LINES:
            decode = decode_line
        return locate if self.locate and name in _INTEGERS else lambda: action(decode(stream))

    def _line(self) -> bytes:
        line = self.stream.readline(limits.MAX_PICKLE_BYTES + 1)
        self._check_size()
        if not line.endswith(b"\n"):
            raise ValueError("unfinished line")
        return line

    def _frame(self) -> None:
        self.result.frames.append(self.stream.tell() - 1)
        self.stream.read(8)

    def _long(self) -> int | Skipped:
        self._string(4, None)
        data = self.stack.pop()
        return data if isinstance(data, Skipped) else int.from_bytes(data, "little", signed=True)

    def _string(self, length_bytes: int, encoding: str | None) -> None:
        length = int.from_bytes(self.stream.read(length_bytes), "little")
        if length > LARGE_STRING_BYTES:
            self.stream.seek(min(length, 2**60), io.SEEK_CUR)
            self.uncounted += length
            self.stack.append(Skipped(length))
            return
        data = self.stream.read(length)
        self.stack.append(data.decode(encoding, "surrogatepass") if encoding else data)
        if length > 1024:  # long strings could add up to gigabytes between the regular checks
            self._check_size()

    def _global(self) -> Global:
        return Global(b".".join((self._line()[:-1], self._line()[:-1])).decode())

    def _reuse(self, value: Any) -> Any:
        if self.locate:
            for part in value[: limits.MAX_DIMENSIONS] if type(value) is tuple else (value,):
                if type(part) is Located:
                    part.shared = True
        return value

    def _marked(self) -> list[Any]:
        start = self.marks.pop()
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def _dict(self) -> None:
        values = self._marked()
        self.stack.append({})
        self._update(values)

    def _extend(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is Call:
            target.appended = target.appended or []
            target = target.appended
        target.extend(values)

    def _update(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is Call:
            target.items = target.items or {}
            target = target.items
        keys = (key if type(key) is str else _as_key(key) for key in values[::2])
        target.update(zip(keys, values[1::2], strict=True))

    def _object(self) -> None:
        function, *args = self._marked()
        self.stack.append(Call(function, tuple(args)))

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        target.state = state if target.state is None else (target.state, state)

    def _persistent(self, identity: Any) -> None:
        self.result.persistent.append(Persistent(identity))
        self.stack.append(self.result.persistent[-1])
