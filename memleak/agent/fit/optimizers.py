"""What a job's optimizers have yet to allocate."""

import weakref
from typing import Any

import wrapt
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from memleak.emulator.notes import current_line


class Optimizers:
    """Follows each optimizer that is made from now on, and keeps none alive."""

    def __init__(self) -> None:
        self._made_at: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.have_stepped = False
        wrapt.wrap_function_wrapper(Optimizer, "__init__", self._make)
        register_optimizer_step_post_hook(self._after_step)

    def _make(self, make: Any, optimizer: Optimizer, arguments: Any, keywords: Any) -> None:
        make(*arguments, **keywords)
        self._made_at[optimizer] = current_line()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepped.add(optimizer)
        self.have_stepped = True

    def unseen(self) -> list[str]:
        missing = []
        for optimizer, place in list(self._made_at.items()):
            name, state = f"the {type(optimizer).__name__} from {place}", optimizer.state
            trained = [
                one for group in optimizer.param_groups for one in group["params"] if one.requires_grad
            ]
            if trained and optimizer not in self._stepped:
                missing.append(f"a step of {name}")
            # Plain SGD keeps no state, and L-BFGS keeps all of it with its first parameter.
            elif len(state) > 1 and (count := sum(one not in state for one in trained)):
                missing.append(f"the state of {count:,} of the {len(trained):,} parameters of {name}")
        return missing
