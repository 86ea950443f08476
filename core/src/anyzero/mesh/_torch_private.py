"""The private torch names that the mesh relies on."""

from torch.distributed.distributed_c10d import _get_process_group_store as store_of
from torch.distributed.distributed_c10d import _world

__all__ = ["known_groups", "store_of"]


def known_groups() -> int:
    """How many process groups this rank is in."""
    return len(_world.pg_names)
