"""The specs of a model that has split itself, from the attributes that Megatron's layers set."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero.engine.initialization.meshes import checksum
from anyzero.errors import ConfigError, warn
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.param_spec import ParamSpec
from anyzero.optim.probe.needs import Need, judge
from anyzero.parallel.splitting import cut
from anyzero.zero.early_shard import early_shard_of
from anyzero.zero.owners import owner_of, shape_of


class _Part(NamedTuple):
    """What one rank says of its tensor."""

    name: str
    dim: int | None
    """The dimension along which it is split, if it is marked as split."""
    blocks: list[int]
    """Its size in each block of that dimension. A fused projection has several blocks."""
    checksum: str | None
    """Of the values of one that is not marked."""


class _GuessedSpec(ParamSpec):
    """The spec of a tensor that is marked as split, but does not say along which dimension."""


def specs_from_attributes(
    model: nn.Module,
    given: Mapping[torch.Tensor, ParamSpec] | None,
    shape: MeshShape,
    coordinator: Coordinator,
) -> Mapping[torch.Tensor, ParamSpec] | None:
    """The `given` specs, and one for each other tensor that is not alike along `tp`. Collective."""
    if shape.size_of(["tp"]) == 1 or not isinstance(given or {}, Mapping):
        return given
    specs = dict(given or {})
    named = (*model.named_parameters(), *model.named_buffers())
    tensors = {name: tensor for name, tensor in named if tensor not in specs and not tensor.is_meta}
    coordinator.require_same(list(tensors), "Give every rank the same model.")
    checksums = {name: _checksum(t) for name, t in tensors.items() if not is_marked(t)}
    everyone = coordinator.run(lambda: [_part(n, t, checksums.get(n)) for n, t in tensors.items()])
    members = next(group for group in shape.groups_along(["tp"]) if coordinator.rank in group)
    with coordinator.failing_together():
        for tensor, *parts in zip(tensors.values(), *(everyone[m] for m in members), strict=True):
            own = members.index(coordinator.rank)
            if spec := _spec(tensor, [_Part(*part) for part in parts], own):
                specs[tensor] = spec
    if guessed := [name for name, t in tensors.items() if isinstance(specs.get(t), _GuessedSpec)]:
        warn(
            f"{guessed[0]} is marked as split, but has no partition_dim, so its parts are taken "
            "to be rows, end to end. Training does not depend on that. Whole tensors do, and so "
            "does resuming with another tensor size. For those, set partition_dim and "
            f"partition_stride on all {len(guessed)} such tensors."
        )
    return specs


def check_guessed_specs(
    model: nn.Module,
    specs: Mapping[torch.Tensor, ParamSpec] | None,
    optimizer: Optimizer | None,
    device: torch.device,
) -> None:
    """Raise if the optimizer's steps would depend on a guess."""
    if not (specs and optimizer):
        return
    trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    guessed = {parameter for parameter in trained if isinstance(specs.get(parameter), _GuessedSpec)}
    names = (name for name, parameter in model.named_parameters() if parameter in guessed)
    if (name := next(names, None)) and judge(optimizer, device).need is not Need.ELEMENTS:
        raise ConfigError(
            f"{type(optimizer).__name__} needs whole tensors, but {name} does not say how it is "
            "split. Set its partition_dim, or use an element-wise optimizer, such as AdamW."
        )


def is_marked(tensor: torch.Tensor) -> bool:
    """Whether Megatron's attributes say that it is split."""
    return any(getattr(tensor, mark, False) for mark in ("tensor_model_parallel", "model_parallel"))


def _dim_of(tensor: torch.Tensor) -> int | None:
    dim: int | None = getattr(tensor, "partition_dim", None)
    return None if dim == -1 else dim  # which is Megatron's default, and means none


def _checksum(tensor: torch.Tensor) -> str | None:
    """Collective, for a parameter of `zero.Init`. An engine's is alike along `tp` already."""
    if early := early_shard_of(tensor):
        with early.transport.together(f"initialize(), which compares {early.name}"):
            return checksum(early.exact_values())
    return None if owner_of(tensor) else checksum(tensor)


def _part(name: str, tensor: torch.Tensor, checksum: str | None) -> _Part:
    sizes = shape_of(tensor)
    if not is_marked(tensor):
        return _Part(name, None, list(sizes[:1]), checksum)
    dim, stride = _dim_of(tensor) or 0, getattr(tensor, "partition_stride", None) or 1
    if not 0 <= dim < len(sizes):
        raise ConfigError(f"{name} is marked as split along dimension {dim} of {tuple(sizes)}.")
    blocks = list(getattr(tensor, "partition_sizes", None) or [sizes[dim] // stride] * stride)
    if sum(blocks) != sizes[dim]:
        raise ConfigError(
            f"{name} has {sizes[dim]} along its partition_dim, which its partition_stride or "
            f"partition_sizes make {blocks}. Mend those, or describe it in param_specs=."
        )
    return _Part(name, dim, blocks, None)


def _spec(tensor: torch.Tensor, parts: list[_Part], own: int) -> ParamSpec | None:
    """From what each rank of this one's tensor group has."""
    name, dim, blocks, _ = parts[own]
    if any((part.dim, len(part.blocks)) != (dim, len(blocks)) for part in parts):
        raise ConfigError(f"The ranks mark {name} as split in different ways.")
    if dim is None and all(part == parts[own] for part in parts):
        # Such a norm or bias sees only its rank's positions, so its gradient is partial.
        return ParamSpec(sum_over=["tp"]) if getattr(tensor, "sequence_parallel", False) else None
    # Layers do not mark their buffers, such as the slopes of a rank's own heads.
    if dim is None and (isinstance(tensor, nn.Parameter) or not blocks):
        raise ConfigError(
            f"{name} differs between the ranks of a tensor group, but is not marked as split. If "
            "it is split, set its tensor_model_parallel and partition_dim. If not, seed those "
            "ranks alike while it is made."
        )
    runs, end = [], 0
    for sizes in zip(*(part.blocks for part in parts), strict=True):
        runs.append(range(end + sum(sizes[:own]), end + sum(sizes[: own + 1])))
        end += sum(sizes)
    unsplit = list(shape_of(tensor))
    unsplit[dim or 0] = end
    spec = cut("tp", unsplit, dim or 0, runs)
    return _GuessedSpec(**vars(spec)) if dim is not None and _dim_of(tensor) is None else spec
