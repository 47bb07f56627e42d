"""Spares a script the collections during torch's own imports, which wins back some of memleak's start-up."""

import gc

import wrapt

# Each makes over 100,000 objects and no garbage to speak of. The value is one of the first modules it loads.
_PACKAGES = {"torch": "torch._utils", "torch._dynamo": "torch._dynamo.config"}
_MOST_OBJECTS = 500_000


class _Delay:
    """Has the next collection wait. It ends with that one at the latest, so a failed import ends it too."""

    def __init__(self) -> None:
        self._usual = 0

    def begin(self, _: object) -> None:
        if 0 < (usual := gc.get_threshold()[0]) < _MOST_OBJECTS:
            self._usual = usual
            gc.callbacks.append(self.end)
            gc.set_threshold(_MOST_OBJECTS)

    def end(self, *_: object) -> None:
        if self.end in gc.callbacks:
            gc.callbacks.remove(self.end)
            gc.set_threshold(self._usual)


def delay_collections() -> None:
    for package, first in _PACKAGES.items():
        delay = _Delay()
        wrapt.register_post_import_hook(delay.begin, first)
        wrapt.register_post_import_hook(delay.end, package)
