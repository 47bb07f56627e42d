"""Drops what the last step left, as the next forward pass begins."""

import ast
import dis
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from memleak.agent.remedies.program import Program
from memleak.agent.source import change_locals, places_of, user_frames
from memleak.model.remedies import RELEASE

_LEAST_SHARE = 0.001  # of the allocated bytes. A loss alone is not worth a line


def release(program: Program) -> None:
    stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
    passes = [0]  # backward passes since the last look

    def count_pass() -> None:
        passes[0] += 1

    def before_call(_: object) -> None:
        if not passes[0] or not torch.cuda.is_initialized():
            return
        passes[0] = 0
        trained = [
            one for optimizer in stepped for group in optimizer.param_groups for one in group["params"]
        ]
        with_gradient = [one for one in trained if one.grad is not None]
        stepped.clear()
        held = [(frame, name) for frame in user_frames(sys._getframe()) for name in _left_in(frame)]
        lines = ["optimizer.zero_grad() right after optimizer.step()"] * bool(with_gradient)
        if program.framework == "lightning":
            lines = ["self.zero_grad() in on_train_batch_end()"] * bool(with_gradient)
        if held:
            lines.append(f"del {', '.join(name for _, name in held)} at the end of the loop's body")
        if lines and program.offer(RELEASE, ", and ".join(lines)):
            for parameter in with_gradient:
                parameter.grad = None
            for frame, name in held:
                change_locals(frame, **{name: None})

    register_optimizer_step_post_hook(lambda optimizer, *_: stepped.add(optimizer))
    program.on_backward.append(count_pass)
    program.on_call.append(before_call)


def _left_in(frame: FrameType) -> list[str]:
    """Return the variables that hold much of the card, and will not be read again."""
    names = [name for name in _assigned_next(frame) if name not in _read_elsewhere(frame.f_code)]
    sizes = [(name, _bytes_on_card(frame.f_locals.get(name))) for name in names]
    change_locals(frame)
    return [name for name, size in sizes if size > _LEAST_SHARE * torch.cuda.memory_allocated()]


def _bytes_on_card(value: object) -> int:
    tensors = (one for one in tree_leaves(value) if isinstance(one, torch.Tensor) and one.is_cuda)
    return sum(one.numel() * one.element_size() for one in tensors)


def _assigned_next(frame: FrameType) -> list[str]:
    """Return the variables that the rest of a loop's body is sure to assign before it reads them."""
    statements: list[ast.stmt] = []
    for place in places_of(frame):
        statements += place.block[place.position + bool(statements) :]
        if place.is_in_loop:
            break
    else:
        return []
    assigned, mentioned = list[str](), set[str]()
    for statement in _flattened(statements):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        if isinstance(statement, ast.Assign):
            mentioned |= {one.id for one in names if not isinstance(one.ctx, ast.Store)}
            assigned += [one.id for one in names if one.id not in mentioned]
        mentioned |= {one.id for one in names}
    return [name for name in assigned if not _is_read_after_loop(frame, name)]


def _is_read_after_loop(frame: FrameType, name: str) -> bool:
    places = places_of(frame)
    outer = places[[place.is_in_loop for place in places].index(True) + 1 :]
    later = (node for place in outer for one in place.block[place.position + 1 :] for node in ast.walk(one))
    mentions = [node for node in later if isinstance(node, ast.Name) and node.id == name]
    first = min(mentions, key=lambda node: (node.lineno, isinstance(node.ctx, ast.Store)), default=None)
    return first is not None and not isinstance(first.ctx, ast.Store)


def _flattened(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    for statement in statements:
        if isinstance(statement, ast.With):
            yield from (*statement.items, *_flattened(statement.body))
        else:
            yield statement


def _read_elsewhere(code: CodeType) -> set[str]:
    """Return the variables of this code that the functions inside it use."""
    names = {*code.co_cellvars, *code.co_freevars}
    for inner in filter(inspect.iscode, code.co_consts):
        names |= {one.argval for one in dis.get_instructions(inner) if one.opname == "LOAD_GLOBAL"}
        names |= _read_elsewhere(inner) - {*inner.co_cellvars, *inner.co_freevars}
    return names
