"""What the options of one pytest run come to."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

from memleak.emulator.launch import emulated_card
from memleak.gate.baselines import Entry, kind_of, load_baseline
from memleak.gate.comparison import Comparison
from memleak.model.environment import torch_version
from memleak.pytest_plugin import REPORTS, option
from memleak.settings import Settings, load_settings
from memleak.system.errors import UsageError
from memleak.system.outputs import require_output


@dataclass(frozen=True)
class Suite:
    settings: Settings
    baseline: Path | None
    comparison: Comparison | None  # None also while the baseline is being recorded
    reports: dict[str, str]

    def entry_for(self, name: str, device: str) -> Entry | None:
        """Return the baseline's entry for a test that is about to be measured on a `device` setting."""
        entries = self.comparison.entries_for(name, emulated_card()) if self.comparison else {}
        if not entries:
            return None
        from memleak.agent.probes import registry

        # Under `auto`, a test that leaves the GPU alone is judged on the CPU.
        fallback = entries.get("cpu") if device == "auto" else None
        return entries.get(kind_of(registry.resolve(device))) or fallback


_SUITE = pytest.StashKey[Suite]()


def suite_of(config: pytest.Config) -> Suite:
    if _SUITE not in config.stash:
        try:
            config.stash[_SUITE] = _read(config)
        except UsageError as error:
            raise pytest.UsageError(f"memleak: {error}") from None
    return config.stash[_SUITE]


def _read(config: pytest.Config) -> Suite:
    settings = load_settings(config.rootpath).updated(device=option(config, "device") or None)
    if settings.device not in ("auto", "cpu"):
        from memleak.agent.probes import registry

        registry.activate(settings.device)
    reports = {name: str(path) for name in REPORTS if (path := option(config, name))}
    path, comparison = option(config, "baseline") or None, None
    for name, report in reports.items():
        others = (other for key, other in (reports | {"baseline": path}).items() if other and key != name)
        require_output(Path(report), name, others)
    if option(config, "update"):
        if path is None:
            raise UsageError("--memleak-update needs --memleak-baseline FILE.")
        load_baseline(path, None)
        require_output(path, "baseline")
    elif path:
        command = shlex.join(["pytest", *config.invocation_params.args, "--memleak-update"])
        across = bool(option(config, "compare_emulated")) or settings.compare_emulated
        baseline = load_baseline(path, command)
        comparison = Comparison(baseline, settings.tolerance, torch_version(), command, across)
    return Suite(settings, path, comparison, reports)
