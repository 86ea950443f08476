"""Turn the command line into a job, and run it here or through ssh."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from anyzero.errors import AcceleratorError, LaunchError
from anyzero.hal.accelerator import get_accelerator
from anyzero.tools.launch.agent import run_node
from anyzero.tools.launch.files import environment_files, read_hostfile, travelling_variables
from anyzero.tools.launch.job import (
    ELASTIC_HOST_TIMEOUT,
    ELASTIC_RESTARTS,
    HOST_TIMEOUT,
    LOOPBACK,
    MAX_RANKS,
    SAVE_TIMEOUT,
    Hosts,
    JobSpec,
    name_hosts,
)
from anyzero.tools.launch.network import is_this_host
from anyzero.tools.launch.process import Signals, say
from anyzero.tools.launch.slots import local_slots, narrow, parse_choice
from anyzero.tools.launch.ssh import Ssh, ssh_options

DEFAULT_HOSTFILE = Path("/job/hostfile")

_SSH_LAUNCHERS = ["ssh", "pdsh"]
_MPI_LAUNCHERS = ["openmpi", "mpich", "impi", "mvapich", "slurm"]


@dataclass(frozen=True)
class LaunchRequest:
    """The arguments of `anyzero launch`, whose help says what each means."""

    script: str
    arguments: list[str] | None
    hostfile: str | None
    include: str
    exclude: str
    num_nodes: int
    num_gpus: int
    master_addr: str
    master_port: int
    max_restarts: int | None
    module: bool
    no_python: bool
    no_local_rank: bool
    no_ssh: bool
    node_rank: int
    force_multi: bool
    ssh_port: int | None
    launcher: str
    launcher_args: str
    venv_script: str | None
    bind_cores_to_rank: bool
    bind_core_list: str | None
    enable_each_rank_log: str | None
    quiet: bool
    save_pid: bool
    elastic_training: bool = False
    min_elastic_nodes: int = -1
    max_elastic_nodes: int = -1
    elastic_node_counts: str = ""
    host_timeout: float | None = None
    hang_timeout: float | None = None
    save_timeout: float = SAVE_TIMEOUT

    def run(self) -> int:
        """The job's exit status."""
        self._refuse_contradictions()
        hosts = self.choose_hosts()
        uses_ssh = not self.no_ssh and (len(hosts) > 1 or self.force_multi)
        with _pid_file() if self.save_pid else nullcontext():
            return self._run_through_ssh(hosts) if uses_ssh else self._run_here(hosts)

    def choose_hosts(self) -> Hosts:
        choice = parse_choice(self.include or self.exclude)
        hostfile = DEFAULT_HOSTFILE if self.hostfile is None else Path(self.hostfile or os.devnull)
        if hostfile.is_char_device() or (self.hostfile is None and not hostfile.exists()):
            pool, choice = local_slots(get_accelerator(), choice)
        else:
            pool = read_hostfile(hostfile)
        narrowed = narrow(pool, choice, keeps=bool(self.include))
        hosts = {name: slots for name, slots in narrowed.items() if slots}
        if not hosts:
            raise LaunchError("No slot is left to run on. Check the hostfile and --exclude.")
        if self.num_nodes > len(hosts):
            raise LaunchError(
                f"--num_nodes is {self.num_nodes}, but the only hosts are {name_hosts(hosts)}. "
                "List them all in a --hostfile."
            )
        names = list(hosts)[: self.num_nodes if self.num_nodes > 0 else None]
        if len(names) * self.num_gpus > MAX_RANKS:
            raise LaunchError(f"A job may have {MAX_RANKS:,} ranks. Give a smaller --num_gpus.")
        return {name: list(range(self.num_gpus)) or hosts[name] for name in names}

    def _refuse_contradictions(self) -> None:
        if self.include and self.exclude:
            raise LaunchError("Give --include or --exclude, but not both.")
        if (self.include or self.exclude) and max(self.num_nodes, self.num_gpus) > 0:
            raise LaunchError("--num_nodes and --num_gpus do not go with --include or --exclude.")
        if self.module and self.no_python:
            raise LaunchError("Give --module or --no_python, but not both.")
        if self.launcher.lower() not in (known := _SSH_LAUNCHERS + _MPI_LAUNCHERS):
            raise LaunchError(f"--launcher is one of {', '.join(known)}, not {self.launcher!r}.")
        limits = self.min_elastic_nodes, self.max_elastic_nodes
        if not self.elastic_training and (limits != (-1, -1) or self.elastic_node_counts):
            raise LaunchError("The flags for elastic nodes need --elastic_training.")
        for name in ("host_timeout", "hang_timeout", "save_timeout"):
            if (seconds := getattr(self, name)) is not None and not 1 <= seconds < math.inf:
                raise LaunchError(f"--{name} is in seconds, and at least 1, not {seconds:g}.")

    def _elastic_sizes(self, hosts: int) -> list[int]:
        if not self.elastic_training:
            return []
        least = 1 if self.min_elastic_nodes == -1 else self.min_elastic_nodes
        most = hosts if self.max_elastic_nodes == -1 else self.max_elastic_nodes
        if not 1 <= least <= min(most, hosts):
            raise LaunchError(
                f"--min_elastic_nodes is {least}. It must be at least 1, and at most both "
                f"--max_elastic_nodes, which is {most}, and the number of hosts, which is {hosts}."
            )
        sizes = range(least, min(most, hosts) + 1)
        if not (counts := self.elastic_node_counts):
            return list(sizes)
        if not re.fullmatch(r"[0-9]{1,5}(,[0-9]{1,5})*", counts):
            raise LaunchError(f"--elastic_node_counts takes the likes of 2,4,8, not {counts!r}.")
        if not (chosen := sorted(set(map(int, counts.split(","))).intersection(sizes))):
            raise LaunchError(f"--elastic_node_counts has no count from {least} to {sizes[-1]}.")
        return chosen

    def _run_here(self, hosts: Hosts) -> int:
        node, first = self.node_rank if self.no_ssh else 0, next(iter(hosts))
        if not 0 <= node < len(hosts):
            raise LaunchError(f"--no_ssh needs a --node_rank from 0 to {len(hosts) - 1}.")
        if not (self.no_ssh or is_this_host(first)):
            self._note(f"A job on one host runs here. To run it on {first}, add --force_multi.")
        if not self.no_ssh and (files := environment_files()):
            self._note(f"{files[-1]} is not read, because it is for hosts that ssh reaches.")
        master = LOOPBACK if len(hosts) == 1 else self.master_addr or first.rpartition("@")[2]
        job = self._job(hosts, master, not self.no_local_rank)
        status, message = run_node(job, node, Signals())
        if message:
            say(message)
        return status

    def _run_through_ssh(self, hosts: Hosts) -> int:
        is_ssh = self.launcher.lower() in _SSH_LAUNCHERS
        if not is_ssh:
            self._note(f"ssh stands in for {self.launcher}, so --launcher_args has no effect.")
        ssh = Ssh(
            ssh_options(self.ssh_port, self.launcher_args if is_ssh else ""), self.venv_script
        )
        prefixes = []
        with suppress(AcceleratorError):  # a login node may have none of the job's devices
            prefixes = get_accelerator().export_envs()
        variables = travelling_variables(prefixes)
        master = LOOPBACK if len(hosts) == 1 else self.master_addr or ssh.find_master(hosts)
        # MPI and SLURM pass no --local_rank, so a script for them may not take one.
        return ssh.run(self._job(hosts, master, is_ssh and not self.no_local_rank), variables)

    def _job(self, hosts: Hosts, master_addr: str, passes_local_rank: bool) -> JobSpec:
        python = [] if self.no_python else [sys.executable, "-u"]
        if self.module:
            python.append("-m")
        restarts, host_timeout = 0, HOST_TIMEOUT
        if self.elastic_training:
            restarts, host_timeout = ELASTIC_RESTARTS, ELASTIC_HOST_TIMEOUT
        return JobSpec(
            hosts=hosts,
            program=[*python, self.script],
            arguments=self.arguments or [],
            passes_local_rank=passes_local_rank,
            master_addr=master_addr,
            master_port=self.master_port,
            max_restarts=restarts if self.max_restarts is None else self.max_restarts,
            binds_cores=self.bind_cores_to_rank,
            core_list=self.bind_core_list,
            log_folder=self.enable_each_rank_log,
            elastic_sizes=self._elastic_sizes(len(hosts)),
            host_timeout=self.host_timeout or host_timeout,
            save_timeout=self.save_timeout,
            hang_timeout=self.hang_timeout or 0,
        )

    def _note(self, message: str) -> None:
        if not self.quiet:
            say(message)


@contextmanager
def _pid_file() -> Iterator[None]:
    path = Path(f"/tmp/{os.getpid()}.deepspeed")
    path.unlink(missing_ok=True)  # a launcher that was killed may have had the same id
    with path.open("x") as file:
        file.write(str(os.getpid()))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
