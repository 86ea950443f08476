"""One host's part of a job, which torch's elastic agent starts, restarts and stops."""

import json
import logging
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs
from torch.distributed.elastic.utils.api import macros

from anyzero import _launcher_link
from anyzero.comm.process_group import LAUNCHER_PORT_VARIABLE
from anyzero.hal.accelerator import get_accelerator
from anyzero.tools.launch import become_worker
from anyzero.tools.launch._torch_private import passing_signals_to, worker_processes
from anyzero.tools.launch.cores import divide_cores
from anyzero.tools.launch.job import GRACE_SECONDS, POLL_SECONDS, JobSpec
from anyzero.tools.launch.job_folder import job_folder
from anyzero.tools.launch.messages import Phase, status_after_notice
from anyzero.tools.launch.network import interface_variables
from anyzero.tools.launch.process import Signals, keeping_handlers
from anyzero.tools.launch.rendezvous import JobRendezvous
from anyzero.tools.launch.slots import show_only
from anyzero.tools.launch.workers import WorkerProcess, Workers

_ALIASES = {
    "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "CROSS_RANK": "GROUP_RANK",
    "CROSS_SIZE": "GROUP_WORLD_SIZE",
    LAUNCHER_PORT_VARIABLE: "MASTER_PORT",
}
"""The variables that a worker gets as copies of torch's."""


class Ending(NamedTuple):
    """How the job ended for one host."""

    status: int
    message: str = ""


def run_node(job: JobSpec, node: int, signals: Signals) -> Ending:
    """Run this host's workers until the job ends, or a signal takes this host out of it."""
    cpus = _prepare_host(job, node)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    rendezvous = JobRendezvous(job, node, signals)
    with signals.listening(), job_folder() as folder, rendezvous.membership():
        agent = _Agent(job, node, rendezvous, signals, cpus, folder)
        agent.run()
    order, report = rendezvous.last_order, rendezvous.report
    if signals.first and (signals.are_urgent or not signals.are_notice):
        return Ending(signals.status)
    if order.phase is Phase.END:
        return Ending(order.status, "" if signals.first else order.message)
    if agent.was_running_at_signal:
        return Ending(status_after_notice([report], signals.first))
    return Ending(signals.status)


