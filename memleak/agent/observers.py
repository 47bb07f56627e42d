"""What follows the session of a run of `fit`. Nothing here imports torch."""

from typing import Any, Protocol


class Observer(Protocol):
    def pause(self) -> None:
        """Called as memleak's own work on a step begins."""

    def resume(self, session: Any) -> None: ...

    def after_step(self, session: Any) -> None: ...

    def after_stop(self, session: Any) -> None: ...


observers: list[Observer] = []
