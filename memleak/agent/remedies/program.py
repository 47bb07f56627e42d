"""The program as the remedies see it: its framework, its models and its forward passes."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import wrapt
from torch import nn

Framework = Literal["torch", "transformers", "lightning"]
_NO_TASK = -1  # no backward pass is running


class Program:
    """Remedies add listeners to its lists. Each remedy offers its line, and acts only if it is `wanted`."""

    def __init__(self, wanted: frozenset[str], offers: dict[str, str]) -> None:
        self.wanted, self._offers, self._withdrawn = wanted, offers, set[str]()
        self.framework: Framework = "torch"
        self.on_arguments: list[Callable[[Any], None]] = []  # of transformers, before they are checked
        self.on_lightning: list[Callable[[dict[str, Any]], None]] = []  # the keywords of its Trainer
        self.on_model: list[Callable[[nn.Module], None]] = []  # its first call with gradients
        self.on_call: list[Callable[[nn.Module], None]] = []  # of any module, outside a backward pass
        self.on_backward: list[Callable[[], None]] = []
        self._met: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        nn.modules.module.register_module_forward_pre_hook(self._before_call)
        for name in ("backward", "grad"):
            wrapt.wrap_function_wrapper(torch.autograd, name, self._backward)
        wrapt.register_post_import_hook(self._follow_transformers, "transformers.training_args")
        for package in ("lightning.pytorch", "pytorch_lightning"):
            wrapt.register_post_import_hook(self._follow_lightning, f"{package}.trainer.trainer")

    def offer(self, name: str, how: str) -> bool:
        """Note that a remedy applies, and return whether to apply it."""
        if name not in self._withdrawn:
            self._offers.setdefault(name, how)
        return name in self.wanted

    def withdraw(self, name: str) -> None:
        """Note that the program does that already."""
        self._withdrawn.add(name)
        self._offers.pop(name, None)

    def _before_call(self, module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or torch._C._current_graph_task_id() != _NO_TASK:
            return
        if module not in self._met and torch.is_grad_enabled():
            self._met.update(module.modules())
            for listener in self.on_model:
                listener(module)
        for listener in self.on_call:
            listener(module)

    def _backward(self, backward: Any, _: object, arguments: Any, keywords: Any) -> Any:
        for listener in self.on_backward:
            listener()
        return backward(*arguments, **keywords)

    def _follow_transformers(self, module: Any) -> None:
        def check(call: Any, options: Any, arguments: Any, keywords: Any) -> None:
            self.framework = "transformers"
            for listener in self.on_arguments:
                listener(options)
            call(*arguments, **keywords)

        wrapt.wrap_function_wrapper(module.TrainingArguments, "__post_init__", check)

    def _follow_lightning(self, module: Any) -> None:
        def make(call: Any, _: object, arguments: Any, keywords: Any) -> None:
            self.framework = "lightning"
            for listener in self.on_lightning:
                listener(keywords)
            call(*arguments, **keywords)

        wrapt.wrap_function_wrapper(module.Trainer, "__init__", make)


def repeated_blocks(model: nn.Module, *, may_be_layers: bool = False) -> Iterator[nn.Module]:
    """Yield the outermost modules of which a list has several. A layer is one with no modules of its own."""
    children = list(model.children())
    kinds = Counter(map(type, children)) if isinstance(model, nn.ModuleList | nn.Sequential) else Counter()
    for child in children:
        is_repeated = kinds[type(child)] > 1 and any(True for _ in child.parameters())
        is_block = may_be_layers or any(True for _ in child.children())
        if is_repeated and is_block and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from repeated_blocks(child, may_be_layers=may_be_layers)


def kinds_of(blocks: list[nn.Module]) -> str:
    return " and ".join(dict.fromkeys(type(block).__name__ for block in blocks))
