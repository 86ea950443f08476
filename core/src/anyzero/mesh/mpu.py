"""Read the arrangement of the ranks from an `mpu`, an object or a module in Megatron's style."""

import math
from collections.abc import Mapping
from itertools import permutations
from typing import Any

import torch.distributed as dist

from anyzero.errors import ConfigError
from anyzero.hal.collectives import Group
from anyzero.mesh.axes import MeshShape, describe
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.mesh import global_ranks_of

# What its getters call each axis. The first that it has counts.
_SPELLINGS = {
    "dp": ("data",),
    "sp": ("sequence",),
    "tp": ("tensor_model", "slice", "model"),
}
_UNSUPPORTED = {
    "pipeline_model": "Give initialize a PipelineModule, or set pipeline.split in the config.",
    "pipe": "Give initialize a PipelineModule, or set pipeline.split in the config.",
    "context": "Use its sequence_parallel groups, or sequence_parallel_size in the config.",
    "expert_model": "Set expert_parallel.autoep_size in the config.",
}


def groups_of_mpu(mpu: Any) -> dict[str, Group]:
    """This rank's group along each axis that the `mpu` gives more than one rank."""
    for spelling, advice in _UNSUPPORTED.items():
        if (_ask(mpu, spelling, "world_size") or 1) > 1:
            raise ConfigError(f"mpu= has {spelling}_parallel groups, which are refused. {advice}")
    found = {axis: _spelling(mpu, axis) for axis in _SPELLINGS}
    if not any(found.values()):
        raise ConfigError(
            f"mpu= is a {type(mpu).__name__}, which has none of get_data_parallel_group, "
            "get_model_parallel_group and get_sequence_parallel_group."
        )
    groups = {axis: _group(mpu, spelling) for axis, spelling in found.items() if spelling}
    return {axis: group for axis, group in groups.items() if group is not None}


def sharding_group_of_mpu(mpu: Any) -> Group:
    """The ranks that have the same part of the model as this one."""
    groups = groups_of_mpu(mpu)
    if "tp" not in groups:
        return None
    spelling = "sequence_data" if "sp" in groups else "data"
    if (group := _ask(mpu, spelling, "group")) is None:
        raise ConfigError(f"mpu= splits tensors, so it needs get_{spelling}_parallel_group.")
    return group  # type: ignore[no-any-return]


def arrange(
    groups: Mapping[str, Group],
    asked: Mapping[str, int],
    process_group: Group,
    coordinator: Coordinator,
) -> dict[str, int]:
    """The sizes of the mesh that has every rank's `groups`, the outermost axis first. Collective.

    It also has the axes that the config has `asked` for. The ranks that are left are data ranks.
    """
    everyone = coordinator.exchange({axis: global_ranks_of(g) for axis, g in groups.items()})
    sizes = {a: n for a, n in asked.items() if a != "ep"}
    sizes |= {axis: len(members) for axis, members in everyone[0].items()}
    sizes.setdefault("dp", max(coordinator.size // math.prod(sizes.values()), 1))
    if math.prod(sizes.values()) != coordinator.size:
        raise ConfigError(
            f"mpu= and the config make the mesh {describe(sizes)}, but the job has "
            f"{coordinator.size} ranks."
        )
    job = global_ranks_of(process_group)
    for order in permutations(axis for axis in ("pp", "dp", "sp", "tp") if axis in sizes):
        arranged: dict[str, int] = {axis: sizes[axis] for axis in order}
        if _has_groups(MeshShape(arranged), everyone, job):
            return arranged
    raise ConfigError(
        f"The groups of mpu= form no mesh: rank 0 has {everyone[0]}, and the last rank "
        f"{everyone[-1]}. Make them by laying the job's ranks out as an array, in rising order, "
        "with one dimension for each kind of group."
    )


def _has_groups(shape: MeshShape, everyone: list[dict[str, list[int]]], job: list[int]) -> bool:
    for axis in {axis for own in everyone for axis in own}:
        for members in shape.groups_along(shape.axes_named([axis])):
            expected = [job[member] for member in members]
            if any(everyone[member].get(axis) != expected for member in members):
                return False
    return True


def _spelling(mpu: Any, axis: str) -> str | None:
    return next((s for s in _SPELLINGS[axis] if hasattr(mpu, f"get_{s}_parallel_group")), None)


def _group(mpu: Any, spelling: str) -> Group:
    if _ask(mpu, spelling, "world_size") == 1:
        return None
    try:
        group: Group = getattr(mpu, f"get_{spelling}_parallel_group")()
    except AssertionError:  # how Megatron says that it has made no such groups
        return None
    if group is None or dist.get_world_size(group) == 1:
        return None
    if (rank := _ask(mpu, spelling, "rank")) not in (None, dist.get_rank(group)):
        raise ConfigError(
            f"mpu.get_{spelling}_parallel_rank() is {rank}, but this is rank "
            f"{dist.get_rank(group)} of its group. Make the two agree."
        )
    return group


def _ask(mpu: Any, spelling: str, what: str) -> Any:
    """The getter's answer, or `None` if there is no such getter, or it has not been set up."""
    try:
        return getattr(mpu, f"get_{spelling}_parallel_{what}", lambda: None)()
    except AssertionError:
        return None
