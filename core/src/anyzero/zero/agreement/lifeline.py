"""How ranks that have no board notice a death on another host.

Each rank holds an idle connection to the next, which the kernel closes when that process ends. A
rank that is only paused keeps it open, so unlike a missing heartbeat it never raises a false alarm.
"""

import weakref
from contextlib import ExitStack, suppress

from anyzero.errors import CommunicationError
from anyzero.mesh.coordinator import Coordinator
from anyzero.zero.agreement.wire import Connection, Introduction, Listener

_CONNECT_SECONDS = 5.0


class Lifeline:
    """A connection to another rank, on which nothing is sent."""

    def __init__(self, rank: int, peer: Introduction) -> None:
        self._rank, self._connection = rank, Connection.to(peer, "lifeline", _CONNECT_SECONDS)
        weakref.finalize(self, self._connection.close).atexit = False

    def raise_if_cut(self) -> None:
        if self._connection.has_message(0):
            raise CommunicationError(
                f"Rank {self._rank} died or left while the others waited for it. Its output has "
                "the cause; a rank that printed nothing may have been killed for want of memory."
            )


def watch_next_rank(coordinator: Coordinator, own_address: str | None) -> None:
    """Make the coordinator's waits end if the next rank dies. Collective.

    The ports close again before it returns. A rank that is out of reach is left to the timeout.
    """
    with ExitStack() as open_port:
        introduction = None
        with suppress(OSError):
            if own_address:
                listener = Listener(own_address, lambda _, caller: caller.receive())
                open_port.callback(listener.close)
                introduction = listener.introduction
        next_rank = (coordinator.rank + 1) % coordinator.size
        if peer := coordinator.exchange(introduction)[next_rank]:
            with suppress(OSError):
                coordinator.set_alarm(Lifeline(next_rank, Introduction(*peer)).raise_if_cut)
        coordinator.exchange("connected")
