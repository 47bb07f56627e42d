"""Decides whether a session's peak is explained, and which peak that is."""

import traceback
from dataclasses import replace

from memleak.agent.diagnosis.breakdown.explainer import Explainer, Unexplained
from memleak.agent.diagnosis.breakdown.remains import remains_of
from memleak.agent.probes import registry
from memleak.capture.file import Capture
from memleak.model.breakdown import Breakdown, Moment
from memleak.model.results import PEAK_METRICS, Result
from memleak.system.native.compiler import BuildError
from memleak.system.stacks import raise_if_from_signal_handler

_NO_LINES = "This is what was left after the error. --breakdown gives the moment itself, with its lines."


class Explaining:
    """Keeps a journal if a breakdown was asked for, or if a peak has a limit that it may break."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._settings = capture, capture.plan.settings
        self._explainer: Explainer | None = None
        self._breakdown: Breakdown | None = None
        self._note: str | None = None
        is_wanted = self._settings.breakdown or self._settings.limits.keys() & set(PEAK_METRICS)
        if is_wanted and capture.status.child is None:
            try:
                self._explainer = Explainer()
            except BuildError as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """The verdict stands without its explanation."""
        raise_if_from_signal_handler(error)
        self.close()
        cause = error if isinstance(error, BuildError | Unexplained) else f"memleak met {error!r}"
        self._note = f"The peak has no breakdown: {cause}."

    @property
    def is_on(self) -> bool:
        return self._explainer is not None

    def close(self) -> None:
        if explainer := self._explainer:
            self._explainer = None
            explainer.close()

    def after_step(self, step: int) -> None:
        if self._explainer:
            try:
                self._explainer.after_step(step)
            except Exception as error:
                self._give_up(error)

    def restart(self) -> None:
        if self._explainer:
            self._explainer.restart()

    def _moment(self) -> Moment | None:
        """Return which peak the result needs explained, if any."""
        metrics, limits = self._capture.recording().metrics, self._settings.limits
        broken = {name for name in PEAK_METRICS if name in limits and metrics.get(name, 0) > limits[name]}
        if not (broken or self._settings.breakdown):
            return None
        return "setup" if "peak_bytes" not in metrics or broken == {"setup_peak_bytes"} else "peak"

    def update(self, device: str, error: BaseException | None = None) -> None:
        """Explain the peak so far, or the out-of-memory `error` that has ended the workload."""
        try:
            if self._explainer and (moment := "out-of-memory" if error else self._moment()):
                self._breakdown = self._explainer.explain(device, moment)
            elif error and self._capture.status.child is None:
                frames = reversed(list(traceback.walk_tb(error.__traceback__)))
                stack = tuple((frame.f_code.co_filename, n, frame.f_code.co_name) for frame, n in frames)
                self._breakdown = remains_of(registry.probe_for(device), stack)
                self._note = self._note or _NO_LINES
        except Exception as problem:
            self._give_up(problem)

    def added_to(self, facts: Result) -> Result:
        if self._note and (self._breakdown or self._moment()):
            facts = replace(facts, notes=[*facts.notes, self._note])
        return replace(facts, breakdown=self._breakdown)
