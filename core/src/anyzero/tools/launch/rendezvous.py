"""The rendezvous at which torch's agent meets the other hosts', through a store on the first.

torch's own rendezvous pickles its state, compares the hosts' clocks, and takes seconds for each
round. Here a thread of each launcher writes a report and reads the leader's order, as JSON.
Only that thread touches the store, whose client waits for ever on a host that has vanished.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic import rendezvous as elastic

from anyzero.errors import LaunchError
from anyzero.mesh.stopwatch import Stopwatch
from anyzero.tools.launch.job import ARRIVAL_SECONDS, POLL_SECONDS, STOP_SECONDS, JobSpec
from anyzero.tools.launch.leader import Leader
from anyzero.tools.launch.messages import Order, Phase, Report, WorkersState
from anyzero.tools.launch.network import STORE_TIMEOUT, accepts_connections, serve_store
from anyzero.tools.launch.process import Signals

_REPORTS_PER_SECOND = 2000  # of all hosts together
_FAREWELL_SECONDS = 5
_NO_REPORT = "null"


class JobRendezvous(elastic.RendezvousHandler):
    """One host's place in a job. The first host's also holds the store and the leader."""

    def __init__(self, job: JobSpec, node: int, signals: Signals) -> None:
        self._job, self._node, self._signals = job, node, signals
        self.report = Report(launcher=secrets.token_hex(8))
        self.last_order = self.started_by = Order()
        self._job_id = ""
        self._pause = min(max(POLL_SECONDS, len(job.hosts) / _REPORTS_PER_SECOND), 1)
        self._thread = threading.Thread(target=self._run, name="anyzero rendezvous", daemon=True)
        self._error: BaseException | None = None
        self._is_closed = False
        self._clock, self._rounds, self._last_round = Stopwatch(), 0, (0, 0.0)
        self._workers_store: Any = None

    # ---- On the agent's thread -------------------------------------------------------------------

    @contextmanager
    def membership(self) -> Iterator[None]:
        """This host's time in the job. However it ends, the other hosts are told."""
        self._thread.start()
        try:
            yield
        finally:
            self.report = self.report.model_copy(update={"has_left": True})
            # The first host leaves last, because the others still read its store.
            waited, patience = Stopwatch(), _FAREWELL_SECONDS if self._node else STOP_SECONDS
            while self._thread.is_alive() and waited.seconds() < patience:
                self._thread.join(POLL_SECONDS)
                if self._signals.are_urgent:
                    patience = min(patience, 1)
            self._is_closed = True
            self._thread.join(2 * POLL_SECONDS)

    def next_rendezvous(self) -> elastic.RendezvousInfo:
        """Wait for an attempt that this host is a member of."""
        while not self._signals.first and (order := self.order()).phase is not Phase.END:
            is_member = order.members.get(self._node) == self.report.launcher
            if is_member and order.attempt > self.report.attempt:
                self.started_by, running = order, WorkersState(is_running=True)
                update = {"attempt": order.attempt, "workers": running}
                self.report = self.report.model_copy(update=update)
                place = elastic.RendezvousStoreInfo(self._job.master_addr, order.port)
                rank, size = list(order.members).index(self._node), len(order.members)
                unused = dist.HashStore()  # type: ignore[attr-defined]
                return elastic.RendezvousInfo(unused, rank, size, place)
            time.sleep(POLL_SECONDS / 2)
        while self._node == 0 and self.last_order.phase is not Phase.END:
            if self._signals.are_urgent or self._error:
                break
            time.sleep(POLL_SECONDS)  # other hosts' workers may still be saving
        raise elastic.RendezvousGracefulExitError

    def order(self) -> Order:
        """The latest. It raises if this host has lost touch with the job."""
        if self.last_order.phase is not Phase.END:
            if self._error:
                raise self._error
            now = self._clock.seconds()
            if self._last_round[0] != self._rounds or not self._rounds:
                self._last_round = self._rounds, now
            elif self._node and now - self._last_round[1] > self._job.host_timeout:
                raise self._lost_contact()
        return self.last_order

    def tell(self, workers: WorkersState) -> None:
        self.report = self.report.model_copy(update={"workers": workers})

    def num_nodes_waiting(self) -> int:
        """The agent goes back to the rendezvous if any is. This host is, once its workers end."""
        return int(not self.report.workers.is_running)

    @property
    def use_agent_store(self) -> bool:
        return True

    def shutdown(self) -> bool:
        """Only some versions of the agent call this, so `membership` does the work."""
        return True

    def is_closed(self) -> bool:
        return self._is_closed

    def set_closed(self) -> None:
        self._is_closed = True

    def get_backend(self) -> str:
        return "anyzero"

    def get_run_id(self) -> str:
        return self._job_id

    # ---- On the rendezvous's own thread ----------------------------------------------------------

    def _run(self) -> None:
        try:
            if self._node == 0:
                self._lead()
            else:
                self._follow()
        except dist.DistError:
            self._error = self._lost_contact()
        except ValueError:
            self._error = LaunchError(
                f"Another program has written to the job's store at {self._job.meeting_place}. "
                "Use another --master_port."
            )
        except BaseException as error:
            self._error = error

    def _lead(self) -> None:
        job, clock = self._job, Stopwatch()
        store = _prefixed(serve_store(job.master_addr, job.master_port))
        leader, self._job_id = Leader(job, self._serve_workers), secrets.token_hex(8)
        keys = [f"reports/{node}" for node in range(1, len(job.hosts))]
        for key in keys:
            store.set(key, _NO_REPORT)
        store.set("order", self.last_order.model_dump_json())
        store.set("job", json.dumps({"id": self._job_id, "shape": self._shape()}))
        while not self._is_closed:
            reports = {0: self._next_report()}
            for node, text in enumerate(store.multi_get(keys) if keys else [], start=1):
                if text.decode() != _NO_REPORT:
                    reports[node] = Report.model_validate_json(text)
            if (order := leader.decide(reports, clock.seconds())) != self.last_order:
                store.set("order", order.model_dump_json())
                self.last_order = order
            if order.phase is Phase.END and not order.present:
                return
            self._rounds += 1
            time.sleep(self._pause)

    def _serve_workers(self, attempt: int) -> int:
        """The port of a store in which no earlier attempt's workers have left their addresses."""
        if attempt == 0:
            return self._job.master_port
        self._workers_store = serve_store(self._job.master_addr, 0)
        return int(self._workers_store.port)

    def _follow(self) -> None:
        if (store := self._connect()) is None:
            return
        key, written = f"reports/{self._node}", self._await_vacancy(store)
        while written is not None and not self._is_closed:
            report = self._next_report()
            text = report.model_dump_json()
            if (written := store.compare_set(key, written, text).decode()) != text:
                raise self._place_is_taken()
            if report.has_left:
                return
            self.last_order = Order.model_validate_json(store.get("order"))
            self._rounds += 1
            time.sleep(self._pause)

    def _connect(self) -> Any:
        job = self._job
        master = job.master_addr, job.master_port
        if not self._comes_true(lambda: accepts_connections(*master), ARRIVAL_SECONDS):
            raise LaunchError(
                f"{job.name_of(self._node)} could not reach {job.meeting_place} in "
                f"{ARRIVAL_SECONDS} seconds. Check --master_addr and any firewall."
            )
        if self.report.has_left:
            return None
        store = _prefixed(dist.TCPStore(*master, timeout=STORE_TIMEOUT))  # type: ignore[attr-defined]
        theirs = json.loads(store.get("job"))
        if theirs["shape"] != self._shape():
            raise LaunchError(
                f"The job at {job.meeting_place} has other hosts, slots, restarts, elastic nodes "
                "or timeouts. Give every host the same, or use another --master_port."
            )
        self._job_id = theirs["id"]
        return store

    def _await_vacancy(self, store: Any) -> str | None:
        """The last report of this host's earlier launcher, once the leader has given it up."""
        key = f"reports/{self._node}"
        earlier: str = store.get(key).decode()
        while not self.report.has_left:
            order = Order.model_validate_json(store.get("order"))
            if (latest := store.get(key).decode()) != earlier and not _has_left(latest):
                raise self._place_is_taken()
            if self._node not in order.present:
                return str(latest)
            self._rounds += 1
            time.sleep(self._pause)
        return None

    def _next_report(self) -> Report:
        report = self.report  # before the signal, which is then never missing from what it caused
        return report.model_copy(update={"beat": self._rounds, "signal": self._signals.first})

    def _comes_true(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (self.report.has_left or condition()):
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _shape(self) -> list[object]:
        job = self._job
        slots = list(map(len, job.hosts.values()))
        return [slots, job.max_restarts, job.elastic_sizes, job.host_timeout, job.hang_timeout]

    def _lost_contact(self) -> LaunchError:
        return LaunchError(
            f"Lost contact with the job's first host, {self._job.meeting_place}, which holds the "
            "rendezvous. Start the job again, with a working host first, to resume."
        )

    def _place_is_taken(self) -> LaunchError:
        return LaunchError(
            f"The job at {self._job.meeting_place} already has a node {self._node}. Give every "
            "host its own --node_rank, or use another --master_port."
        )


def _prefixed(store: Any) -> Any:
    return dist.PrefixStore("anyzero/launch", store)  # type: ignore[attr-defined]


def _has_left(report: str) -> bool:
    return Report.model_validate_json(report).has_left
