"""Translate what `mpirun` and `srun` tell a process into the variables that torch reads."""

import os
import re
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from anyzero.errors import ConfigError
from anyzero.hal.host import this_host


class _Variables(NamedTuple):
    """The names of the environment variables in which one scheduler describes a rank."""

    rank: str
    ranks: str
    local_rank: str
    local_ranks: str

    def are_set(self) -> bool:
        return os.environ.keys() >= {self.rank, self.ranks, self.local_rank}


_OPEN_MPI, _MVAPICH = (
    _Variables(f"{prefix}_RANK", f"{prefix}_SIZE", f"{prefix}_LOCAL_RANK", f"{prefix}_LOCAL_SIZE")
    for prefix in ("OMPI_COMM_WORLD", "MV2_COMM_WORLD")
)
_HYDRA = _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_SLURM = _Variables(
    "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
)
# MPI comes first, because under `mpirun` SLURM's variables describe MPI's own daemons.
_SCHEDULERS = [_OPEN_MPI, _MVAPICH, _HYDRA, _SLURM]


def integer(variable: str, default: int) -> int:
    try:
        return int(os.environ.get(variable, default))
    except ValueError:
        raise ConfigError(
            f"{variable} must be a whole number, not {os.environ[variable]!r}."
        ) from None


def adopt_scheduler_environment(needs_master: bool) -> None:
    """Set RANK and the rest, unless a launcher such as torchrun has."""
    names = next((names for names in _SCHEDULERS if names.are_set()), None)
    if names is None or os.environ.keys() >= {"RANK", "WORLD_SIZE"}:
        return
    rank, ranks, local_rank = (
        integer(name, 0) for name in (names.rank, names.ranks, names.local_rank)
    )
    is_slurm = names is _SLURM
    local_ranks = _tasks_on_this_node() if is_slurm else integer(names.local_ranks, 0)
    found: dict[str, object] = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": local_rank}
    if local_ranks:
        found |= {"LOCAL_WORLD_SIZE": local_ranks, "LOCAL_SIZE": local_ranks}
    if needs_master and "MASTER_ADDR" not in os.environ:
        is_one_host = ranks in (1, local_ranks)
        found["MASTER_ADDR"] = "127.0.0.1" if is_one_host else _first_host(is_slurm)
    os.environ.update({name: str(value) for name, value in found.items()})


def refuse_ranks_that_would_train_apart() -> None:
    for variable in (names.ranks for names in _SCHEDULERS):
        if "WORLD_SIZE" not in os.environ and integer(variable, 1) > 1:
            raise ConfigError(
                f"{variable} says that this is one of several ranks, but WORLD_SIZE is not set. "
                "Set RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR, or use `anyzero launch`."
            )


def task_has_its_own_device() -> bool:
    """Under `srun --gpus-per-task=1` every rank may see one device, and each another."""
    is_a_task = integer(_SLURM.ranks, 0) == integer("WORLD_SIZE", 1)
    return is_a_task and os.environ.get("SLURM_GPUS_PER_TASK", "").split(":")[-1] == "1"


def _tasks_on_this_node() -> int:
    """SLURM writes 4, 4, 4 and 2 as `4(x3),2`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(_SLURM.local_ranks, ""))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = integer("SLURM_NODEID", 0)
    return counts[node] if node < len(counts) else 0


def _first_host(is_slurm: bool) -> str:
    if is_slurm and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        # The first of `gpu[07-09,12],big1` is gpu07.
        return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).split(",")[0]
    if not is_slurm and find_spec("mpi4py"):
        return str(import_module("mpi4py.MPI").COMM_WORLD.bcast(this_host().name, root=0))
    raise ConfigError(
        "The ranks are on several hosts, and MASTER_ADDR does not say where they meet. Set it to "
        "rank 0's host on every rank, as `mpirun -x MASTER_ADDR=HOST` or `mpiexec -genv "
        "MASTER_ADDR HOST` does. Under MPI, installing mpi4py is enough."
    )
