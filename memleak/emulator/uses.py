"""What a function does with a value that it has read from the card, as far as its source tells.

The value is followed through arithmetic, conversions, variables and the functions of the same file that it is
passed to. It is not followed into a container or into another file.
"""

import ast
import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

Position = tuple[int, int]  # line, column

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp)
_TO_PYTHON = {"item", "tolist", "int", "float", "bool"}
_READS = _TO_PYTHON | {"cpu", "to", "equal", "allclose"}
# The values that these functions and methods give follow from those that they get, unlike a size or a type.
_CONVERSIONS = _TO_PYTHON | {
    "abs", "all", "any", "argmax", "argmin", "array", "asarray", "astype", "ceil", "clamp", "clip", "clone",
    "contiguous", "copy", "count_nonzero", "cpu", "cumsum", "detach", "double", "exp", "flatten", "floor",
    "list", "log", "long", "max", "mean", "median", "min", "norm", "numpy", "prod", "ravel", "reshape",
    "round", "sigmoid", "softmax", "sorted", "sqrt", "squeeze", "std", "sum", "to", "tuple", "view",
}  # fmt: skip
_SELECTIONS = {"argwhere", "flatnonzero", "masked_select", "nonzero", "unique"}
_TAKE_SIZES = {
    "arange", "empty", "eye", "new_empty", "new_ones", "new_zeros", "ones", "rand", "randn", "randperm",
    "range", "zeros",
}  # fmt: skip
_TAKE_SIZE_AND_VALUE = {"full", "new_full"}
_TAKE_TENSOR_AND_SIZES = {
    "chunk", "expand", "multinomial", "narrow", "one_hot", "pad", "repeat", "repeat_interleave", "reshape",
    "resize_", "split", "split_with_sizes", "tensor_split", "tile", "topk", "view",
}  # fmt: skip
_SIZE_KEYWORDS = {"k", "length", "num_classes", "num_samples", "repeats", "shape", "size"}
_MODULES = {"F", "functional", "math", "np", "numpy", "torch"}


class Use(enum.IntEnum):
    """In the order of their harm."""

    NONE = 0
    CHECK = 1  # the condition of an `assert`, or of an `if` that only raises
    BRANCH = 2
    SHAPE = 3


@dataclass(frozen=True)
class Value:
    """What is known of the value at one point of its way."""

    is_mask: bool = False
    is_number: bool = False  # it is Python's own, or a list of such, and no longer a tensor or an array
    is_integer: bool = False
    slot: int | None = None  # its place in the tuple that carries it

    @property
    def is_size(self) -> bool:
        return self.is_number or self.is_integer


@dataclass(frozen=True)
class Fate:
    """The worst that a function does with a value, and the form in which it returns it, if it does."""

    use: Use = Use.NONE
    returned: Value | None = None


def fate_of(tree: ast.Module, start: Position, end: Position, value: Value, *, may_be_index: bool) -> Fate:
    """Follow the value of the expression between two positions.

    With `may_be_index`, that expression may have used the value itself, as `x[:tensor]` does.
    """
    path = _path_to(tree, start, end)
    scope = next(node for node in reversed(path[:-1] or path) if isinstance(node, _SCOPES))
    return _Follower(tree, scope).follow(path[-1], value, may_be_index)


def fate_on_line(tree: ast.Module, line: int, value: Value, *, may_be_index: bool) -> Fate:
    """Follow each call on a line that can be the read, where Python gives no columns."""
    on_line = [node for node in ast.walk(tree) if isinstance(node, ast.expr) and node.lineno == line]
    calls = [node for node in on_line if isinstance(node, ast.Call)]
    nodes = [node for node in calls if _name_of(node) in _READS] or on_line
    fates = [fate_of(tree, _start(node), _end(node), value, may_be_index=may_be_index) for node in nodes]
    return max(fates, key=lambda fate: (fate.use, fate.returned is not None), default=Fate())


