"""The breakdown of a `measure` block, which has no steps."""

from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from memleak.agent.diagnosis.breakdown.explainer import Explainer, Unexplained
from memleak.model.breakdown import Breakdown
from memleak.system.errors import CheckFailed
from memleak.system.native.compiler import BuildError


class BlockExplainer:
    """Raises `CheckFailed` where there can be no breakdown."""

    def __init__(self) -> None:
        try:
            self._explainer = Explainer()
        except BuildError as error:
            raise CheckFailed(f"No breakdown is available: {error}.") from None
        self._final: Breakdown | None = None
        self._optimizers: set[int] = set()
        self._hook = register_optimizer_step_post_hook(_disable_dynamo(lambda *args: self._on_step(args[0])))

    def _on_step(self, optimizer: object) -> None:
        """A model that is local to a function will be gone by the end of the block."""
        if id(optimizer) not in self._optimizers:
            self._optimizers.add(id(optimizer))
            self._explainer.take_census()

    def breakdown(self, device: str) -> Breakdown:
        try:
            return self._final or self._explainer.explain(device, "peak", is_under_way=True)
        except Unexplained as error:
            raise CheckFailed(f"The peak has no breakdown: {error}.") from None

    def finish(self, device: str) -> None:
        try:
            self._final = self.breakdown(device)
        finally:
            self._hook.remove()
            self._explainer.close()
