"""`utils.groups`: this rank's groups on the mesh of the last model that `initialize` has split.

The module is also an `mpu`. An expert group's name is `"ep_size_N"`, and may be left out.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from anyzero.errors import AnyzeroError
from anyzero.mesh.named_groups import NamedGroups, latest_groups


def _getters(kind: str) -> tuple[Callable[[], Any], Callable[[], int], Callable[[], int]]:
    def group() -> Any:
        return latest_groups().group(kind)

    def rank() -> int:
        return latest_groups().rank(kind)

    def world_size() -> int:
        return latest_groups().size(kind)

    return group, rank, world_size


def _expert_getters(kind: str) -> tuple[Callable[..., Any], Callable[..., int], Callable[..., int]]:
    def group(group_name: str | None = None) -> Any:
        return _of_experts(group_name).group(kind)

    def rank(group_name: str | None = None) -> int:
        return _of_experts(group_name).rank(kind)

    def world_size(group_name: str | None = None) -> int:
        return _of_experts(group_name).size(kind)

    return group, rank, world_size


def _of_experts(name: str | None) -> NamedGroups:
    if name not in (None, own := _get_max_expert_size_name()):
        raise AnyzeroError(f"There is no expert group {name!r}. This job's is {own!r}.")
    return latest_groups()


get_data_parallel_group, get_data_parallel_rank, get_data_parallel_world_size = _getters("data")
_get_data_parallel_group, _get_data_parallel_rank, _get_data_parallel_world_size = _getters("data")
get_model_parallel_group, get_model_parallel_rank, get_model_parallel_world_size = _getters("model")
_get_model_parallel_group = get_model_parallel_group
_get_model_parallel_world_size = get_model_parallel_world_size
(
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
) = _getters("tensor")
(
    get_pipeline_model_parallel_group,
    get_pipeline_model_parallel_rank,
    get_pipeline_model_parallel_world_size,
) = _getters("pipeline")
(
    _get_sequence_parallel_group,
    _get_sequence_parallel_rank,
    _get_sequence_parallel_world_size,
) = _getters("sequence")
(
    _get_sequence_data_parallel_group,
    _get_sequence_data_parallel_rank,
    _get_sequence_data_parallel_world_size,
) = _getters("sequence_data")
(
    _get_expert_parallel_group,
    _get_expert_parallel_rank,
    _get_expert_parallel_world_size,
) = _expert_getters("expert")
(
    _get_expert_data_parallel_group,
    _get_expert_data_parallel_rank,
    _get_expert_data_parallel_world_size,
) = _expert_getters("expert_data")


def get_tensor_model_parallel_src_rank() -> int:
    """The global rank of the tensor group's first member."""
    if get_tensor_model_parallel_world_size() == 1:
        return dist.get_rank()
    return dist.get_global_rank(get_tensor_model_parallel_group(), 0)


def _get_max_expert_size() -> int:
    return latest_groups().size("expert")


def _get_max_expert_size_name() -> str:
    return f"ep_size_{_get_max_expert_size()}"


def _get_max_expert_parallel_group() -> Any:
    return _get_expert_parallel_group()


def _get_expert_parallel_group_dict() -> dict[str, Any]:
    return by_expert_name(latest_groups(), "expert")


def _get_expert_data_parallel_group_dict() -> dict[str, Any]:
    return by_expert_name(latest_groups(), "expert_data")


def by_expert_name(groups: NamedGroups, kind: str) -> dict[str, Any]:
    size = groups.size("expert")
    return {f"ep_size_{size}": groups.group(kind)} if size > 1 else {}


__all__ = [name for name in list(globals()) if name.startswith(("get_", "_get_"))]