class _Follower:
    def __init__(self, tree: ast.Module, scope: ast.AST, callers: tuple[ast.AST, ...] = ()) -> None:
        self._tree, self._scope, self._callers = tree, scope, callers
        self._parents = {child: node for node in ast.walk(scope) for child in ast.iter_child_nodes(node)}
        variables = (node for node in self._parents if isinstance(node, (ast.Name, ast.Attribute)))
        self._variables = sorted(variables, key=_start)
        self._seen: set[tuple[ast.AST, Value]] = set()
        self._waiting: list[tuple[ast.AST, Value]] = []
        self._returned: Value | None = None

    def follow(self, node: ast.AST, value: Value, may_be_index: bool) -> Fate:
        if may_be_index and _has_variable_size(node):
            return Fate(Use.SHAPE)
        if isinstance(node, ast.Call) and _name_of(node) in _TO_PYTHON:
            value = Value(is_number=True)
        # The jump that asks a tensor for its truth has the position of the whole statement.
        self._waiting.append((getattr(node, "test", node), value))
        return self._run()

    def follow_parameter(self, name: str, value: Value) -> Fate:
        self._bind(ast.Name(name), value, _start(self._scope))
        return self._run()

    def _run(self) -> Fate:
        worst = Use.NONE
        while self._waiting:
            if (step := self._waiting.pop()) not in self._seen:
                self._seen.add(step)
                worst = max(worst, self._step(*step) or Use.NONE)
        return Fate(worst, self._returned)

    def _step(self, node: ast.AST, value: Value) -> Use | None:
        """Return the use that the enclosing node makes of a value, or pass the value on."""
        parent = self._parents.get(node)
        match parent:
            case ast.Return() | ast.Lambda():
                self._returned = value
            case ast.Assign(targets=targets):
                for target in targets:
                    self._bind(target, value, _end(parent))
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                self._bind(target, value, _end(parent))
            case ast.Call() if node is not parent.func:
                return self._step_into_call(parent, node, value)
            case ast.keyword() if isinstance(call := self._parents[parent], ast.Call):
                return self._step_into_call(call, node, value)
            case ast.Subscript() if node is parent.slice:
                return Use.SHAPE if value.is_mask else None
            case _ if value.slot is None:
                return self._step_alone(parent, node, value)
        return None

    def _step_alone(self, parent: ast.AST | None, node: ast.AST, value: Value) -> Use | None:
        match parent:
            case ast.Slice():
                return Use.SHAPE
            case ast.Assert():
                return Use.CHECK if node is parent.test else None
            case ast.If(body=body, orelse=otherwise):
                raises = any(branch and isinstance(branch[-1], ast.Raise) for branch in (body, otherwise))
                return Use.CHECK if raises else Use.BRANCH
            case ast.While() | ast.IfExp() if node is parent.test:
                return Use.BRANCH
            case ast.comprehension() if node in parent.ifs:
                return Use.BRANCH
            case ast.comprehension(target=target):
                self._bind(target, value, _start(self._parents[parent]), within=self._parents[parent])
            case ast.For(target=target):
                self._bind(target, value, _end(node))
            case ast.NamedExpr(target=target):
                self._bind(target, value, _end(parent))
                self._waiting.append((parent, value))
            case ast.Tuple(elts=items) | ast.List(elts=items) if isinstance(node, ast.expr):
                self._waiting.append((parent, replace(value, slot=items.index(node))))
            case ast.Compare(ops=operators) if not isinstance(operators[0], (ast.Is, ast.IsNot)):
                self._waiting.append((parent, Value(is_mask=not value.is_number)))
            case ast.Attribute(attr=name) if name in _CONVERSIONS | _SELECTIONS:
                self._waiting.append((parent, value))
            case ast.Call():
                return self._convert(parent, value)
            case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.IfExp() | ast.Subscript() | ast.Starred():
                self._waiting.append((parent, value))
            case _ if isinstance(parent, _COMPREHENSIONS):
                self._waiting.append((parent, value))
        return None

    def _step_into_call(self, call: ast.Call, argument: ast.AST, value: Value) -> Use | None:
        if value.is_size and argument in _sizes_of(call):
            return Use.SHAPE
        if _name_of(call) in _CONVERSIONS | _SELECTIONS and not _is_method(call):
            return self._convert(call, replace(value, slot=None))
        function, active = _function_of(self._tree, call), (*self._callers, self._scope)
        if not function or function in active or not (name := _parameter_for(function, call, argument)):
            return None
        fate = _Follower(self._tree, function, active).follow_parameter(name, value)
        if fate.returned:
            self._waiting.append((call, fate.returned))
        return fate.use

    def _convert(self, call: ast.Call, value: Value) -> Use | None:
        name = _name_of(call)
        if name in _SELECTIONS:
            return Use.SHAPE
        self._waiting.append((call, Value(is_number=True) if name in _TO_PYTHON else value))
        return None

    def _bind(self, target: ast.expr, value: Value, after: Position, within: ast.AST | None = None) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            items = target.elts if value.slot is None else target.elts[value.slot : value.slot + 1]
            for item in items:
                self._bind(item, replace(value, slot=None), after, within)
        elif _dotted(target):
            self._waiting += [(name, value) for name in self._reads_of(target, after, within)]

    def _reads_of(self, target: ast.expr, after: Position, within: ast.AST | None) -> Iterator[ast.expr]:
        """Yield the reads of a variable until it is next assigned, also in the next round of a loop."""
        wanted = _dotted(target)
        names = [name for name in self._variables if _dotted(name) == wanted and name is not target]
        loops = [node for node in self._enclosing(target) if isinstance(node, (ast.For, ast.While))]
        later = [
            name for name in names if after <= _start(name) and (not within or _end(name) <= _end(within))
        ]
        again = [name for name in names if loops and not within and _start(loops[-1]) <= _start(name) < after]
        for run in (later, again):
            stop = None
            for name in run:
                if stop and _start(name) >= stop:
                    break
                statement = next((n for n in self._enclosing(name) if isinstance(n, ast.stmt)), name)
                if isinstance(name.ctx, ast.Load):
                    yield name
                elif not isinstance(statement, ast.AugAssign) and not self._is_alternative(name, target):
                    stop = stop or _end(statement if isinstance(statement, ast.Assign) else name)

    def _is_alternative(self, name: ast.expr, target: ast.expr) -> bool:
        """Say whether an assignment is under an `if` that the followed one need not go through."""
        return any(isinstance(node, ast.If) for node in {*self._enclosing(name)} - {*self._enclosing(target)})

    def _enclosing(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])


