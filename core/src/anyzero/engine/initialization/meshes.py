"""The mesh that a job runs on, from `initialize`'s arguments and the config."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from anyzero.config import Config
from anyzero.errors import ConfigError, warn
from anyzero.hal.collectives import Group
from anyzero.mesh.axes import DATA_AXES, SHARD_AXES, MeshShape, describe
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.mesh import Mesh, can_make_groups, global_ranks_of
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.mesh.mpu import arrange, groups_of_mpu
from anyzero.zero.offload.places import Place
from anyzero.zero.owners import owner_of
from anyzero.zero.plan.policy import Policy
from anyzero.zero.sharded_param import sharded_param_of

GivenMesh: TypeAlias = DeviceMesh | Mapping[str, int] | None

_KEYS = "zero_hpz_partition_size or mics_shard_size"


def one_mesh(
    mesh: GivenMesh,
    mpu: Any,
    mesh_param: Any,
    config: Config,
    process_group: Group,
    coordinator: Coordinator,
) -> tuple[GivenMesh, list[Group]]:
    """The mesh, from whichever argument gives it, and the groups that the caller has made."""
    arguments = {"mesh=": mesh, "mpu=": mpu, "mesh_param=": mesh_param}
    given = [name for name, argument in arguments.items() if argument is not None]
    with coordinator.failing_together():
        if len(given) > 1:
            raise ConfigError(f"Both {given[0]} and {given[1]} arrange the ranks. Keep one.")
        if mesh_param is not None:
            mesh = _sizes_of_mesh_param(mesh_param)
        groups = {} if mpu is None else groups_of_mpu(mpu)
    coordinator.require_same([f"{'no' if mpu is None else 'an'} mpu="], "Give it to all or none.")
    if mpu is not None:
        sizes = arrange(groups, config.parallel_sizes, process_group, coordinator)
        return sizes, list(groups.values())
    return mesh, groups_of(mesh)


def shape_of_mesh(
    given: GivenMesh, config: Config, process_group: Group, coordinator: Coordinator
) -> MeshShape:
    """The shape of the caller's mesh, or the config's. All raise unless it is alike, and fits."""
    asked = config.parallel_sizes
    if given is None and asked:
        given = _with_data_axis(asked, coordinator.size)
    descriptions = coordinator.run(lambda: _describe(given))
    for rank, other in enumerate(descriptions):
        if other != descriptions[0]:
            raise ConfigError(
                f"The ranks differ: rank 0 has {descriptions[0]}, but rank {rank} has {other}. "
                "Give every rank the same mesh=."
            )
    if given is None:
        return MeshShape.data_parallel(coordinator.size)
    with coordinator.failing_together():
        sizes = _sizes_of(given)
        if "ep" in asked:
            sizes.setdefault("ep", asked["ep"])
        shape = MeshShape.from_sizes(sizes, coordinator.size)
        if any(shape.size_of([axis]) != size for axis, size in asked.items()):
            raise ConfigError(f"The mesh is {shape}, but the config asks for {describe(asked)}.")
        ranks = global_ranks_of(process_group)
        if isinstance(given, DeviceMesh) and given.mesh.flatten().tolist() != ranks:
            raise ConfigError(
                f"The mesh is {shape}, over the ranks {given.mesh.tolist()}. It must have the "
                f"job's ranks, {ranks}, in that order, as init_device_mesh gives them."
            )
    return shape


def groups_of(given: GivenMesh) -> list[Group]:
    """The process groups that the caller has already made."""
    return list(given.get_all_groups()) if isinstance(given, DeviceMesh) else []


def with_replicas(
    shape: MeshShape, policy: Policy, process_group: Group
) -> tuple[MeshShape, Policy]:
    """Decide whether several groups of ranks each keep all the weights, as with hpZ."""
    replicas = _replicas(shape, policy.config.zero_optimization.group_size)
    if replicas == 1 or not policy.shards_weights:
        return shape, policy
    is_in_mesh = shape.size_of(["dp_replicate"]) > 1
    # Copies that are off the device would save nothing.
    if policy.weights_place is not Place.DEVICE or not can_make_groups(process_group):
        warn(
            f"{'dp_replicate' if is_in_mesh else _KEYS} has no effect with offload_param, or with "
            "a process_group whose ranks are not in rising order."
        )
        return shape, policy
    shape = shape if is_in_mesh else shape.with_replicas(replicas)
    return shape, replace(policy, replicates_weights=True)


def check_splits(
    model: nn.Module, specs: ModelSpecs, mesh: Mesh, uncut: Container[torch.Tensor] = ()
) -> None:
    """Raise if the ranks would overwrite each other's boxes. The `uncut` are still whole."""
    split_axes = {axis for distribution in specs.distributions for axis in distribution.split_axes}
    if mesh.shape.size_of(["tp"]) > 1 and "tp" not in split_axes:
        raise ConfigError(
            f"The mesh is {mesh.shape}, but no tensor is split over tp. Split the model's layers, "
            "and describe each split tensor in param_specs=, or with mpu= by Megatron's attributes."
        )
    for name, parameter in model.named_parameters():
        earlier = sharded_param_of(parameter)
        if earlier and earlier.name in earlier.model.boxes and parameter not in specs.splits:
            raise ConfigError(
                f"{name} is split in an earlier engine, so every rank would get rank 0's box of "
                "it. Pass the same mesh= and param_specs= again."
            )
        if parameter in specs.splits and parameter not in uncut and (owner := owner_of(parameter)):
            axes = specs.distribution_of(parameter).copy_axes
            copies = {mesh.global_ranks[member] for member in mesh.members_along(axes)}
            if not copies.issuperset(global_ranks_of(owner.copies.process_group)):
                raise ConfigError(
                    f"{name} is split, but zero.Init or an earlier engine has given ranks with "
                    "different boxes the same values. Build the model again, and give zero.Init "
                    "the data_parallel_group of the ranks that have the same boxes, or your mpu."
                )


