"""Tells the code that every step runs from set-up, an evaluation, a save and what follows the loop."""

import torch

from memleak.agent.diagnosis.breakdown.remains import phase_of
from memleak.agent.source import lines_of_loop
from memleak.system.stacks import Stack, is_user_file


def is_step_code(stack: Stack, step: Stack, *, trains: bool) -> bool:
    """Say whether `stack` lies in the loop in which a `step` has ended. Call it on the stack's thread."""
    phase = phase_of(stack)
    is_recomputed_later = any(file.endswith("torch/autograd/function.py") for file, _, _ in stack)
    is_evaluation = trains and phase == "forward" and not (torch.is_grad_enabled() or is_recomputed_later)
    if is_evaluation or phase in ("optimizer", "save"):  # whose needs follow from the model, not the input
        return False
    now, then = ([frame for frame in one if is_user_file(frame[0])] for one in (stack, step))
    for file, line, _ in then:
        if loop := lines_of_loop(file, line):
            return any(other == file and number in loop for other, number, _ in now)
    return now[len(now) - len(then) :] == then  # the loop is a library's
