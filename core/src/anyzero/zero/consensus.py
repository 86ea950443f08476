"""Make a problem that some ranks have into an error on all of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest

import torch

from anyzero.errors import ConfigError
from anyzero.zero.transport import Transport


@contextmanager
def failing_together(transport: Transport) -> Iterator[None]:
    """If the body, which must make no collective call, raises on any rank, all ranks raise."""
    try:
        yield
    except Exception as error:
        _first_problem(transport, f"{type(error).__name__}: {error}")
        raise
    if problem := _first_problem(transport, None):
        raise ConfigError(f"Rank {problem[0]} could not start. {problem[1]}")


def require_same(transport: Transport, facts: Sequence[str]) -> None:
    """Raise on every rank, naming the first difference, unless all state the same facts."""
    pairs = zip_longest(transport.share(facts, source=0), facts, fillvalue="nothing more")
    differences = (
        f"rank 0 has {theirs}, but rank {transport.rank} has {ours}"
        for theirs, ours in pairs
        if theirs != ours
    )
    if problem := _first_problem(transport, next(differences, None)):
        raise ConfigError(
            f"The ranks differ: {problem[1]}. Give every rank the same model and config."
        )


def _first_problem(transport: Transport, problem: str | None) -> tuple[int, str] | None:
    troubled = torch.zeros(transport.ranks, device=transport.device)
    troubled[transport.rank] = problem is not None
    transport.reduce("problems", troubled, troubled).wait()
    ranks = [rank for rank, flag in enumerate(troubled.tolist()) if flag]
    return (ranks[0], transport.share(problem, ranks[0])) if ranks else None
