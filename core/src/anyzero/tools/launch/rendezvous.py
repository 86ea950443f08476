"""torch's rendezvous for the hosts of one job, through a store on the first.

torch gathers the hosts before each attempt, ranks them and keeps their heartbeats. This adds what
it leaves out: an empty store for each attempt's workers, one outcome of an attempt for all hosts,
and errors that name a host.
"""

import json
import logging
import os
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.elastic import rendezvous as elastic
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from anyzero.errors import LaunchError
from anyzero.mesh.stopwatch import Stopwatch
from anyzero.tools.launch._torch_private import last_heartbeats, set_heartbeats
from anyzero.tools.launch.job import POLL_SECONDS, STOP_SECONDS, JobSpec
from anyzero.tools.launch.network import STORE_TIMEOUT, accepts_connections, serve_store

ARRIVAL_SECONDS = 600
SILENCE_SECONDS = 120

_HEARTBEATS_PER_SILENCE = 24
_NEVER = 10**9
_RUN_ID = "anyzero"


class AttemptResult(NamedTuple):
    """How an attempt ended."""

    node: int
    """The host that failed first, if one did."""
    status: int


class JobRendezvous(elastic.RendezvousHandler):
    """One host's handle on the rendezvous of a job whose hosts are fixed.

    An attempt is one run of all the workers, from a rendezvous until they succeed or one fails.
    """

    def __init__(self, job: JobSpec, node: int) -> None:
        self._job, self._node = job, node
        self._where = f"{job.master_addr}, port {job.master_port}"
        # torch ranks the nodes by sorting their addresses, so these stand for the hostfile's order.
        self._addresses = [f"node-{index:06}" for index in range(len(job.hosts))]
        self.attempt = -1
        """The number of the latest attempt, from 0."""
        self._attempt_store: Any = None
        self._workers_store: Any = None
        store = serve_store(job.master_addr, job.master_port) if node == 0 else self._connect()
        self._store = dist.PrefixStore("anyzero/launch", store)  # type: ignore[attr-defined]
        with self._explaining_lost_contact():
            self._require_the_same_job()
            self._backend = _WatchedBackend(self._store, self._addresses[node])
        self._handler = self._new_handler()

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> elastic.RendezvousInfo:
        """Wait until no host has workers left, and say where the new ones meet."""
        try:
            met = self._handler.next_rendezvous()
        except elastic.RendezvousTimeoutError:
            raise LaunchError(
                f"{self._absent_hosts() or 'A host'} did not come to {self._where} in "
                f"{ARRIVAL_SECONDS} seconds. Check --master_addr and any firewall."
            ) from None
        except elastic.RendezvousClosedError:
            self._require_that_none_stopped()
            raise LaunchError(f"The job at {self._where} has ended.") from None
        except elastic.RendezvousStateError as error:
            raise LaunchError(
                f"Another program has written to the job's store at {self._where}: {error} "
                "Use another --master_port."
            ) from None
        self.attempt += 1
        self._attempt_store = met.store
        if self._node == 0:
            met.store.set("port", str(self._serve_workers()))
        # The agent's own wait for the other hosts, which comes next, is deaf to signals.
        met.store.add("arrivals", 1)
        while met.store.add("arrivals", 0) < len(self._job.hosts):
            self._require_that_none_stopped()
            _require_none_silent(self._absent_hosts())
            time.sleep(POLL_SECONDS)
        workers = elastic.RendezvousStoreInfo(self._job.master_addr, int(met.store.get("port")))
        return elastic.RendezvousInfo(met.store, met.rank, met.world_size, workers)

    def report(self, status: int) -> None:
        """Say how this host's workers ended. The first failure stands for the attempt."""
        if status:
            self._attempt_store.compare_set("failure", "", f"{self._node} {status}")
        else:
            self._attempt_store.add("successes", 1)

    def outcome(self) -> AttemptResult | None:
        """`None` until one host has failed or all have succeeded. Raises if a host is gone."""
        self._require_that_none_stopped()
        absent = self._absent_hosts()  # read first: a host also leaves after a failure, to restart
        if self._attempt_store.check(["failure"]):
            return AttemptResult(*map(int, self._attempt_store.get("failure").split()))
        if self._attempt_store.add("successes", 0) == len(self._job.hosts):
            return AttemptResult(self._node, 0)
        _require_none_silent(absent)
        return None

    @contextmanager
    def membership(self) -> Iterator[None]:
        """This host's time in the job. If it ends in an error, the job ends on every host."""
        with self._explaining_lost_contact():
            try:
                yield
            except (dist.DistError, elastic.RendezvousConnectionError):
                raise  # a store that is gone cannot be told
            except BaseException:
                with suppress(RuntimeError):
                    self._store.compare_set("stopped on", "", self._job.name_of(self._node))
                    self._handler.shutdown()
                raise
        with suppress(RuntimeError):
            self._handler.shutdown()
            self._store.add("departures", 1)
            if self._node == 0:  # it leaves last, because the others still read its store
                count, hosts = self._store.add, len(self._job.hosts)
                _comes_true(lambda: count("departures", 0) == hosts, STOP_SECONDS)

    def num_nodes_waiting(self) -> int:
        """No host joins a running job. One that waits has failed, which `outcome` tells."""
        return 0

    def shutdown(self) -> bool:
        """Only some versions of the agent call this, so `membership` does the work."""
        return True

    def is_closed(self) -> bool:
        return self._handler.is_closed()

    def set_closed(self) -> None:
        self._handler.set_closed()

    def get_backend(self) -> str:
        return self._handler.get_backend()

    def get_run_id(self) -> str:
        return self._handler.get_run_id()

    def _new_handler(self) -> dynamic_rendezvous.DynamicRendezvousHandler:
        # The store that torch would serve the workers listens on every interface, and keeps its
        # keys through a restart.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        logging.getLogger(dynamic_rendezvous.__name__).setLevel(logging.ERROR)
        handler: dynamic_rendezvous.DynamicRendezvousHandler
        handler = dynamic_rendezvous.DynamicRendezvousHandler.from_backend(
            _RUN_ID,
            self._store,
            self._backend,
            min_nodes=len(self._job.hosts),
            max_nodes=len(self._job.hosts),
            local_addr=self._addresses[self._node],
            timeout=dynamic_rendezvous.RendezvousTimeout(join=timedelta(seconds=ARRIVAL_SECONDS)),
        )
        interval = timedelta(seconds=SILENCE_SECONDS / _HEARTBEATS_PER_SILENCE)
        # torch would drop a node by the time on its heartbeat, and so one whose clock is behind.
        set_heartbeats(handler, interval, missed=_NEVER)
        return handler

    def _serve_workers(self) -> int:
        """The port of a store in which no earlier attempt's workers have left their addresses."""
        if self.attempt == 0:
            return self._job.master_port
        self._workers_store = serve_store(self._job.master_addr, 0)
        return int(self._workers_store.port)

    def _connect(self) -> Any:
        master = self._job.master_addr, self._job.master_port
        if not _comes_true(lambda: accepts_connections(*master), ARRIVAL_SECONDS):
            raise LaunchError(
                f"{self._job.name_of(self._node)} could not reach {self._where} in "
                f"{ARRIVAL_SECONDS} seconds. Check --master_addr and any firewall."
            )
        with self._explaining_lost_contact():
            return dist.TCPStore(*master, timeout=STORE_TIMEOUT)  # type: ignore[attr-defined]

    def _require_the_same_job(self) -> None:
        shape = json.dumps([list(map(len, self._job.hosts.values())), self._job.max_restarts])
        if self._node == 0:
            self._store.set("shape", shape)
        if self._store.get("shape").decode() != shape:
            problem = "has other hosts, slots or --max_restarts. Give every host the same"
        elif self._store.add(f"claims/{self._node}", 1) > 1:
            problem = f"already has a node {self._node}. Give every host its own --node_rank"
        else:
            return
        raise LaunchError(f"The job at {self._where} {problem}, or use another --master_port.")

    def _require_that_none_stopped(self) -> None:
        if self._store.check(["stopped on"]):
            raise LaunchError(f"The job was stopped on {self._store.get('stopped on').decode()}.")

    def _absent_hosts(self) -> str:
        """The names of the other hosts that are not in the rendezvous, or have fallen silent."""
        missed = self._backend.missed
        present = {address for address in missed if missed[address] < _HEARTBEATS_PER_SILENCE}
        present.add(self._addresses[self._node])
        hosts = zip(self._job.hosts, self._addresses, strict=True)
        return ", ".join(name for name, address in hosts if address not in present)

    @contextmanager
    def _explaining_lost_contact(self) -> Iterator[None]:
        try:
            yield
        except (dist.DistError, elastic.RendezvousConnectionError):
            raise LaunchError(f"Lost contact with the job's first host, {self._where}.") from None


