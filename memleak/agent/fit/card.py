"""Follows the card of a run: its room, the most that was taken of it, and the allocator's refusals."""

from typing import TYPE_CHECKING

from memleak.agent.probes.allocator_settings import allocator_settings
from memleak.agent.probes.workspaces import is_workspace_refusal
from memleak.capture.fit_runs import Account, Order, Refusal
from memleak.capture.records import Plan
from memleak.emulator import capacity
from memleak.emulator.launch import current_emulation

if TYPE_CHECKING:
    from memleak.agent.fit.requests import Requests


class FollowedCard:
    def __init__(self, plan: Plan, order: Order, account: Account) -> None:
        self._plan, self._order, self._account, self._index = plan, order, account, 0
        self.requests: Requests | None = None
        self._is_emulated = current_emulation() is not None
        if self._is_emulated:
            capacity.start_fit(grows=False, bytes_per_communicator=order.bytes_per_communicator)

    def follow(self) -> None:
        """Call it once torch is imported."""
        import torch

        if torch.backends.cuda.is_built():
            torch.cuda._lazy_call(self._start)

    def _start(self) -> None:
        import torch

        # Only the card that the run is given is asked, because asking makes a context on it.
        device, kept_free = self._plan.settings.device, self._order.kept_free
        chosen = device.partition(":")[2] if device.startswith("cuda") else ""
        self._index = int(chosen or self._plan.rank or 0) % torch.cuda.device_count()
        free, total = torch.cuda.mem_get_info(self._index)
        self._account.room = max(1, min(free, total - kept_free))
        if kept_free:
            torch.cuda.set_per_process_memory_fraction(self._account.room / total, self._index)
        self.write_account()
        if torch.cuda.get_allocator_backend() == "native":
            # This also sees the errors that a program catches, as one does that skips a batch.
            torch._C._cuda_attach_out_of_memory_observer(self._on_refusal)  # type: ignore[attr-defined]
            if self._is_emulated:
                from memleak.agent.fit.requests import Requests

                self.requests = Requests()
            # With a largest split size torch may try three times, and the driver cannot tell the last try.
            if self._is_emulated and "max_split_size" not in allocator_settings():
                capacity.start_fit(grows=True, bytes_per_communicator=self._order.bytes_per_communicator)

    def _on_refusal(self, device: int, requested: int, _: int, free: int) -> None:
        import torch

        if self._account.refusal is None and not is_workspace_refusal():
            room, allocated = self._account.room, torch.cuda.memory_allocated(device)
            unreserved = min(free, max(0, room - torch.cuda.memory_reserved(device)))
            self._account.refusal = Refusal(
                device, requested, allocated, max(0, room - allocated - unreserved)
            )
            self.write_account()

    def is_exceeded(self) -> bool:
        account = self._account
        return bool(account.refusal) or (self._is_emulated and capacity.highest_bytes() > account.room)

    def write_account(self) -> None:
        import torch

        account = self._account
        if self._is_emulated:
            account.highest, account.communicator_bytes = (
                capacity.highest_bytes(),
                capacity.communicator_bytes(),
            )
        elif account.room and torch.cuda.is_initialized():
            account.highest = max(account.highest, torch.cuda.max_memory_reserved(self._index))
        account.write(self._order.folder, self._plan.rank or 0)
