"""Where ranks that have finished wait for the others, to save the last steps together.

A rank cannot tell at exit whether its script is done, or has left early, as by `sys.exit(1)`. The
others can: they are then stuck in a collective that it will never join, and call the wait off.
"""

import threading
import time
from contextlib import suppress

from anyzero.errors import CommunicationError
from anyzero.mesh.activity import CALLS_BETWEEN_RANKS, Stack, stack_of
from anyzero.mesh.coordinator import Coordinator

PATIENCE_SECONDS = 300.0
"""How long a rank waits for others that are at work of their own, such as an export."""
STUCK_SECONDS = 5

_BORROWING = "anyzero.zero.agreement.peer_fetch"


class FinishLine:
    """One rank's part. It works even after the script has destroyed the process group."""

    def __init__(self, coordinator: Coordinator) -> None:
        """Collective."""
        self.ranks = coordinator.for_thread()
        """For those that have met here."""
        self._deaths, self._waiting = coordinator.for_thread(), coordinator.for_thread()
        """Branches that are only ever broken: by a rank's death, and by a rank that waits here."""
        self._has_come, self._is_called_off = threading.Event(), False
        if coordinator.size > 1:
            watched = (threading.get_ident(),)
            threading.Thread(None, self._watch, "anyzero finish", watched, daemon=True).start()

    def arrive(self) -> None:
        """This rank trains no more. It waits for no other."""
        self._has_come.set()

    def call_off(self) -> None:
        """This rank will not save, so no other is to wait for it."""
        if not self._is_called_off:
            self._is_called_off = True
            self.ranks.abstain()

    def do_all_come(self) -> bool:
        began = time.monotonic()

        def alarm() -> None:
            self._deaths.raise_if_broken()
            if time.monotonic() - began > STUCK_SECONDS:
                self._waiting.give_up(f"Rank {self.ranks.rank} has finished.")

        self.ranks.set_alarm(alarm)
        with suppress(CommunicationError):
            return not self._is_called_off and self.ranks.vote_for(PATIENCE_SECONDS)
        return False

    def has_a_rank_died(self) -> bool:
        return _is_broken(self._deaths)

    def _watch(self, thread: int) -> None:
        """The store is asked only while this rank sits in a call, so training costs it nothing."""
        seconds = 0
        while not self._has_come.wait(1):
            seconds = seconds + 1 if _needs_other_ranks(stack_of(thread)) else 0
            if seconds >= STUCK_SECONDS and _is_broken(self._waiting):
                if not self._has_come.is_set():
                    self.call_off()
                return


def _needs_other_ranks(stack: Stack | None) -> bool:
    """A rank that evaluates alone borrows their weights, which they lend even as they wait."""
    if stack is None or _BORROWING in stack.modules:
        return False
    return stack.modules[0].startswith("torch.distributed") or any(
        module.startswith(CALLS_BETWEEN_RANKS) for module in stack.modules
    )


def _is_broken(branch: Coordinator) -> bool:
    try:
        branch.raise_if_broken()
    except CommunicationError:
        return True
    return False
