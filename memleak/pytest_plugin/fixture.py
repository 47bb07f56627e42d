"""The `memleak_probe` fixture."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from memleak import api
from memleak.agent.probes import registry
from memleak.emulator.launch import ranks_in_job
from memleak.model.results import Result
from memleak.pytest_plugin.measured_test import result_of_usage
from memleak.pytest_plugin.suite import suite_of
from memleak.system.errors import UsageError, suggest

_CHECK_OPTIONS = ("device", "steps", "warmup", "max_time", "limits", "tolerate", "ignore", "strict")


class Probe:
    """`check` and `measure` with the suite's settings. Judging what they return is left to the test."""

    def __init__(self, item: pytest.Item) -> None:
        self._item, self._suite = item, suite_of(item.config)
        self.results: list[Result] = []
        self.against_baseline: list[Result] = []  # those that only the baseline fails

    @property
    def device(self) -> torch.device:
        """The device that `--memleak-device` stands for."""
        return torch.device(registry.resolve(self._suite.settings.device))

    def check(self, step: Callable[[], Any] | Iterator[Any], **options: Any) -> Result:
        """As `memleak.check`."""
        for name in options:
            if name not in _CHECK_OPTIONS:
                raise UsageError(f"check() has no argument {name!r}. {suggest(name, _CHECK_OPTIONS)}")
        settings, name = self._suite.settings.updated(**options), self._next_name()
        if entry := self._suite.entry_for(name, settings.device):
            settings = settings.updated(steps=settings.steps or entry.steps or None)
        result = api.run_check(step, settings, own_limits=options.get("limits") or {}, name=name)
        return self._keep(result, gates_peaks=settings.has_peak_limit)

    @contextlib.contextmanager
    def measure(self, device: api.Device | None = None) -> Iterator[api.Usage]:
        """As `memleak.measure`."""
        with api.measure(device or self._suite.settings.device) as usage:
            yield usage
        self._keep(result_of_usage(self._next_name(), usage), gates_peaks=True)

    def _next_name(self) -> str:
        return f"{self._item.nodeid} #{len(self.results) + 1}"

    def _keep(self, result: Result, *, gates_peaks: bool) -> Result:
        compared = result
        if comparison := self._suite.comparison:
            compared = comparison.apply(result, result.name, ranks_in_job(), gates_peaks=gates_peaks)
        if result.ok and not compared.ok:
            self.against_baseline.append(compared)
        self.results.append(compared)
        return compared
