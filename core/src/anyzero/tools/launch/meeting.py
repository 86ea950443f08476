"""How the hosts of a job agree to start, restart and stop: through a store on the first."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from anyzero.errors import LaunchError
from anyzero.tools.launch.job import STOP_SECONDS, Job
from anyzero.tools.launch.network import STORE_TIMEOUT, accepts_connections, serve_store

POLL_SECONDS = 0.1
ARRIVAL_SECONDS = 600
SILENCE_SECONDS = 120


class Meeting:
    def __init__(self, job: Job, node: int) -> None:
        self._job, self._node = job, node
        self._where = f"{job.master_addr}, port {job.master_port}"
        self._attempt = 0
        self._workers_store: Any = None
        self._pulses: list[int] = []
        self._next_roll_call = 0.0
        store = serve_store(job.master_addr, job.master_port) if node == 0 else self._connect()
        self._store = dist.PrefixStore("anyzero/launch", store)  # type: ignore[attr-defined]
        with self._contact():
            self._introduce()

    def begin(self, attempt: int) -> int:
        """Wait until no host has workers left, and return the port where the new ones meet."""
        self._attempt, self._pulses, self._next_roll_call = attempt, [-1] * len(self._job.hosts), 0
        with self._contact():
            if self._node == 0:
                # Workers that start again must not find the addresses of those before them.
                self._workers_store = serve_store(self._job.master_addr, 0) if attempt else None
                port = self._workers_store.port if attempt else self._job.master_port
                self._store.set(f"{attempt}/port", str(port))
            self._store.set(f"{attempt}/ready/{self._node}", "")
            if not _comes_true(lambda: not self._absent(), ARRIVAL_SECONDS):
                raise LaunchError(
                    f"{', '.join(self._absent())} did not come to {self._where} in "
                    f"{ARRIVAL_SECONDS} seconds. Check --master_addr and any firewall."
                )
            return int(self._store.get(f"{attempt}/port"))

    def report(self, status: int) -> None:
        """Say how this host's workers ended. The first failure stands for the attempt."""
        with self._contact():
            if status:
                self._store.compare_set(f"{self._attempt}/failure", "", f"{self._node} {status}")
            else:
                self._store.add(f"{self._attempt}/successes", 1)

    def outcome(self) -> tuple[int, int] | None:
        """The host that failed first and its status, which is 0 if none did. `None` until then."""
        with self._contact():
            self._require_that_none_quit()
            self._require_that_all_live()
            if self._store.check([key := f"{self._attempt}/failure"]):
                node, status = map(int, self._store.get(key).split())
                return node, status
            successes = self._store.add(f"{self._attempt}/successes", 0)
            return (self._node, 0) if successes == len(self._job.hosts) else None

    def quit(self) -> None:
        """End the job on every host, with no restart."""
        with suppress(RuntimeError):
            self._store.compare_set("quitter", "", self._job.name_of(self._node))

    def leave(self) -> None:
        """The first host leaves last, because the others still read its store."""
        with suppress(RuntimeError):
            self._store.add("departures", 1)
            if self._node == 0:
                count, hosts = self._store.add, len(self._job.hosts)
                _comes_true(lambda: count("departures", 0) == hosts, STOP_SECONDS)

    def _connect(self) -> Any:
        master = self._job.master_addr, self._job.master_port
        if not _comes_true(lambda: accepts_connections(*master), ARRIVAL_SECONDS):
            raise LaunchError(
                f"{self._job.name_of(self._node)} could not reach {self._where} in "
                f"{ARRIVAL_SECONDS} seconds. Check --master_addr and any firewall."
            )
        with self._contact():
            return dist.TCPStore(*master, timeout=STORE_TIMEOUT)  # type: ignore[attr-defined]

    def _introduce(self) -> None:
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

    def _absent(self) -> list[str]:
        self._require_that_none_quit()
        keys = {f"{self._attempt}/ready/{n}": name for n, name in enumerate(self._job.hosts)}
        if self._store.check(list(keys)):
            return []
        return [name for key, name in keys.items() if not self._store.check([key])]

    def _require_that_none_quit(self) -> None:
        if self._store.check(["quitter"]):
            raise LaunchError(f"The job was stopped on {self._store.get('quitter').decode()}.")

    def _require_that_all_live(self) -> None:
        """A host that lost power says nothing, and the others would wait for it for ever."""
        self._store.add(f"pulse/{self._node}", 1)
        if self._node != 0 or time.monotonic() < self._next_roll_call:
            return
        pulses = [self._store.add(f"pulse/{node}", 0) for node in range(len(self._pulses))]
        for name, before, now in zip(self._job.hosts, self._pulses, pulses, strict=True):
            if now == before:
                raise LaunchError(f"{name} has been silent for {SILENCE_SECONDS} seconds.")
        self._pulses, self._next_roll_call = pulses, time.monotonic() + SILENCE_SECONDS

    @contextmanager
    def _contact(self) -> Iterator[None]:
        try:
            yield
        except LaunchError:
            raise
        except RuntimeError:
            raise LaunchError(f"Lost contact with the job's first host, {self._where}.") from None


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True
