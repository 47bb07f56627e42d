"""Keeps what pytest records about a test from piling up while its body repeats."""

import contextlib
import logging
import unittest
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytest


class Rewinder:
    """Create it before the first run of the body, and call `rewind` before each later one.

    Output and logs go back to where they began, so that the last run's are shown once and `caplog` counts
    hold. Warnings and undo lists keep the first run's entries, which later runs may not make again.
    """

    def __init__(self, item: pytest.Function) -> None:
        self._item = item
        self._fixtures = list(item.funcargs.values())
        handlers = [h for h in logging.getLogger().handlers if type(h).__name__ == "LogCaptureHandler"]
        self._lists: list[tuple[Callable[[], list[Any]], int]] = []
        for handler in handlers:
            self._remember(lambda handler=handler: handler.records)  # type: ignore[misc]
        self._remember(lambda: item.user_properties)
        self._streams = [(stream, stream.seek(0, 2)) for stream in self._captured_streams(handlers)]
        self._has_recwarn = "recwarn" in item.fixturenames
        if self._has_recwarn:
            self._remember(_recorded_warnings)
        self._is_first = True
        self._patches = pytest.MonkeyPatch()

    def close(self) -> None:
        self._patches.undo()

    def _remember(self, get: Callable[[], list[Any]]) -> None:
        self._lists.append((get, len(get())))

    def _captured_streams(self, handlers: list[Any]) -> Iterator[Any]:
        yield from (handler.stream for handler in handlers)
        manager = self._item.config.pluginmanager.getplugin("capturemanager")
        fixture = getattr(manager, "_capture_fixture", None)
        for capture in (getattr(manager, "_global_capturing", None), getattr(fixture, "_capture", None)):
            for side in ("out", "err"):
                if (file := getattr(getattr(capture, side, None), "tmpfile", None)) is not None:
                    yield file

    def rewind(self) -> None:
        if self._is_first:
            self._is_first = False
            self._mute_subtests()
            if not self._has_recwarn:
                self._remember(_recorded_warnings)
        for get, length in self._lists:
            del get()[length:]
        for stream, position in self._streams:
            with contextlib.suppress(ValueError):  # caplog.clear() has replaced it
                stream.truncate(stream.seek(min(position, stream.seek(0, 2))))
        if self._has_recwarn:
            with warnings.catch_warnings():  # lets a warning that is shown once be shown again
                pass
        for patch in self._fixtures:
            if isinstance(patch, pytest.MonkeyPatch):
                _keep_first(patch._setattr)
                _keep_first(patch._setitem)

    def _mute_subtests(self) -> None:
        """The first run has reported them. In later runs a failure simply raises."""
        test, fixtures = self._item.instance, self._item.funcargs
        owners: list[tuple[object, str]] = [(test, "subTest")] if isinstance(test, unittest.TestCase) else []
        owners += [(fixtures["subtests"], "test")] if "subtests" in fixtures else []
        for owner, name in owners:
            self._patches.setattr(owner, name, lambda *args, **kwargs: contextlib.nullcontext())


def _recorded_warnings() -> list[Any]:
    """While warnings are recorded, the function that shows them is the list's own `append`."""
    recorder = getattr(getattr(warnings, "_showwarnmsg_impl", None), "__self__", None)
    return recorder if isinstance(recorder, list) else []


def _keep_first(undo: list[Any]) -> None:
    """Only the first patch of a name knows the value to restore."""
    first: dict[tuple[int, object], Any] = {}
    for entry in undo:
        first.setdefault((id(entry[0]), entry[1]), entry)
    undo[:] = first.values()