def warn_of_forgotten_specs(model: nn.Module, specs: ModelSpecs, mesh: Mesh) -> None:
    """A tensor with no spec that differs along `tp` may be split all the same. Collective."""
    if mesh.shape.size_of(["tp"]) == 1:
        return
    tensors = (*model.named_parameters(), *model.named_buffers())
    whole = {name: t for name, t in tensors if not (t in specs.splits or owner_of(t) or t.is_meta)}
    sums = mesh.coordinator.exchange({name: checksum(t) for name, t in whole.items()})
    groups = mesh.shape.groups_along(["tp"])
    for name in whole:
        if any(
            sums[rank].get(name) != sums[group[0]].get(name) for group in groups for rank in group
        ):
            warn(
                f"{name} differs between the ranks along tp, and all will start from rank 0's. If "
                "it is split, describe it in param_specs=. If not, seed those ranks alike."
            )
            return


def runs_one_program(shape: MeshShape, specs: ModelSpecs) -> bool:
    """Whether the model makes collectives of its own, which no board could order against ZeRO's."""
    return shape.size_of(DATA_AXES) < shape.size or bool(specs.splits)


def _sizes_of_mesh_param(mesh_param: Any) -> dict[str, int]:
    if not isinstance(mesh_param, tuple | list) or len(mesh_param) != 2:
        raise ConfigError(
            f"mesh_param= must be a pair of sizes, (data, sequence), and it is {mesh_param!r}."
        )
    return dict(zip(("dp", "sp"), mesh_param, strict=True))


def _with_data_axis(asked: dict[str, int], ranks: int) -> dict[str, int]:
    sizes = {axis: size for axis, size in asked.items() if axis != "ep"}
    replicas, rest = divmod(ranks, math.prod(sizes.values()))
    if rest:
        raise ConfigError(
            f"The config splits the model as {describe(sizes)}, which does not divide the job's "
            f"{ranks} ranks. Change the sizes or the number of ranks."
        )
    sizes = asked | {"dp": replicas}
    return {axis: sizes[axis] for axis in ("pp", "dp", "sp", "tp", "ep") if axis in sizes}


def checksum(tensor: torch.Tensor) -> str:
    return repr(tensor.detach().to_dense().float().nan_to_num().sum().item())


def _replicas(shape: MeshShape, group_size: int | None) -> int:
    ranks, in_mesh = shape.size_of(SHARD_AXES), shape.size_of(["dp_replicate"])
    if group_size is None:
        return in_mesh
    if in_mesh > 1 and group_size != ranks // in_mesh:
        raise ConfigError(
            f"{_KEYS} is {group_size}, but the mesh is {shape}, which makes groups of "
            f"{ranks // in_mesh}. Leave the key out, since dp_replicate says the same."
        )
    if group_size >= ranks:
        return 1
    if ranks % group_size:
        raise ConfigError(
            f"{_KEYS} is {group_size}, which does not divide the {ranks} ranks into equal groups. "
            "Set it to the number of ranks on a host, divided by the size of tp if there is one."
        )
    if group_size % shape.size_of(["sp"]):
        raise ConfigError(f"{_KEYS} is {group_size}. Make it a multiple of sp in the mesh {shape}.")
    return ranks // group_size


def _describe(given: GivenMesh) -> str:
    if given is None:
        return "no mesh"
    kind = "the DeviceMesh" if isinstance(given, DeviceMesh) else "the mesh"
    return f"{kind} {describe(_sizes_of(given))}"


def _sizes_of(given: DeviceMesh | Mapping[str, int]) -> dict[str, int]:
    if isinstance(given, Mapping):
        return dict(given)
    if not isinstance(given, DeviceMesh):
        raise ConfigError(
            'mesh= must be a DeviceMesh, or sizes such as {"dp": 2, "tp": 4}, '
            f"not {type(given).__name__}."
        )
    if given.ndim > 1 and not given.mesh_dim_names:
        raise ConfigError(
            f"The mesh has the sizes {given.shape}, but no names for them. "
            'Pass mesh_dim_names, such as ("dp", "tp"), to init_device_mesh.'
        )
    return dict(zip(given.mesh_dim_names or ["dp"], given.shape, strict=True))
