"""Decides whether a session's peak is explained, and which peak that is."""

from dataclasses import replace

from memleak.agent.diagnosis.breakdown.explainer import Explainer, Unexplained
from memleak.agent.diagnosis.breakdown.remains import phase_of, remains_of
from memleak.agent.probes import registry
from memleak.capture.file import Capture
from memleak.model.breakdown import CATEGORY_METRICS, Breakdown, Level, Moment
from memleak.model.results import PEAK_METRICS, Result
from memleak.system.native.compiler import BuildError
from memleak.system.stacks import Stack, raise_if_from_signal_handler, stack_of_error

_NO_LINES = (
    "This is the memory that remained after the error. Use --breakdown to see the moment of the error."
)


class Explaining:
    """Keeps a journal if a breakdown was asked for, or if a peak has a limit that it may break.

    A result that is only saved gets its levels from the warm-up, so that the measured steps pay nothing.
    """

    def __init__(self, capture: Capture) -> None:
        self._capture, self._settings = capture, capture.plan.settings
        self._explainer: Explainer | None = None
        self._breakdown: Breakdown | None = None
        self._note: str | None = None
        self._levels, self._recomputes = list[Level](), False
        self._is_whole = self._settings.breakdown or self._settings.has_peak_limit
        is_brief = capture.plan.keeps_levels and self._settings.warmup > 1
        if (self._is_whole or is_brief) and capture.status.child is None:
            try:
                self._explainer = Explainer()
            except BuildError as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """The verdict stands without its explanation."""
        raise_if_from_signal_handler(error)
        self.close()
        cause = error if isinstance(error, BuildError | Unexplained) else f"memleak met {error!r}"
        self._note = f"The peak has no breakdown: {cause}." if self._is_whole else None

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
                # The first step of the warm-up is unlike the rest, since an optimizer has no state yet.
                self._explainer.after_step(step if self._is_whole else step + self._settings.warmup - 1)
            except Exception as error:
                self._give_up(error)

    def end_warm_up(self, device: str) -> None:
        if not self._is_whole:
            self.finish(device)

    def finish(self, device: str) -> None:
        """Take the levels, and end the journal."""
        try:
            if self._explainer:
                self._levels, self._recomputes = self._explainer.levels(device)
        except Exception as error:
            self._give_up(error)
        self.close()

    def restart(self) -> None:
        self._levels = []
        if self._explainer:
            self._explainer.restart()

    def _moment(self) -> Moment | None:
        """Return which peak the result needs explained, if any."""
        metrics, limits = self._capture.recording().metrics, self._settings.limits
        broken = {name for name in PEAK_METRICS if name in limits and metrics.get(name, 0) > limits[name]}
        if not (broken or self._settings.breakdown):
            return None
        return "setup" if "peak_bytes" not in metrics or broken == {"setup_peak_bytes"} else "peak"

    def at_refusal(self, device: str, stack: Stack) -> Breakdown | None:
        """Explain the moment at which memory has run out, if there is a journal."""
        if not (self._explainer and self._is_whole):
            return None
        try:  # the journal has only the phase of the last block that was granted
            return self._explainer.explain(device, "out-of-memory", phase=phase_of(stack))
        except Exception as problem:
            self._give_up(problem)
            return None

    def update(self, device: str, error: BaseException | None = None, *, has_moment: bool = False) -> None:
        """Explain the peak so far, or the out-of-memory `error` that has ended the workload.

        What the error has left is of no use to a run that `has_moment` on record.
        """
        try:
            if error and (breakdown := self.at_refusal(device, stack_of_error(error))):
                self._breakdown = breakdown
            elif error and self._capture.status.child is None and not has_moment:
                self._breakdown = remains_of(registry.probe_for(device), stack_of_error(error))
                self._note = self._note or _NO_LINES
            elif not error and self._explainer and self._is_whole and (moment := self._moment()):
                self._breakdown = self._explainer.explain(device, moment)
        except Exception as problem:
            self._give_up(problem)

    def added_to(self, facts: Result) -> Result:
        if self._note and (self._breakdown or self._moment()):
            facts = replace(facts, notes=[*facts.notes, self._note])
        if self._levels and self._capture.status.stop:  # or each check-in would carry them
            own = {one.metric: one.bytes for one in self._levels if one.metric in CATEGORY_METRICS}
            metrics = facts.metrics | own if self._is_whole else facts.metrics
            facts = replace(facts, metrics=metrics, levels=self._levels, recomputes=self._recomputes)
        return replace(facts, breakdown=self._breakdown)
