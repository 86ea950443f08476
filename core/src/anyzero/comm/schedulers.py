"""Translate what MPI's launchers and `srun` tell a process into the variables that torch reads."""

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
_CRAY = _Variables("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")
# MPI comes first, because under `mpirun` SLURM's variables describe MPI's own daemons. Cray's
# come last, because its `srun` sets them too.
_SCHEDULERS = [_OPEN_MPI, _MVAPICH, _HYDRA, _SLURM, _CRAY]

# Launchers that give only part of the picture. In a lone process a rank is 0, and a size is 1.
_MPI_RANKS = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID")
_RANKS = (*_MPI_RANKS, "PMI_ID", "ALPS_APP_PE", "FLUX_TASK_RANK", "MP_CHILD", "MPIRUN_RANK")
_SIZES = (*(names.ranks for names in _SCHEDULERS), "PALS_LOCAL_SIZE", "FLUX_JOB_SIZE", "MP_PROCS")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class _Place(NamedTuple):
    """A process's place in its job. `local_ranks` is 0 if it is not known."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def integer(variable: str, default: int) -> int:
    try:
        return int(os.environ.get(variable, default))
    except ValueError:
        raise ConfigError(
            f"{variable} must be a whole number, not {os.environ[variable]!r}."
        ) from None


def adopt_scheduler_environment(needs_master: bool) -> None:
    """Set RANK and the rest, unless a launcher such as torchrun has."""
    has_others = _sign_of_other_ranks() is not None
    schedulers = [names for names in _SCHEDULERS if names.are_set()]
    if has_others and _SLURM in schedulers and integer(_SLURM.ranks, 0) == 1:
        schedulers.remove(_SLURM)  # its one task has run a launcher that started several
    names = next(iter(schedulers), None)
    if os.environ.keys() >= {"RANK", "WORLD_SIZE"} and not _are_copies_of(names):
        return
    place = _read_place(names) if names else _ask_mpi()
    if place is None:
        return
    rank, ranks, local_rank, local_ranks = place
    found: dict[str, object] = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": local_rank}
    if local_ranks:
        found |= {"LOCAL_WORLD_SIZE": local_ranks, "LOCAL_SIZE": local_ranks}
    # A vendor's package may have guessed loopback as it was imported, which no other host reaches.
    is_wrong = os.environ.get("MASTER_ADDR") in _LOOPBACK and 0 < local_ranks < ranks
    if needs_master and (is_wrong or "MASTER_ADDR" not in os.environ):
        is_one_host = ranks in (1, local_ranks)
        found["MASTER_ADDR"] = "127.0.0.1" if is_one_host else _first_host(names is _SLURM)
    os.environ.update({name: str(value) for name, value in found.items()})


def refuse_ranks_that_would_train_apart() -> None:
    if "WORLD_SIZE" not in os.environ and (variable := _sign_of_other_ranks()):
        raise ConfigError(
            f"{variable}={os.environ[variable]} says that this is one of several ranks, but "
            "WORLD_SIZE is not set, so each would train alone. Set RANK, LOCAL_RANK, WORLD_SIZE "
            "and MASTER_ADDR, or use `anyzero launch`. Under MPI, installing mpi4py is enough. "
            "If the processes are meant to be separate jobs, set RANK=0 and WORLD_SIZE=1."
        )


def task_has_its_own_device() -> bool:
    """Under `srun --gpus-per-task=1` every rank may see one device, and each another."""
    is_a_task = integer(_SLURM.ranks, 0) == integer("WORLD_SIZE", 1)
    return is_a_task and os.environ.get("SLURM_GPUS_PER_TASK", "").split(":")[-1] == "1"


def _sign_of_other_ranks() -> str | None:
    """A variable by which some launcher, known or not, tells of more processes than this one."""
    numbers = {name: int(text) for name, text in os.environ.items() if _is_a_count(text)}
    signs = [name for name in _SIZES if numbers.get(name, 0) > 1]
    signs += [name for name in _RANKS if numbers.get(name, 0) > 0]
    # An unknown launcher's come as a pair. A name such as LORA_RANK alone means something else.
    for name, rank in numbers.items():
        if pair := re.fullmatch(r"(.+)_RANK(_?ID)?", name):
            sizes = (f"{pair[1]}_{word}" for word in ("SIZE", "WORLD_SIZE", "NPROCS", "NRANKS"))
            signs += [size for size in sizes if numbers.get(size, 0) > max(rank, 1)]
    return next(iter(signs), None)


def _is_a_count(text: str) -> bool:
    return len(text) < 10 and text.isdecimal()


def _are_copies_of(names: _Variables | None) -> bool:
    """Gaudi's bridge sets RANK and WORLD_SIZE from Open MPI's, and leaves the rest unknown."""
    if names is not _OPEN_MPI or "LOCAL_WORLD_SIZE" in os.environ:
        return False
    copies = {"RANK": names.rank, "WORLD_SIZE": names.ranks, "LOCAL_RANK": names.local_rank}
    return all(os.environ.get(ours) == os.environ[theirs] for ours, theirs in copies.items())


def _read_place(names: _Variables) -> _Place:
    rank, ranks, local_rank = (integer(name, 0) for name in names[:3])
    local_ranks = _tasks_on_this_node() if names is _SLURM else integer(names.local_ranks, 0)
    return _Place(rank, ranks, local_rank, local_ranks)


def _ask_mpi() -> _Place | None:
    """For a launcher of MPI's that does not say how many ranks there are, such as Cray's PALS.

    Rank 0 must ask although it may see no sign of the others, since they wait for it.
    """
    is_mpi = "WORLD_SIZE" not in os.environ and any(name in os.environ for name in _MPI_RANKS)
    if not (is_mpi and os.environ.get("PMI_SIZE") != "1" and find_spec("mpi4py")):
        return None
    try:
        world = import_module("mpi4py.MPI").COMM_WORLD
    except (ImportError, RuntimeError):  # it finds no MPI library
        return None
    rank, ranks = world.Get_rank(), world.Get_size()
    if ranks == 1:  # it was built for another MPI, and so sees every process as alone
        return None
    hosts = world.allgather(this_host().name)
    return _Place(rank, ranks, hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank]))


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
