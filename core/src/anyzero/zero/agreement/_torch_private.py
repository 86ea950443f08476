"""The private torch names by which a rank counts its collectives."""

from contextlib import suppress
from typing import Any

from torch.distributed.distributed_c10d import _world


def collectives_started(group: Any) -> int:
    with suppress(RuntimeError):  # some vendors' libraries keep no count
        return int(group._get_sequence_number_for_group())
    return 0


def group_count() -> int:
    return len(_world.pg_names)


def groups_by_name() -> dict[str, Any]:
    """A group has the same name on all of its ranks."""
    return {name: group for group, name in list(_world.pg_names.items())}
