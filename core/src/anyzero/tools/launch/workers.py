"""One host's workers, which torch's elastic launcher starts and stops."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs, start_processes

from anyzero.comm.process_group import LAUNCHER_PORT_VARIABLE
from anyzero.hal.accelerator import get_accelerator
from anyzero.tools.launch import become_worker
from anyzero.tools.launch.cores import divide_cores
from anyzero.tools.launch.devices import show_only
from anyzero.tools.launch.job import GRACE_SECONDS, Job
from anyzero.tools.launch.network import interface_variables
from anyzero.tools.launch.notices import say
from anyzero.tools.launch.signals import keeping_handlers


class Workers:
    def __init__(self, job: Job, node: int) -> None:
        """Checks what this host is asked for, and leaves its variables in this process."""
        self._job, self._node, self._ranks = job, node, job.ranks_of(node)
        self._host, count = job.name_of(node), len(self._ranks)
        self._processes: list[Any] = []
        self._cores = divide_cores(count, job.core_list) if job.binds_cores else [[]] * count
        self._started = time.strftime("%Y%m%d%H%M%S")
        if job.log_folder:
            Path(job.log_folder).mkdir(parents=True, exist_ok=True)
        show_only(get_accelerator(), self._host, job.hosts[self._host], os.environ)
        threads = str(max(1, torch.get_num_threads() // count))
        defaults = {"OMP_NUM_THREADS": threads, **interface_variables(job.master_addr)}
        os.environ.update(defaults | dict(os.environ))

    @contextmanager
    def running(self, attempt: int, port: int) -> Iterator[None]:
        local_ranks = range(len(self._ranks))
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
        with keeping_handlers():  # torch's own would end a job under nohup
            context: Any = start_processes(
                name="worker",
                entrypoint=sys.executable,
                args={local: self._arguments(local) for local in local_ranks},
                envs={local: self._variables(local, attempt, port) for local in local_ranks},
                logs_specs=_NoLogFiles(),
            )
        self._processes = [context.subprocess_handlers[local].proc for local in local_ranks]
        try:
            yield
        finally:
            self._stop(context)

    def status(self) -> int | None:
        """0 if all have succeeded, and `None` while that may yet happen. Failures are explained."""
        codes = [process.poll() for process in self._processes]
        failures = {rank: code for rank, code in zip(self._ranks, codes, strict=True) if code}
        for rank, code in failures.items():
            where = f" Its output is in {self._log(rank)}." if self._job.log_folder else ""
            say(f"Rank {rank} on {self._host} {_ending(code)}{where}")
        if failures:
            worst: int = min(failures.values())  # a signal is more likely the cause than an effect
            return worst if worst > 0 else 128 - worst
        return None if None in codes else 0

    def _stop(self, context: Any) -> None:
        try:
            with keeping_handlers():  # only a second Ctrl-C cuts the grace short
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                context.close(signal.SIGTERM, GRACE_SECONDS)
        finally:  # even a worker that is dead may have left children
            for process in (process for process in self._processes if process.poll() != 0):
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _arguments(self, local: int) -> tuple[str, ...]:
        job, cpus = self._job, ",".join(str(cpu) for core in self._cores[local] for cpu in core)
        setup = ["-I", "-S", become_worker.__file__, cpus, self._log(self._ranks[local])]
        local_rank = [f"--local_rank={local}"] if job.passes_local_rank else []
        return (*setup, *job.program, *local_rank, *job.arguments)

    def _variables(self, local: int, attempt: int, port: int) -> dict[str, str]:
        job = self._job
        variables = {
            **dict.fromkeys(["RANK", "ROLE_RANK"], self._ranks[local]),
            **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], sum(map(len, job.hosts.values()))),
            **dict.fromkeys(["LOCAL_WORLD_SIZE", "LOCAL_SIZE"], len(self._ranks)),
            **dict.fromkeys(["GROUP_RANK", "CROSS_RANK"], self._node),
            **dict.fromkeys(["GROUP_WORLD_SIZE", "CROSS_SIZE"], len(job.hosts)),
            **dict.fromkeys(["MASTER_PORT", LAUNCHER_PORT_VARIABLE], port),
            "LOCAL_RANK": local,
            "MASTER_ADDR": job.master_addr,
            "TORCHELASTIC_RUN_ID": "anyzero",
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RESTART_COUNT": attempt,
            "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        }
        if self._cores[local]:
            variables["OMP_NUM_THREADS"] = len(self._cores[local])
        return {name: str(value) for name, value in variables.items()}

    def _log(self, rank: int) -> str:
        folder = self._job.log_folder
        return str(Path(folder, f"{self._started}_rank{rank}.log")) if folder else ""


class _NoLogFiles(LogsSpecs):
    """torch's default leaves a folder in /tmp for every launch."""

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
