"""The ranks that save or load a checkpoint, which succeed or fail as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from anyzero.checkpoint.manifest import DamageError
from anyzero.errors import AnyzeroError, CheckpointError

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    exchange: Callable[[Any], list[Any]] = lambda value: [value]
    """Gives every rank's value, which is anything that JSON can hold."""
    site: Sequence[int] = (0,)
    """The ranks that see the same folder as this one. The first looks after it."""

    def each(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If the action raises on any rank, all raise."""
        failure = None
        try:
            report = [action(), None, False]
        except Exception as error:
            failure, report = error, [None, _describe(error), isinstance(error, DamageError)]
        results, problems, are_damage = zip(*self.exchange(report), strict=True)
        for rank, problem in enumerate(problems):
            if problem:
                where = "" if len(set(problems)) == 1 else f"On rank {rank}: "
                kind = DamageError if are_damage[rank] else CheckpointError
                raise kind(where + problem) from failure
        return list(results)

    def own(self, action: Callable[[], _Result]) -> _Result:
        """This rank's result, which is not sent, and so may be anything."""
        results = []
        self.each(lambda: results.append(action()))
        return results[0]

    def first(self, action: Callable[[], Any]) -> Any:
        """Rank 0 acts, and every rank gets its result."""
        return self.each(lambda: action() if self.rank == 0 else None)[0]

    def once_per_site(self, action: Callable[[], None]) -> None:
        self.each(lambda: action() if self.rank == self.site[0] else None)


def _describe(error: Exception) -> str:
    is_clear = isinstance(error, AnyzeroError | OSError) and str(error)
    return str(error) if is_clear else f"{type(error).__name__}: {error}"
