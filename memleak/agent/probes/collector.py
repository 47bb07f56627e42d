"""Runs the cycle collector cheaply, and counts the tensor bytes that only it frees."""

import contextlib
import functools
import gc
import operator
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, compress, repeat, starmap
from typing import Any

from memleak.agent.probes.base import TensorProbe
from memleak.system.stacks import raise_if_from_signal_handler
from memleak.system.threads import own_threads

# Python 3.12 starts with a few hundred frozen objects. More than this is the user's own freeze.
_INTERPRETERS_OWN = 2000
# A collection costs about 0.1 ms per thousand objects that are not frozen.
_WORTH_FREEZING = 2000
_OLDEST = 2
_get_objects = gc.get_objects
_searches: dict[str, Callable[..., list[Any]]] = {}  # gc's own, while others stand in for them
_clear_type_cache = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


def unfrozen_objects() -> list[Any]:
    """Return what the collector tracks, but for tuples.

    A thread that is filling a tuple raises SystemError if anyone else refers to it. So the listing, the
    choice and the clearing are one call into C, during which no other thread runs.
    """
    listed: list[Any] = []
    listing: Iterator[Any] = filter(None, map(listed.extend, starmap(_get_objects, [()])))
    choice = compress(listed, map(operator.is_not, map(type, listed), repeat(tuple)))
    found: list[Any] = list(chain(listing, choice, iter(listed.clear, None)))
    with contextlib.suppress(ValueError):  # it would keep itself alive
        del found[operator.indexOf(map(operator.is_, found, repeat(found)), True)]
    return found


def all_objects() -> list[Any]:
    """Return the frozen objects too. Freezing again keeps garbage, so this is not for every step."""
    if not gc.get_freeze_count():
        return unfrozen_objects()
    gc.unfreeze()
    try:
        return unfrozen_objects()
    finally:
        gc.freeze()


def _unfreeze_in_order() -> None:
    """Keep old objects ahead of new ones. The other way round, every later collection is slower."""
    gc.freeze()
    gc.unfreeze()


def reveal_frozen_objects() -> None:
    """Have the program's own searches of the heap see what memleak has frozen, as they would without it."""

    def thawing(search: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        @functools.wraps(search)
        def call(*args: Any, **kwargs: Any) -> list[Any]:
            Collector.thaw()
            found, own = search(*args, **kwargs), sys._getframe()
            try:
                return [one for one in found if one is not args and one is not own] if args else found
            finally:
                del own

        return call

    if not _searches:
        _searches.update(get_objects=gc.get_objects, get_referrers=gc.get_referrers)
        vars(gc).update({name: thawing(search) for name, search in _searches.items()})


def restore_searches() -> None:
    vars(gc).update(_searches)
    _searches.clear()


class Collector:
    """A full collection takes 100 ms once torch is imported, and microseconds with old objects frozen.

    Frozen garbage is never freed, so the heap is thawed for any full collection that someone else starts.
    """

    _has_frozen = False  # measurements nest, and only the outermost freezes
    _has_refrozen = False  # the workload's objects too, after a full collection that someone else started
    _is_ours = False
    _is_thawed = False  # for the program's own search, until the next collection
    has_inherited = False  # objects, from a parent that forked
    freezes = 0  # after someone else's collections

    def __init__(self, passing_on_errors: Callable[[Any], Any]) -> None:
        """It takes that method of the CPU's probe."""
        self.probes: list[TensorProbe] = []
        self.collected: Counter[str] = Counter()  # by device
        self._is_counting = False  # set-up has thousands of collections, and is not judged
        self._before: list[tuple[TensorProbe, int]] = []
        self.is_outermost = not Collector._has_frozen and gc.get_freeze_count() <= _INTERPRETERS_OWN
        if self.is_outermost:
            Collector._has_frozen = True
            reveal_frozen_objects()
            gc.freeze()
        self._callback = passing_on_errors(self._on_collection)
        gc.callbacks.append(self._callback)

    def close(self) -> None:
        if self._callback not in gc.callbacks:
            return
        gc.callbacks.remove(self._callback)
        if self.is_outermost:
            Collector._has_frozen = Collector._has_refrozen = Collector._is_thawed = False
            _unfreeze_in_order()

    @staticmethod
    def freeze_inherited() -> None:
        """Call in a forked child. A collection writes to each object that it scans, which copies its page."""
        Collector.has_inherited = Collector._has_frozen = True  # for good, so that no measurement thaws them
        gc.freeze()

    @staticmethod
    def thaw() -> None:
        if Collector._has_frozen:
            gc.unfreeze()
            Collector._is_thawed = Collector._has_refrozen = True

    @staticmethod
    def collect() -> None:
        if threading.get_ident() in own_threads:  # a finalizer may only work on the program's threads
            return
        # The interpreter's attribute cache slowly fills with 4,096 strings, which would look like a leak.
        _clear_type_cache()
        Collector._is_ours = True
        try:
            gc.collect()
        finally:
            Collector._is_ours = False
        if Collector._is_thawed:  # only now, or garbage would be frozen too
            gc.freeze()
            Collector._is_thawed, Collector.freezes = False, Collector.freezes + 1

    @staticmethod
    def recent_objects() -> list[Any]:
        """Return at least the objects that the workload's steps made."""
        return all_objects() if Collector._has_refrozen else unfrozen_objects()

    def freeze_survivors(self) -> None:
        """Call once, after set-up. Freezing again and again would keep garbage and invent growth."""
        try:
            self.collect()
        finally:  # a signal handler that raises often must not have this long collection repeated
            self._is_counting = True
            if self.is_outermost and len(unfrozen_objects()) > _WORTH_FREEZING:
                gc.freeze()

    def _on_collection(self, phase: str, details: dict[str, Any]) -> None:
        try:
            self._note_collection(phase, details)
        except Exception as error:  # only the program's own go on to the program
            raise_if_from_signal_handler(error)

    def _note_collection(self, phase: str, details: dict[str, Any]) -> None:
        if details["generation"] == _OLDEST and not self._is_ours:
            # Code that calls gc.collect() itself has dealt with its cycles, so nothing is counted.
            if self.is_outermost:
                (_unfreeze_in_order if phase == "start" else gc.freeze)()
                Collector._has_refrozen = True
                Collector.freezes += phase == "stop"
        elif not self._is_counting:
            return
        elif phase == "start":
            self._before = [(probe, probe.freed_bytes()) for probe in self.probes]
        else:
            for probe, before in self._before:
                self.collected[probe.device] += max(0, probe.freed_bytes() - before)