def _start(node: ast.AST) -> Position:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _end(node: ast.AST) -> Position:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def _path_to(node: ast.AST, start: Position, end: Position) -> list[ast.AST]:
    """Return the nodes that enclose a stretch of source, outermost first."""
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno") or getattr(child, "decorator_list", None):  # which lie before it
            if len(path := _path_to(child, start, end)) > 1:
                return [node, *path]
        elif _start(child) <= start and end <= _end(child):
            return [node, *_path_to(child, start, end)]
    return [node]


def _name_of(call: ast.Call) -> str:
    return _last_name(call.func)


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_method(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and _last_name(call.func.value) not in _MODULES


def _dotted(node: ast.expr) -> str:
    """Return a variable's name, such as `self.best`, or nothing for any other expression."""
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _function_of(tree: ast.Module, call: ast.Call) -> ast.FunctionDef | None:
    """Return the file's function, or method of `self`, that is called, if only one has that name."""
    owner, _, name = _dotted(call.func).rpartition(".")
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    bodies = {"": tree.body, "self": [node for each in classes for node in each.body]}
    found = [
        node for node in bodies.get(owner, ()) if isinstance(node, ast.FunctionDef) and node.name == name
    ]
    return found[0] if len(found) == 1 else None


def _parameter_for(function: ast.FunctionDef, call: ast.Call, argument: ast.AST) -> str | None:
    names = [each.arg for each in (*function.args.posonlyargs, *function.args.args) if each.arg != "self"]
    plain = itertools.takewhile(lambda each: not isinstance(each, ast.Starred), call.args)
    given = [*zip(names, plain, strict=False), *((keyword.arg, keyword.value) for keyword in call.keywords)]
    return next((name for name, each in given if each is argument), None)


def _sizes_of(call: ast.Call) -> list[ast.expr]:
    """Return the arguments that give the shape of a call's result."""
    name = _name_of(call)
    if name in _TAKE_SIZES:
        sizes = call.args
    elif name in _TAKE_SIZE_AND_VALUE:
        sizes = call.args[:1]
    elif name in _TAKE_TENSOR_AND_SIZES:
        sizes = call.args if _is_method(call) else call.args[1:]
    else:
        return []
    return [*sizes, *(keyword.value for keyword in call.keywords if keyword.arg in _SIZE_KEYWORDS)]


def _has_variable_size(node: ast.AST) -> bool:
    sizes: list[ast.expr] = []
    if isinstance(node, ast.Call):
        sizes = [*_sizes_of(node), *(node.args if _name_of(node) == "one_hot" else ())]
    elif isinstance(node, ast.Subscript):
        slices = [part for part in getattr(node.slice, "elts", [node.slice]) if isinstance(part, ast.Slice)]
        sizes = [bound for part in slices for bound in (part.lower, part.upper) if bound]
    return any(isinstance(part, ast.Name) for size in sizes for part in ast.walk(size))
