"""Run the checks in order. This process never loads the backend, so it outlives any fault."""

import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from anyzero.errors import ConfigError
from anyzero.hal.plugins.selection import requested_name
from anyzero.tools.conformance.plan import Entry, Request, choose_entries, choose_ranks
from anyzero.tools.conformance.rank_pool import RankPool
from anyzero.tools.conformance.results import Result, Results, Status


def serve(descriptor: int, folder: str) -> None:
    caller = Connection(descriptor)
    try:
        caller.send(supervise(caller.recv(), Path(folder), caller.send))
    except ConfigError as refusal:
        caller.send(refusal)


def supervise(request: Request, folder: Path, report: Callable[[Result], object]) -> Results:
    backend = request.backend or requested_name() or None
    with RankPool(backend, 1, folder, request.timeout) as lone:
        loaded, offer = lone.load()
        report(loaded)
        if offer is None:
            return Results(backend, 0, (loaded,))
        entries, ranks = choose_entries(request, offer), choose_ranks(request, offer)
        record = _Record(report)
        record.run(lone, [entry for entry in entries if not entry.on_all_ranks])
    with RankPool(offer.backend, ranks, folder, request.timeout) as everyone:
        record.run(everyone, [entry for entry in entries if entry.on_all_ranks])
    return Results(offer.backend, ranks, (loaded, *record.results))


class _Record:
    """The results so far. It holds back each check that needs one that failed."""

    def __init__(self, report: Callable[[Result], object]) -> None:
        self.results: list[Result] = []
        self._report = report
        self._causes: dict[Entry, str] = {}  # each check that failed or was held back, and by which

    def run(self, pool: RankPool, entries: list[Entry]) -> None:
        for entry in entries:
            self.results.append(self._result_of(pool, entry))
            self._report(self.results[-1])

    def _result_of(self, pool: RankPool, entry: Entry) -> Result:
        for earlier, cause in self._causes.items():
            if earlier.is_within(entry.needs):
                self._causes[entry] = cause
                return Result(entry.name, Status.SKIPPED, f"not run, because {cause} failed")
        began = time.monotonic()
        result = pool.run(entry.name, failed=set(self._causes.values()))
        if result.failed:
            self._causes[entry] = entry.name
        return replace(result, seconds=round(time.monotonic() - began, 3))
