"""The coordinator's ways of failing together, with the errors that checkpoints raise."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from anyzero.checkpoint.format.manifest import DamageError
from anyzero.errors import AnyzeroError, CheckpointError
from anyzero.mesh.coordinator import Coordinator, Failure


def on_every_rank(coordinator: Coordinator, action: Callable[[], Any]) -> list[Any]:
    """Every rank's result of the action. If it raises on any rank, all raise."""
    if coordinator.size == 1:  # a large result is spared its way through JSON
        with failing_together(coordinator):
            result = action()
        return [result]
    return coordinator.run(action, partial(_explain, coordinator.size))


def on_rank_zero(coordinator: Coordinator, action: Callable[[], Any]) -> Any:
    """Rank 0 acts, and every rank gets its result or its error."""
    return on_every_rank(coordinator, lambda: action() if coordinator.rank == 0 else None)[0]


def failing_together(coordinator: Coordinator) -> AbstractContextManager[None]:
    """If the body of the `with` block raises on any rank, all raise."""
    return coordinator.failing_together(partial(_explain, coordinator.size))


def _explain(ranks: int, failures: list[Failure], own: Exception | None) -> CheckpointError:
    """The lowest rank's failure. The rank is named unless all failed in the same way."""
    first, messages = failures[0], [_message(failure) for failure in failures]
    is_same_everywhere = messages.count(messages[0]) == ranks
    where = "" if is_same_everywhere else f"On rank {first.rank}: "
    kind = DamageError if first.is_a(DamageError) else CheckpointError
    return kind(where + messages[0])


def _message(failure: Failure) -> str:
    """Our own errors and the system's read well alone. Any other needs its class's name."""
    if failure.message and (failure.is_a(AnyzeroError) or failure.is_a(OSError)):
        return failure.message
    return str(failure)