class _WatchedBackend(C10dRendezvousBackend):
    """torch's keeper of the rendezvous's state, which also looks at each state that it reads.

    It refuses a state that would run code when torch unpickles it, since whoever reaches the port
    can write one. And it counts the heartbeats that each node has missed.
    """

    def __init__(self, store: Any, own_address: str) -> None:
        super().__init__(store, _RUN_ID)
        self._own_address = own_address
        self._heartbeats: dict[str, datetime] = {}
        self.missed: dict[str, int] = {}
        """For each node in the rendezvous, how many heartbeats we have sent since its last."""

    def get_state(self) -> Any:
        return self._watch(super().get_state())

    def set_state(self, state: bytes, token: Any = None) -> Any:
        return self._watch(super().set_state(state, token))

    def _watch(self, answer: Any) -> Any:
        if answer is None:
            return None
        try:
            heartbeats = last_heartbeats(answer[0])
        except pickle.UnpicklingError as error:
            raise elastic.RendezvousStateError(str(error)) from None
        new = {node for node, sent in heartbeats.items() if sent != self._heartbeats.get(node)}
        own = int(self._own_address in new)
        self.missed = {node: 0 if node in new else self.missed[node] + own for node in heartbeats}
        self._heartbeats = heartbeats
        return answer


def _require_none_silent(absent_hosts: str) -> None:
    if absent_hosts:
        raise LaunchError(f"{absent_hosts} has been silent for {SILENCE_SECONDS} seconds.")


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    waited = Stopwatch()
    while not condition():
        if waited.seconds() > seconds:
            return False
        time.sleep(POLL_SECONDS)
    return True
