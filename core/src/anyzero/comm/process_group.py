"""Start the default process group, or adopt the one that exists."""

import atexit
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

import anyzero
from anyzero.comm.roll_call import require_one_backend
from anyzero.comm.sharing import device_for
from anyzero.errors import ConfigError
from anyzero.plugins.selection import select_backend

DEFAULT_PORT = 29500

_timeout = timedelta(minutes=30)


def collective_timeout() -> timedelta:
    """How long a collective waits for a peer that is alive."""
    return _timeout


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = DEFAULT_PORT,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Select this rank's device and make sure that a default process group exists.

    Under `torchrun` the group spans its ranks, and under plain `python` it has one.
    """
    global _timeout
    _timeout = timeout or _timeout
    accelerator = anyzero.get_accelerator()
    if "LOCAL_RANK" in os.environ:
        local_rank = _integer("LOCAL_RANK", 0)
        local_ranks = _integer("LOCAL_WORLD_SIZE", local_rank + 1)
        accelerator.set_device(device_for(accelerator, local_rank, local_ranks))
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise ConfigError(
            "dist_init_required is False, but there is no process group to adopt. "
            "Leave it out, or call torch.distributed.init_process_group first."
        )
    backend = dist_backend or accelerator.communication_backend_name()
    world_size = _integer("WORLD_SIZE", 1) if world_size < 0 else world_size
    rank = _integer("RANK", 0 if world_size == 1 else -1) if rank < 0 else rank
    if not 0 <= rank < world_size:
        raise ConfigError(f"RANK must be set, from 0 to {world_size - 1}. torchrun sets it.")
    store = None
    if init_method is None and world_size == 1:
        _refuse_ranks_that_would_train_apart()
        store = dist.HashStore()  # type: ignore[attr-defined]  # a lone rank needs no port
    elif init_method is None:
        if "MASTER_ADDR" not in os.environ:
            raise ConfigError(
                f"WORLD_SIZE is {world_size}, but MASTER_ADDR does not say where the ranks meet. "
                "Start the job with torchrun, or set it to the address of rank 0's host."
            )
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    store = store or _meet(init_method or "env://", rank, world_size)
    dist.init_process_group(backend, None, _timeout, world_size, rank, store)
    atexit.register(_destroy_group)


def _meet(init_method: str, rank: int, world_size: int) -> Any:
    # Before there is a group: two vendors' libraries would wait for each other until the timeout.
    store, _, _ = next(rendezvous(init_method, rank, world_size, timeout=_timeout))
    store.set_timeout(_timeout)
    require_one_backend(store, rank, world_size, select_backend().name)
    return dist.PrefixStore("default_pg", store)  # type: ignore[attr-defined]


def _integer(variable: str, default: int) -> int:
    try:
        return int(os.environ.get(variable, default))
    except ValueError:
        raise ConfigError(
            f"{variable} must be a whole number, not {os.environ[variable]!r}."
        ) from None


def _refuse_ranks_that_would_train_apart() -> None:
    for variable in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"):
        if "WORLD_SIZE" not in os.environ and _integer(variable, 1) > 1:
            raise ConfigError(
                f"{variable} says that this is one of several ranks, but WORLD_SIZE is not set. "
                "Set RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR, or start the job with torchrun."
            )


def _destroy_group() -> None:
    # A group whose threads outlive the interpreter can abort the process as it exits.
    if dist.is_initialized():
        dist.destroy_process_group()
