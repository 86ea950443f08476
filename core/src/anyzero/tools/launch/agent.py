"""One host's part of a job, which torch's elastic agent starts, restarts and stops."""

import json
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import Popen
from typing import Any

import torch
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs, SignalException
from torch.distributed.elastic.utils.api import macros

from anyzero.comm.process_group import LAUNCHER_PORT_VARIABLE
from anyzero.hal.accelerator import get_accelerator
from anyzero.tools.launch import become_worker
from anyzero.tools.launch._torch_private import worker_processes
from anyzero.tools.launch.cores import divide_cores
from anyzero.tools.launch.job import POLL_SECONDS, STOP_SECONDS, JobSpec
from anyzero.tools.launch.network import interface_variables
from anyzero.tools.launch.process import Interrupted, interruptible, keeping_handlers, say
from anyzero.tools.launch.rendezvous import AttemptResult, JobRendezvous
from anyzero.tools.launch.slots import show_only

_ALIASES = {
    "LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "CROSS_RANK": "GROUP_RANK",
    "CROSS_SIZE": "GROUP_WORLD_SIZE",
    LAUNCHER_PORT_VARIABLE: "MASTER_PORT",
}
"""The variables that a worker gets as copies of torch's."""


def run_node(job: JobSpec, node: int) -> AttemptResult:
    """Run this host's workers until the job ends on every host."""
    cpus = _prepare_host(job, node)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    rendezvous = JobRendezvous(job, node)
    with interruptible(), rendezvous.membership():
        agent = _Agent(job, node, rendezvous, cpus)
        try:
            agent.run()
        except SignalException as error:  # it came while torch's handlers were in place
            raise Interrupted(error.sigval) from None
    assert agent.outcome
    return agent.outcome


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
    """torch's agent, made to fail, restart and succeed together with those of the other hosts.

    torch's own counts restarts for each host, ignores a failure elsewhere once its workers have
    succeeded, and never hears of another host's last failure. The methods with an underscore are
    those that `SimpleElasticAgent` documents for subclasses.
    """

    def __init__(
        self, job: JobSpec, node: int, rendezvous: JobRendezvous, cpus: list[list[int]]
    ) -> None:
        self._job, self._node, self._job_rendezvous = job, node, rendezvous
        self._has_reported = False
        self._processes: list[Popen[bytes]] = []
        self.outcome: AttemptResult | None = None
        """That of the latest attempt, once it has ended."""
        started = time.strftime("%Y%m%d%H%M%S")
        self._log_stem = str(Path(job.log_folder, f"{started}_rank")) if job.log_folder else ""
        setup = json.dumps({"cpus": cpus, "log_stem": self._log_stem, "aliases": _ALIASES})
        arguments = _literal(["-I", "-S", become_worker.__file__, setup, *job.program])
        if job.passes_local_rank:
            arguments.append(f"--local_rank={macros.local_rank}")
        spec = WorkerSpec(
            role="default",
            local_world_size=job.ranks_on(node),
            rdzv_handler=rendezvous,
            entrypoint=sys.executable,
            args=(*arguments, *_literal(job.arguments)),
            max_restarts=job.max_restarts,
            monitor_interval=POLL_SECONDS,
        )
        super().__init__(spec, _NoLogFiles(), exit_barrier_timeout=STOP_SECONDS)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        self._has_reported = False
        if (attempt := self._job_rendezvous.attempt) and self._node == 0:
            say(f"Starting every worker again: restart {attempt} of {self._job.max_restarts}.")
        with keeping_handlers():  # torch's own would end a job under nohup
            pids: dict[int, Any] = super()._start_workers(worker_group)
        self._processes = worker_processes(self)
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        # Ours are looked at last, so that one that died is named even if it came second.
        self.outcome = self._job_rendezvous.outcome()
        ranks = [worker.global_rank for worker in worker_group.workers]
        if not self._has_reported and (status := self._status_of_workers(ranks)) is not None:
            self._job_rendezvous.report(status)
            self._has_reported = True
        if self.outcome is None:
            return RunResult(WorkerState.HEALTHY)
        if self.outcome.status:
            return RunResult(WorkerState.FAILED)
        return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        try:
            with keeping_handlers():  # only a second Ctrl-C cuts the grace short
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                super()._shutdown(*args, **kwargs)
        finally:  # even a worker that is dead may have left children
            stopped, self._processes = self._processes, []  # their ids may be given out again
            for process in stopped:
                if process.poll() != 0:
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)

    def _status_of_workers(self, ranks: list[int]) -> int | None:
        """0 if all have succeeded, and `None` while that may yet happen. Failures are explained.

        torch's own check first stops the other workers, and then counts them as failures too.
        """
        codes = [process.poll() for process in self._processes]
        failures = {rank: code for rank, code in zip(ranks, codes, strict=True) if code}
        for rank, code in failures.items():
            where = f" Its output is in {self._log_stem}{rank}.log." if self._log_stem else ""
            say(f"Rank {rank} on {self._job.name_of(self._node)} {_ending(code)}{where}")
        if failures:
            worst = min(failures.values())  # a signal is more likely the cause than an effect
            return worst if worst > 0 else 128 - worst
        return None if None in codes else 0


class _NoLogFiles(LogsSpecs):
    """Log settings that write nothing. torch's default leaves a folder in /tmp for every launch."""

    root_log_dir = os.devnull

    def reify(self, envs: dict[int, dict[str, str]]) -> LogsDest:
        none = dict.fromkeys(envs, "")
        return LogsDest(stdouts=none, stderrs=none, error_files=none)


def _ending(code: int) -> str:
    if code > 0:
        return f"exited with status {code}."
    if code == -signal.SIGKILL:
        return (
            "was ended by signal 9 (SIGKILL). Most often the host ran out of memory: look for "
            "'oom' in dmesg, and check the job's memory limit."
        )
    return f"was ended by signal {-code} ({signal.strsignal(-code)})."


def _literal(arguments: list[str]) -> list[str]:
    """The agent reads each argument as a `string.Template`."""
    return [argument.replace("$", "$$") for argument in arguments]
