"""The calls of a training loop, which the ranks of a split model must make in the same order."""

from enum import Enum

from anyzero.errors import CommunicationError


class Call(Enum):
    """What a rank is about to do, with the words that an error has for it."""

    FORWARD = "a forward"
    BACKWARD = "a backward in the middle of an accumulation"
    LAST_BACKWARD = "the last backward of an accumulation"
    STEP = "a step that updates the weights"


def require_same_call(calls: dict[int, Call]) -> None:
    """Raise unless the ranks, which are the keys, are all in the same one."""
    (first, call), *others = calls.items()
    for rank, other in others:
        if other is not call:
            raise CommunicationError(
                f"The ranks are out of step: rank {first} is in {call.value}, but rank {rank} is "
                f"in {other.value}. The ranks of a split model must make the same calls, and end "
                "each accumulation with the same micro-batch. Give them equally many batches, and "
                "the same count of micro-batches when a run resumes."
            )
