"""The first host's decisions for the whole job: when it starts, saves, restarts and ends."""

from collections.abc import Callable, Container, Iterable
from itertools import accumulate
from typing import Any

from anyzero._launcher_link import SAVED_STATUS
from anyzero.tools.launch.diagnosis import SlowRanks, hung_ranks
from anyzero.tools.launch.job import ARRIVAL_SECONDS, JobSpec, name_hosts
from anyzero.tools.launch.messages import (
    Failure,
    Order,
    Phase,
    Report,
    exit_status,
    first_failure,
    status_after_notice,
)
from anyzero.tools.launch.process import NOTICES, say

STEADY_SECONDS = 60
"""An attempt that lasts this long, and trains further than any before, earns the restarts back."""

_LAST_WORD_SECONDS = 10  # for a silent host, in a job that is bound to end anyway

Reports = dict[int, Report]


class Leader:
    """What turns the hosts' reports into an order. It reads no clock, and talks to no host."""

    def __init__(self, job: JobSpec, serve_workers: Callable[[int], int]) -> None:
        """`serve_workers` opens a store for the attempt of that number, and gives its port."""
        self._job, self._serve_workers = job, serve_workers
        self._names, self._slots = list(job.hosts), list(map(len, job.hosts.values()))
        self._rank_counts: Container[int] = range(job.most_ranks + 1)
        """The numbers of ranks that the config may fit, as far as the workers have said."""
        self._order = Order()
        self._restarts = _Restarts(job.max_restarts)
        self._heard: dict[int, tuple[str, int, float]] = {}
        """Each host's launcher, its last heartbeat, and when that came."""
        self._now = self._gathering_since = self._last_arrival = self._started_at = 0.0
        self._begin_attempt()

    def decide(self, reports: Reports, now: float) -> Order:
        """`reports` has the latest of each host that has ever sent one."""
        self._now = now
        present = self._present(reports)
        self._change(present=list(present))
        if self._order.phase not in (Phase.GATHER, Phase.END):
            self._follow_attempt(reports, present)
        if self._order.phase is Phase.GATHER:
            self._gather(reports, present)
        return self._order

    def _present(self, reports: Reports) -> Reports:
        for node, report in reports.items():
            launcher, beat, _ = self._heard.get(node, ("", 0, 0))
            if launcher != report.launcher:
                self._last_arrival = self._now
            if (launcher, beat) != (report.launcher, report.beat):
                self._heard[node] = report.launcher, report.beat, self._now
        return {
            node: report
            for node, report in sorted(reports.items())
            if not report.has_left and self._now - self._heard[node][2] <= self._patience()
        }

    def _patience(self) -> float:
        has_failed = self._order.phase is Phase.STOP and not self._job.max_restarts
        if self._order.phase is Phase.END or (has_failed and not self._job.is_elastic):
            return min(self._job.host_timeout, _LAST_WORD_SECONDS)
        return self._job.host_timeout

    # ---- Between attempts ------------------------------------------------------------------------

    def _gather(self, reports: Reports, present: Reports) -> None:
        job, order = self._job, self._order
        if (node := self._stopper(reports)) is not None:
            signal = reports[node].signal
            self._end(128 + signal if signal else 1, self._stopped_on(node))
            return
        ready = _ready(present)
        if chosen := self._choose(ready, self._rank_counts):
            # At the start, the others are probably just behind.
            may_wait = order.attempt < 0 and self._now - self._last_arrival < job.host_timeout
            if len(chosen) == max(job.sizes) or not may_wait:
                self._start({node: present[node].launcher for node in chosen})
        elif self._now - self._gathering_since > ARRIVAL_SECONDS:
            absent = self._name(set(range(len(job.hosts))).difference(ready))
            self._end(
                1,
                f"{absent} did not come to {job.meeting_place} in {ARRIVAL_SECONDS} seconds, and "
                "the job needs more hosts. Check --master_addr and any firewall.",
            )

    def _choose(self, nodes: Iterable[int], rank_counts: Container[int]) -> list[int]:
        """As many of them as the job can use. Earlier members go first, for their snapshots."""
        ordered = sorted(nodes, key=lambda node: (node not in self._order.members, node))
        ranks = accumulate(self._slots[node] for node in ordered)
        fitting = [size for size, count in enumerate(ranks, start=1) if count in rank_counts]
        return sorted(ordered[: max(set(fitting).intersection(self._job.sizes), default=0)])

    def _start(self, members: dict[int, str]) -> None:
        attempt, hosts = self._order.attempt + 1, len(self._job.hosts)
        if members.keys() != (self._order.members.keys() or set(range(hosts))):
            say(f"The job runs on {len(members)} of {hosts} hosts: {self._name(members)}.")
        port = self._serve_workers(attempt)
        self._change(phase=Phase.RUN, attempt=attempt, members=members, port=port, hung={})
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self._started_at, self._was_asked_to_save = self._now, False
        self._results: Reports = {}
        """Each member's last report on this attempt."""
        self._failed: list[int] = []
        """The members that have told of a failure, in the order in which they did."""
        self._lost: dict[int, str] = {}
        """The members that went before their workers had ended, each with what happened."""
        self._slow_ranks = SlowRanks()

    # ---- During an attempt -----------------------------------------------------------------------

    def _follow_attempt(self, reports: Reports, present: Reports) -> None:
        order = self._order
        for node, launcher in order.members.items():
            report = reports[node]
            if node in self._lost:
                continue
            if (report.launcher, report.attempt) == (launcher, order.attempt):
                self._results[node] = report
                if report.workers.failures and node not in self._failed:
                    self._failed.append(node)
            is_gone = node not in present or report.launcher != launcher
            will_not_start = report.signal and node not in self._results
            if will_not_start or (is_gone and not self._has_ended(node)):
                self._lose(node, report)
        # A death by the signal to save is no failure, but no save can follow it either.
        has_died = exit_status(list(self._results.values())) not in (0, SAVED_STATUS)
        if self._lost or self._failed or has_died:
            self._change(phase=Phase.STOP)
        if self._order.phase is not Phase.STOP:
            self._watch_ranks()
        if self._order.phase is Phase.RUN:
            self._consider_saving(reports, present)
        if all(node in self._lost or self._has_ended(node) for node in order.members):
            self._conclude(reports, present)

    def _has_ended(self, node: int) -> bool:
        return node in self._results and not self._results[node].workers.is_running

    def _lose(self, node: int, report: Report) -> None:
        silent = f"{self._names[node]} has been silent for {self._patience():g} seconds."
        has_left = report.has_left or (report.signal and node not in self._results)
        self._lost[node] = self._stopped_on(node) if has_left else silent
        if self._job.is_elastic and node:
            say(f"{self._names[node]} has left the job." if has_left else silent)

    def _watch_ranks(self) -> None:
        if not self._job.hang_timeout or len(self._results) < len(self._order.members):
            return
        hosts: dict[int, str] = {}
        pulses = []
        for node, report in self._results.items():
            hosts |= {pulse.rank: self._names[node] for pulse in report.workers.pulses}
            pulses += report.workers.pulses
        if hung := hung_ranks(pulses, self._job.hang_timeout):
            self._change(phase=Phase.STOP, hung=hung)
        for rank, finding in self._slow_ranks.news(pulses).items():
            say(f"Rank {rank} on {hosts[rank]} {finding}")

    def _consider_saving(self, reports: Reports, present: Reports) -> None:
        members = self._order.members
        leaving = [node for node in members if reports[node].signal]
        newcomers = [node for node in _ready(present) if node not in members]
        is_ending = any(report.workers.statuses for report in self._results.values())
        if leaving:
            if self._stopper(reports) is None:
                say(f"{self._name(leaving)} is leaving the job, which saves first.")
        elif newcomers and not is_ending and self._would_grow_with(newcomers):
            say(f"{self._name(newcomers)} is joining the job, which saves first.")
        else:
            return
        self._was_asked_to_save = True
        self._change(phase=Phase.SAVE)

    def _would_grow_with(self, newcomers: list[int]) -> bool:
        members = self._order.members
        return len(self._choose([*members, *newcomers], self._rank_counts)) > len(members)

    def _conclude(self, reports: Reports, present: Reports) -> None:
        """Every member's workers have ended, or are lost."""
        results = [self._results[node] for node in dict.fromkeys([*self._failed, *self._results])]
        status, failure = exit_status(results), first_failure(results)
        is_whole = not (self._lost or failure or self._order.hung)
        was_asked = self._was_asked_to_save or any(report.signal for report in results)
        furthest = max((report.workers.step for report in results), default=0)
        can_save = all(report.workers.can_save for report in results)
        if can_save or self._job.is_elastic:  # any other job has `max_restarts` in all
            self._restarts.note_attempt(furthest, self._now - self._started_at)
        # A script with a handler of its own may exit with 0 when it is asked to, unfinished.
        has_finished = status == 0 and can_save
        if is_whole and (has_finished or not was_asked):
            saved = "The workers were told to stop, and have saved. Start the job again to resume."
            self._end(status, saved if status == SAVED_STATUS else "")
        elif (node := self._stopper(reports)) is not None:
            signal = reports[node].signal
            if signal in NOTICES and not self._lost:
                status = status_after_notice(results, signal)
            else:
                status = 128 + signal if signal else 1
            self._end(status, self._stopped_on(node))
        elif self._lost and not self._job.is_elastic:
            self._end(1, " ".join(self._lost.values()))
        elif self._lost or was_asked:
            self._gather_again(present)  # a change of hosts is no failure of the script's
        elif not furthest and (counts := self._offered_rank_counts()):
            say(f"The config does not fit {len(self._order.members)} hosts. The job is resized.")
            self._rank_counts = counts
            self._gather_again(present)
        else:
            self._restart_after(failure, present)

    def _offered_rank_counts(self) -> set[int]:
        """Those that the workers would take in place of this one, if the hosts can make any."""
        offers = (report.workers.rank_counts for report in self._results.values())
        counts = {count for count in max(offers, key=len) if count in self._rank_counts}
        return counts if self._choose(range(len(self._slots)), counts) else set()

    def _restart_after(self, failure: Failure | None, present: Reports) -> None:
        restarts = self._restarts
        if restarts.allow(failure):
            say(f"Starting every worker again: restart {restarts.used} of {restarts.limit}.")
            self._gather_again(present)
            return
        first, message = restarts.first_failure, ""
        if restarts.limit:
            message = f"The job has failed {restarts.limit + 1} times in a row, and ends."
            if first:
                say(f"The first failure was this. {first.summary}\n{first.details}".rstrip())
        self._end(first.status if first else 1, message)

    def _gather_again(self, present: Reports) -> None:
        self._gathering_since = self._now
        self._change(phase=Phase.GATHER)
        if not self._choose(_ready(present), self._rank_counts):
            say(f"Too few hosts are left. The job waits {ARRIVAL_SECONDS} seconds for more.")

    # ---- Helpers ---------------------------------------------------------------------------------

    def _stopper(self, reports: Reports) -> int | None:
        """A host that is going, and that the job cannot do without."""
        needed = [0] if self._job.is_elastic else reports
        return next((n for n in needed if reports[n].signal or reports[n].has_left), None)

    def _stopped_on(self, node: int) -> str:
        return f"The job was stopped on {self._names[node]}."

    def _end(self, status: int, message: str) -> None:
        self._change(phase=Phase.END, status=status, message=message)

    def _change(self, **changes: Any) -> None:
        self._order = self._order.model_copy(update=changes)

    def _name(self, nodes: Iterable[int]) -> str:
        return name_hosts([self._names[node] for node in sorted(nodes)])


def _ready(present: Reports) -> list[int]:
    """The hosts that could start workers now."""
    return [node for node, each in present.items() if not (each.workers.is_running or each.signal)]


class _Restarts:
    """The count of failures in a row, with no steady progress between them."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self.first_failure: Failure | None = None
        self._furthest_step = 0

    def note_attempt(self, step: int, seconds: float) -> None:
        if step > self._furthest_step and seconds >= STEADY_SECONDS:
            self.used, self.first_failure = 0, None
        self._furthest_step = max(self._furthest_step, step)

    def allow(self, failure: Failure | None) -> bool:
        """Count a failure, and say whether the job may start again."""
        self.first_failure = self.first_failure or failure
        self.used += 1
        return self.used <= self.limit
