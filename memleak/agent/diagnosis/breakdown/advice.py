"""Advice that a step's blocks carry. Each saving comes from playing the step again with the change made."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from memleak.agent.diagnosis.breakdown.blocks import SortedBlock
from memleak.agent.diagnosis.breakdown.journal import NEVER, Context
from memleak.agent.diagnosis.breakdown.replay import highest_level
from memleak.model.breakdown import Advice
from memleak.system.stacks import Stack

_LEAST_SHARE, _LEAST_BYTES = 0.05, 64 * 1024  # a smaller saving is not worth a change
_MATH_ATTENTION = "aten::_scaled_dot_product_attention_math"
_SOFTMAXES = {"aten::_softmax", "aten::_safe_softmax"}
# Without a graph, a layer needs about its input, its output and a residual at once.
_LIVE_WITHOUT_GRAPH = 3
Changes = dict[int, SortedBlock]  # what would take the place of some blocks, by their index


class Step(NamedTuple):
    blocks: Sequence[SortedBlock]
    start: int
    contexts: Sequence[Context]
    failed_in: str | None  # the phase in which memory ran out


def _without(step: Step, is_spared: Callable[[SortedBlock], object]) -> Changes:
    return {i: block._replace(size=0) for i, block in enumerate(step.blocks) if is_spared(block)}


def _is_loss(context: Context) -> bool:
    return any("log_softmax" in name or "nll_loss" in name for name in context.operators)


def _upcast_logits(step: Step) -> Changes:
    """Find a copy that doubles a tensor, and that the loss takes up at once."""
    changes: Changes = {}
    sizes = set()
    for index, block in enumerate(step.blocks):
        if block.maker.phase == "forward" and "aten::_to_copy" in block.maker.context.operators:
            earlier, later = range(max(0, index - 8), index), step.blocks[index : index + 4]
            halves = (i for i in earlier if 2 * step.blocks[i].size == block.size)
            sources = [i for i in halves if step.blocks[i].is_alive(block.born)]
            if sources and any(one.size == block.size and _is_loss(one.maker.context) for one in later):
                source = step.blocks[sources[-1]]  # it takes the copy's place, and lives as long
                changes[sources[-1]] = source._replace(died=max(source.died, block.died))
                changes[index] = block._replace(size=0)
                sizes.add(block.size)
    for index, block in enumerate(step.blocks):
        if block.size in sizes and _is_loss(block.maker.origin):
            changes.setdefault(index, block._replace(size=block.size // 2))
    return changes


def _math_attention(step: Step) -> Changes:
    """A fused kernel never has the matrix of scores, which is what the softmax gives."""
    inside = [block for block in step.blocks if _MATH_ATTENTION in block.maker.origin.operators]
    softmaxes = [block for block in inside if _SOFTMAXES.intersection(block.maker.context.operators)]
    scores = max((block.size for block in softmaxes), default=0)
    return _without(step, lambda one: one.size == scores and _MATH_ATTENTION in one.maker.origin.operators)


def _foreach(step: Step) -> Changes:
    def is_spared(block: SortedBlock) -> bool:
        is_foreach = any(name.startswith("aten::_foreach_") for name in block.maker.context.operators)
        return is_foreach and (block.maker.phase, block.category) == ("optimizer", "temporaries")

    return _without(step, is_spared)


def _early_gradients(step: Step) -> Changes:
    """Find gradients that are dropped between the next forward pass and its backward pass."""
    fresh = [block for block in step.blocks if block.born > step.start]
    times = {
        phase: [one.born for one in fresh if one.maker.phase == phase] for phase in ("forward", "backward")
    }

    def following(phase: str, time: int) -> int:
        index = bisect_right(times[phase], time)
        return times[phase][index] if index < len(times[phase]) else NEVER

    changes: Changes = {}
    for index, block in enumerate(step.blocks):
        if block.category == "gradients":
            forward = following("forward", block.born)
            if forward < block.died < following("backward", forward) < NEVER:
                changes[index] = block._replace(died=forward)
    return changes


def _call_of(context: Context) -> Stack:
    """Return the frames that led to the outermost module's call."""
    calls = [depth for depth, frame in enumerate(context.stack) if frame[2] == "_wrapped_call_impl"]
    return context.stack[calls[-1] :] if calls else ()


def _unused_graph(step: Step) -> Changes:
    trained = {_call_of(context) for context in step.contexts if context.ran_backward}
    if step.failed_in == "backward" or (step.failed_in and not trained):  # it may not have got that far
        return {}
    unused = []
    for index, block in enumerate(step.blocks):
        context = block.maker.context
        is_kept = block.category == "activations" and context.has_graph and not context.is_backward
        if is_kept and context.modules and _call_of(context) not in trained:
            unused.append((index, block))
    pairs = zip(unused, unused[_LIVE_WITHOUT_GRAPH:], strict=False)
    return {index: block._replace(died=min(block.died, later.born)) for (index, block), (_, later) in pairs}


_RULES: dict[str, tuple[Callable[[Step], Changes], str]] = {
    "upcast-logits": (
        _upcast_logits,
        "The logits are upcast for the loss. Keep their dtype, or compute the loss in chunks.",
    ),
    "math-attention": (
        _math_attention,
        "Attention ran on the math kernel, which keeps its scores. Give it inputs that a fused kernel takes.",
    ),
    "foreach": (
        _foreach,
        "The optimizer's foreach kernels make temporaries for all parameters at once. Pass fused=True.",
    ),
    "early-gradients": (
        _early_gradients,
        "The last step's gradients are alive through the forward pass. Call zero_grad() before it.",
    ),
    "grad-mode": (
        _unused_graph,
        "A model builds a graph that no backward pass used. For evaluation, use torch.no_grad().",
    ),
}


def advice_for(step: Step) -> Iterator[tuple[Advice, SortedBlock]]:
    """Yield each piece of advice that is worth following, with the largest block that it is about."""
    peak = highest_level(step.blocks, step.start)
    for kind, (find, message) in _RULES.items():
        if changes := find(step):
            changed = (changes.get(index, block) for index, block in enumerate(step.blocks))
            saving = peak - highest_level(changed, step.start)
            if saving >= max(_LEAST_SHARE * peak, _LEAST_BYTES):
                largest = max((step.blocks[index] for index in changes), key=lambda block: block.size)
                yield Advice(kind, message, saving), largest
