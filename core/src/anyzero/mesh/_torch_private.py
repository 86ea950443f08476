"""The private torch names that the mesh relies on."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.distributed.distributed_c10d import _get_process_group_store as store_of
from torch.distributed.distributed_c10d import _world

__all__ = ["collectives_started", "groups_by_name", "known_groups", "store_of", "without_splitting"]


def known_groups() -> int:
    """How many process groups this rank is in."""
    return len(_world.pg_names)


def groups_by_name() -> dict[str, Any]:
    """A group has the same name on all of its ranks."""
    return {name: group for group, name in list(_world.pg_names.items())}


def collectives_started(group: Any) -> int:
    with suppress(RuntimeError):  # some vendors' libraries keep no count
        return int(group._get_sequence_number_for_group())
    return 0


@contextmanager
def without_splitting() -> Iterator[None]:
    """Have `new_group` need only the new group's own ranks.

    While the default group is bound to a device, torch makes each group by splitting the default
    one's communicator, and waits for every rank of the world to join in.
    """
    world: Any = _world.default_pg
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device
