"""Start the default process group, or adopt the one that exists."""

import os
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from anyzero.comm._torch_private import timeouts_of
from anyzero.comm.exiting import Departures, departures_for, guard_exit, is_guarded
from anyzero.comm.pulse import start_pulse
from anyzero.comm.schedulers import (
    adopt_scheduler_environment,
    integer,
    refuse_ranks_that_would_train_apart,
    task_has_its_own_device,
)
from anyzero.errors import AcceleratorError, CommunicationError, ConfigError
from anyzero.hal.accelerator import Accelerator, get_accelerator
from anyzero.hal.accelerator.interface import device_for
from anyzero.hal.collectives.interface import collective_timeout, set_collective_timeout
from anyzero.hal.plugins.selection import VARIABLE, selected_backend
from anyzero.mesh._torch_private import store_of
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.store_client import SilentStoreError, connect_within
from anyzero.mesh.store_server import turn_away_strays

DEFAULT_PORT = 29500
LAUNCHER_PORT_VARIABLE = "ANYZERO_LAUNCHER_PORT"
_SECONDS_BETWEEN_LOOKS = 2.0  # seldom, since the thread competes with training

_has_no_launcher = False  # then LOCAL_RANK is our own, and the script chooses the device
_has_given_timeout = False  # then an adopted group's own does not count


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

    Under a launcher, `srun` or `mpirun` the group spans its ranks. Under plain `python` it has one.
    """
    global _has_no_launcher, _has_given_timeout
    start_pulse()
    if timeout:
        set_collective_timeout(timeout)
        _has_given_timeout = True
    # Before there is an accelerator, whose vendor's package may set these variables to guesses.
    if auto_mpi_discovery and rank < 0:
        adopt_scheduler_environment(needs_master=not (init_method or dist.is_initialized()))
    accelerator = get_accelerator()
    has_selected = "LOCAL_RANK" in os.environ and not _has_no_launcher
    if has_selected:
        _select_device(accelerator)
    if dist.is_initialized():
        _adopt_group()
        return
    if dist_init_required is False:
        raise ConfigError(
            "dist_init_required is False, but there is no process group to adopt. "
            "Leave it out, or call torch.distributed.init_process_group first."
        )
    backend = dist_backend or accelerator.communication_backend_name()
    if world_size < 0 or (world_size == 1 and init_method is None):
        refuse_ranks_that_would_train_apart()
    world_size = integer("WORLD_SIZE", 1) if world_size < 0 else world_size
    rank = integer("RANK", 0 if world_size == 1 else -1) if rank < 0 else rank
    if not 0 <= rank < world_size:
        raise ConfigError(f"RANK must be set, from 0 to {world_size - 1}. torchrun sets it.")
    store, departures = None, None
    if init_method is None and world_size == 1:
        store = dist.HashStore()  # type: ignore[attr-defined]  # a lone rank needs no port
        _has_no_launcher |= "LOCAL_RANK" not in os.environ
        os.environ.setdefault("LOCAL_RANK", "0")
    elif init_method is None:
        if "MASTER_ADDR" not in os.environ:
            raise ConfigError(
                f"WORLD_SIZE is {world_size}, but MASTER_ADDR does not say where the ranks meet. "
                "Use `anyzero launch` or torchrun, or set it to the address of rank 0's host."
            )
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    if store is None:
        store, departures = _meet(init_method or "env://", backend, rank, world_size)
    dist.init_process_group(backend, None, collective_timeout(), world_size, rank, store)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    guard_exit(departures, is_ours=True)
    if has_selected and world_size > 1:
        _show_device_to_library(accelerator, backend)


def require_one_backend(coordinator: Coordinator) -> None:
    """Raise on every rank, naming each backend in use, unless all have selected the same."""
    first_users: dict[str, int] = {}
    for rank, name in enumerate(coordinator.exchange(selected_backend().name)):
        first_users.setdefault(name, rank)
    if len(first_users) > 1:
        choices = ", ".join(f"rank {rank} has {name}" for name, rank in first_users.items())
        raise AcceleratorError(
            f"The ranks picked different accelerators: {choices}. Run `anyzero report` on each "
            f"host to see why, and set {VARIABLE} to the same backend for every rank."
        )


def _meet(
    init_method: str, backend: str, rank: int, world_size: int
) -> tuple[Any, Departures | None]:
    port = str(urlparse(init_method).port or os.environ.get("MASTER_PORT"))
    if os.environ.get(LAUNCHER_PORT_VARIABLE, port) != port:
        # The script chose a port of its own, so rank 0 must serve it, and not the launcher.
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    # Before there is a group: two vendors' libraries would wait for each other until the timeout.
    store = _open_store(init_method, rank, world_size)
    store.set_timeout(collective_timeout())
    # Before the exchange, so that every rank is watching by the time that any could raise.
    departures = departures_for(backend, store, rank, world_size)
    require_one_backend(Coordinator.on_store(store, rank, world_size))
    return dist.PrefixStore("default_pg", store), departures  # type: ignore[attr-defined]


def _open_store(init_method: str, rank: int, world_size: int) -> Any:
    def connect() -> Any:
        return next(rendezvous(init_method, rank, world_size, timeout=collective_timeout()))[0]

    if rank == 0:
        store = connect()
        if isinstance(store, TCPStore):  # it serves that store, unless a launcher does
            turn_away_strays(store.port, _SECONDS_BETWEEN_LOOKS)
        return store
    try:
        return connect_within(collective_timeout().total_seconds(), connect)
    except SilentStoreError as error:
        raise CommunicationError(
            f"Rank {rank} cannot join the store at which the ranks meet. {error} Check that rank 0 "
            "has started and is not frozen, and that MASTER_ADDR and MASTER_PORT lead to it."
        ) from None


def _select_device(accelerator: Accelerator) -> None:
    local_rank = integer("LOCAL_RANK", 0)
    local_ranks = integer("LOCAL_WORLD_SIZE", local_rank + 1)
    if task_has_its_own_device() and accelerator.device_count() == 1:
        local_rank, local_ranks = 0, 1
    accelerator.set_device(device_for(accelerator, local_rank, local_ranks))


def _show_device_to_library(accelerator: Accelerator, backend: str) -> None:
    """A barrier runs on the device of the group's earlier calls, and guesses if there were none.

    `device_id` would tell it too, but then `new_group` would wait for every rank of the world.
    """
    if accelerator.library_needs_device() and backend == accelerator.collectives_library():
        dist.all_reduce(torch.zeros(1, device=accelerator.current_device_name()))


def _adopt_group() -> None:
    """Take on a default group that the script has made."""
    if is_guarded():
        return
    world: Any = dist.group.WORLD
    if not _has_given_timeout:  # never a shorter one: NCCL's default is ten minutes
        set_collective_timeout(max([collective_timeout(), *timeouts_of(world)]))
    place = dist.get_rank(), dist.get_world_size()
    guard_exit(departures_for(dist.get_backend_config(), store_of(world), *place), is_ours=False)
