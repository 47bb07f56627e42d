"""What the options of one pytest run come to."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

from memleak.analysis.baselines import Comparison, load_baseline
from memleak.environment import torch_version
from memleak.errors import UsageError
from memleak.files import require_writable
from memleak.pytest_plugin import REPORTS, option
from memleak.settings import Settings, load_settings


@dataclass(frozen=True)
class Suite:
    settings: Settings
    baseline: Path | None
    comparison: Comparison | None  # None also while the baseline is being recorded
    reports: dict[str, str]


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
        from memleak.probes import devices, sim

        if devices.resolve(settings.device) == "sim":
            sim.register()
    reports = {name: str(path) for name in REPORTS if (path := option(config, name))}
    for report in reports.values():
        require_writable(Path(report))
    path, comparison = option(config, "baseline") or None, None
    if option(config, "update"):
        if path is None:
            raise UsageError("--memleak-update needs --memleak-baseline FILE.")
        load_baseline(path, None)
        require_writable(path)
    elif path:
        command = shlex.join(["pytest", *config.invocation_params.args, "--memleak-update"])
        comparison = Comparison(load_baseline(path, command), settings.tolerance, torch_version(), command)
    return Suite(settings, path, comparison, reports)
