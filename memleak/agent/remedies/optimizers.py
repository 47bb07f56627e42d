"""Remedies for the optimizer's temporaries and its state."""

import importlib.util
import inspect
import sys
from typing import Any

import wrapt
from torch.optim import SGD, Adam, AdamW

from memleak.agent.remedies.program import Program
from memleak.model.remedies import EIGHT_BIT, FUSED
from memleak.system.stacks import stack_of

_SHARED_OPTIONS = ("params", "lr", "betas", "eps", "weight_decay")  # of torch's Adam and bitsandbytes'
_TRAINERS_ADAMS = ("adamw_torch", "adamw_torch_fused")


def _is_made_by_trainer() -> bool:
    return any("/transformers/trainer" in file for file, _, _ in stack_of(sys._getframe()))


def fuse(program: Program) -> None:
    def make(call: Any, optimizer: Any, arguments: Any, keywords: Any) -> None:
        kind, given = type(optimizer), inspect.signature(call).bind(*arguments, **keywords).arguments
        has_temporaries = kind in (Adam, AdamW) or (kind is SGD and given.get("weight_decay"))
        if has_temporaries and not (given.get("fused") or given.get("differentiable")):
            how = f"torch.optim.{kind.__name__}(..., fused=True)"
            if kind is AdamW and _is_made_by_trainer():
                how = 'TrainingArguments(..., optim="adamw_torch_fused")'
            if program.offer(FUSED, how):
                given |= {"fused": True, "foreach": None}
        call(**given)

    for kind in (Adam, AdamW, SGD):
        wrapt.wrap_function_wrapper(kind, "__init__", make)


def use_eight_bits(program: Program) -> None:
    def change_arguments(options: Any) -> None:
        if EIGHT_BIT in program.wanted and options.optim in _TRAINERS_ADAMS:
            options.optim = "adamw_bnb_8bit"

    def new(kind: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if kind in (Adam, AdamW) and (arguments or keywords):  # or it is being copied
            name = f"{kind.__name__}8bit"
            how = f"bitsandbytes.optim.{name}(...) in place of torch.optim.{kind.__name__}(...)"
            if _is_made_by_trainer():
                how = 'TrainingArguments(..., optim="adamw_bnb_8bit")'
            if program.offer(EIGHT_BIT, how):
                from bitsandbytes import optim

                given = inspect.signature(kind.__init__).bind(None, *arguments, **keywords).arguments
                return getattr(optim, name)(**{key: given[key] for key in _SHARED_OPTIONS if key in given})
        return object.__new__(kind)

    if importlib.util.find_spec("bitsandbytes"):
        program.on_arguments.append(change_arguments)
        Adam.__new__ = AdamW.__new__ = staticmethod(new)  # type: ignore[assignment, method-assign]
