"""Remedies for what the forward pass saves for the backward pass."""

import contextlib
import functools
from typing import Any

import torch
import wrapt
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from memleak.agent.remedies.program import Program, kinds_of, repeated_blocks
from memleak.model.remedies import BF16, CHECKPOINTING, OFFLOAD

_SAVE_ON_CPU = "with torch.autograd.graph.save_on_cpu(pin_memory=True):"
_AROUND_FORWARD = "around the forward pass and the loss"


def recompute(program: Program) -> None:
    def change_model(model: nn.Module) -> None:
        # A model of transformers or diffusers has a switch, which also deals with its cache.
        own: Any = next(filter(_has_switch, model.modules()), None)
        blocks = [] if own else list(repeated_blocks(model))
        if own and hasattr(own, "enable_gradient_checkpointing"):
            if program.offer(CHECKPOINTING, "model.enable_gradient_checkpointing()"):
                own.enable_gradient_checkpointing()
        elif own:
            how = "model.gradient_checkpointing_enable()"
            if program.framework == "transformers":
                how = "TrainingArguments(..., gradient_checkpointing=True)"
            if program.offer(CHECKPOINTING, how):
                own.gradient_checkpointing_enable({"use_reentrant": False})
        elif blocks:
            call = "torch.utils.checkpoint.checkpoint(block, ..., use_reentrant=False)"
            if program.offer(CHECKPOINTING, f"{call} in place of each call of a {kinds_of(blocks)}"):
                for block in blocks:
                    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    program.on_model.append(change_model)


def _has_switch(module: nn.Module) -> bool:
    names = ("supports_gradient_checkpointing", "_supports_gradient_checkpointing")
    return any(getattr(type(module), name, False) is True for name in names)


def offload(program: Program) -> None:
    """TRL has an offloading of its own, which leaves small tensors where they are."""
    hooks = contextlib.ExitStack()

    def change_arguments(options: Any) -> None:
        if getattr(options, "activation_offloading", False):
            program.withdraw(OFFLOAD)
        elif hasattr(options, "activation_offloading"):
            hooks.close()
            how = f"{type(options).__name__}(..., activation_offloading=True)"
            options.activation_offloading = program.offer(OFFLOAD, how)

    def note_backward() -> None:
        calls = {"torch": _AROUND_FORWARD, "transformers": "trainer.train()", "lightning": "trainer.fit(...)"}
        program.offer(OFFLOAD, f"{_SAVE_ON_CPU} {calls[program.framework]}")

    def note_use(call: Any, _: object, arguments: Any, keywords: Any) -> None:
        program.withdraw(OFFLOAD)
        call(*arguments, **keywords)

    if OFFLOAD in program.wanted:  # only a forward pass saves tensors, so this may as well last throughout
        hooks.enter_context(save_on_cpu(pin_memory=True))
    wrapt.wrap_function_wrapper(save_on_cpu, "__init__", note_use)
    program.on_arguments.append(change_arguments)
    program.on_backward.append(note_backward)


def autocast(program: Program) -> None:
    """In plain torch it lasts from a module's call to the next backward pass."""
    regions: list[torch.autocast] = []

    def change_arguments(options: Any) -> None:
        if not (options.bf16 or options.fp16):
            options.bf16 = program.offer(BF16, "TrainingArguments(..., bf16=True)")

    def change_trainer(keywords: dict[str, Any]) -> None:
        is_float32 = str(keywords.get("precision") or 32).startswith("32")
        if is_float32 and program.offer(BF16, 'Trainer(..., precision="bf16-mixed")'):
            keywords["precision"] = "bf16-mixed"

    def before_call(module: nn.Module) -> None:
        if regions:
            return
        if torch.is_autocast_enabled("cuda"):
            program.withdraw(BF16)
        elif program.framework == "torch" and any(one.dtype is torch.float32 for one in module.parameters()):
            how = f'with torch.autocast("cuda", dtype=torch.bfloat16): {_AROUND_FORWARD}, in validation too'
            if program.offer(BF16, how):
                regions.append(torch.autocast("cuda", dtype=torch.bfloat16))
                regions[0].__enter__()

    def before_backward() -> None:
        if regions:
            regions.pop().__exit__(None, None, None)

    program.on_arguments.append(change_arguments)
    program.on_lightning.append(change_trainer)
    program.on_call.append(before_call)
    program.on_backward.append(before_backward)