def _prepare_host(job: JobSpec, node: int) -> list[list[int]]:
    """Check what this host is asked for, and set the variables that its workers inherit.

    Returns the CPUs to which each local rank is bound, if it is.
    """
    host, ranks = job.name_of(node), job.ranks_on(node)
    shares = divide_cores(ranks, job.core_list) if job.binds_cores else [[] for _ in range(ranks)]
    if job.log_folder:
        Path(job.log_folder).mkdir(parents=True, exist_ok=True)
    show_only(get_accelerator(), host, job.hosts[host], os.environ)
    threads = str(max(1, torch.get_num_threads() // ranks))
    defaults = {"OMP_NUM_THREADS": threads, **interface_variables(job.master_addr)}
    os.environ.update(defaults | dict(os.environ))
    if job.binds_cores:
        os.environ["OMP_NUM_THREADS"] = str(len(shares[0]))
    return [[cpu for core in share for cpu in core] for share in shares]


class _Agent(LocalElasticAgent):
    """torch's agent, made to follow the leader's orders, so that all hosts act as one.

    torch's own counts restarts for each host, ignores a failure elsewhere once its workers have
    succeeded, and stops workers for a new host with no time to save. Here every attempt ends as a
    change of membership, and the next rendezvous either starts another or ends the job.
    """

    def __init__(
        self,
        job: JobSpec,
        node: int,
        rendezvous: JobRendezvous,
        signals: Signals,
        cpus: list[list[int]],
        folder: Path,
    ) -> None:
        self._job, self._node, self._job_rendezvous = job, node, rendezvous
        self._signals, self._cpus, self._folder = signals, cpus, folder
        self._workers: Workers | None = None
        self.was_running_at_signal = False
        started = time.strftime("%Y%m%d%H%M%S")
        self._log_stem = str(Path(job.log_folder, f"{started}_rank")) if job.log_folder else ""
        spec = WorkerSpec(
            role="default",
            local_world_size=job.ranks_on(node),
            rdzv_handler=rendezvous,
            entrypoint=sys.executable,
            max_restarts=job.max_restarts,
            monitor_interval=POLL_SECONDS,
        )
        super().__init__(spec, _NoLogFiles())

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        """torch's way waits for every host, and is deaf to signals and to a host's loss."""
        counts = list(map(len, self._job.hosts.values()))
        members = [counts[node] for node in self._job_rendezvous.started_by.members]
        first, size = sum(members[:group_rank]), sum(members)
        return [
            Worker(local, first + local, first + local, size, size)
            for local in range(spec.local_world_size)
        ]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        ranks = [worker.global_rank for worker in worker_group.workers]
        folders = [self._folder / "workers" / str(local) for local in range(len(ranks))]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            for file in folder.iterdir():
                file.unlink()
        worker_group.spec.args = self._arguments(folders)
        with keeping_handlers() as ours, passing_signals_to(ours):
            pids: dict[int, Any] = super()._start_workers(worker_group)
        started = list(map(WorkerProcess, ranks, worker_processes(self), folders))
        self._workers = Workers(self._job, self._node, started, self._log_stem)
        return pids

    def _arguments(self, folders: list[Path]) -> tuple[str, ...]:
        job, rendezvous = self._job, self._job_rendezvous
        shared = {
            "TORCHELASTIC_RESTART_COUNT": str(rendezvous.started_by.attempt),
            _launcher_link.JOB_ID_VARIABLE: rendezvous.get_run_id(),
            _launcher_link.JOB_FOLDER_VARIABLE: str(self._folder),
            _launcher_link.WATCH_VARIABLE: "1" if job.hang_timeout else "",
            _launcher_link.MOST_RANKS_VARIABLE: str(job.most_ranks) if job.is_elastic else "",
        }
        setup = {
            "cpus": self._cpus,
            "log_stem": self._log_stem,
            "aliases": _ALIASES,
            "variables": [
                shared | {_launcher_link.WORKER_FOLDER_VARIABLE: str(f)} for f in folders
            ],
        }
        arguments = _literal(["-I", "-S", become_worker.__file__, json.dumps(setup), *job.program])
        if job.passes_local_rank:
            arguments.append(f"--local_rank={macros.local_rank}")
        return (*arguments, *_literal(job.arguments))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        workers, signals, rendezvous = self._workers, self._signals, self._job_rendezvous
        assert workers
        order = rendezvous.order()
        # Ours are looked at after the order, so that one that died is named even if it came second.
        workers.look()
        is_current = order.attempt == rendezvous.started_by.attempt
        if signals.first:
            self.was_running_at_signal = True
        if signals.are_urgent:
            workers.kill()
        elif not is_current or order.phase not in (Phase.RUN, Phase.SAVE):
            workers.kill_hung(order.hung if is_current else {})
            workers.stop()
        elif signals.are_notice:
            workers.ask_to_save(signals.first, self._job.save_timeout)
        elif signals.first:
            workers.ask_to_save(signal.SIGTERM, GRACE_SECONDS)
        elif order.phase is Phase.SAVE:
            workers.ask_to_save(signal.SIGTERM)
        rendezvous.tell(workers.state())
        return RunResult(WorkerState.HEALTHY)

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close(lambda: self._signals.are_urgent)
        super()._shutdown(*args, **kwargs)


class _NoLogFiles(LogsSpecs):
    """Log settings that write nothing. torch's default leaves a folder in /tmp for every launch."""

    root_log_dir = os.devnull

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        none = dict.fromkeys(envs, "")
        return LogsDest(stdouts=none, stderrs=none, error_files=none)


def _literal(arguments: list[str]) -> list[str]:
    """The agent reads each argument as a `string.Template`."""
    return [argument.replace("$", "$$") for argument in arguments]
