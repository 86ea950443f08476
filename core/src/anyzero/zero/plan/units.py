"""Divide a model's parameters into units, the sets that are gathered and reduced together."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from inspect import getattr_static

import torch
from torch import nn

from anyzero.mesh.model_specs import ModelSpecs
from anyzero.zero.offload.places import Place
from anyzero.zero.plan.external import external_parameters
from anyzero.zero.plan.policy import Policy
from anyzero.zero.plan.precision import low_precision
from anyzero.zero.plan.sizes import Sizes

LARGEST_BLOCK = 1 << 28  # elements; a larger block splits along its children
LARGEST_MERGE = 1 << 20  # above this, a collective's latency no longer matters
SMALL_BUCKET = 1 << 22  # its memory matters to no device
FEWEST_BUCKETS = 16  # so that a small model's gradients are not all whole at once
FEWEST_LARGE_BUCKETS = 64  # up to three are whole at once, which is under 5% of the weights

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

Parameters = list[nn.Parameter]
_Size = Callable[[Iterable[nn.Parameter]], int]


@dataclass(frozen=True)
class UnitPlan:
    """A model's parameters, divided into units."""

    sharded: list[Parameters]
    """Units whose weights are whole only while they are in use."""

    resident: list[Parameters]
    """Units whose weights stay whole. They only set how gradients are bucketed."""

    needs: dict[nn.Module, Parameters]
    """The parameters that must be whole while each module runs."""


def plan_units(
    model: nn.Module,
    policy: Policy,
    specs: ModelSpecs | None = None,
    never_resident: Container[torch.Tensor] = (),
) -> UnitPlan:
    sizes = Sizes(specs)
    size, total = sizes.mean, sizes.per_rank(model.parameters())
    resident = [p for p in _resident_parameters(model, policy, sizes) if p not in never_resident]
    needs = dict(_scopes(model, _block_limit(total), size))
    taken, blocks = set(resident), []
    for parameters in needs.values():
        # A tied parameter belongs to the first block that has it.
        blocks.append([p for p in dict.fromkeys(parameters) if p not in taken])
        taken.update(parameters)
    # Merging never makes a unit larger than the largest block, so it leaves the peak as it was.
    merge_limit = min(LARGEST_MERGE, max(map(size, blocks), default=0))
    bucket_limit = min(policy.bucket_size, _largest_bucket(total, sizes.per_rank(resident), policy))
    # A module inside a block may also be called by itself.
    inner = {m: _own_parameters(m) for m in model.modules() if _has_forward(m)}
    return UnitPlan(
        sharded=_merge(blocks, merge_limit, size, sizes),
        resident=_merge(([p] for p in resident), bucket_limit, sizes.largest, sizes),
        needs={m: [*own, *external_parameters(m)] for m, own in (inner | needs).items()},
    )


def blocks_of(model: nn.Module, policy: Policy) -> list[nn.Module]:
    """The outermost modules that run from start to end with nothing to gather."""
    total = (size := Sizes(None).mean)(model.parameters())
    scopes = dict(_scopes(model, _block_limit(total) if policy.shards_weights else total, size))
    return [m for m in scopes if _has_forward(m) and scopes.keys().isdisjoint(m.children())]


def _block_limit(total: int) -> int:
    return min(LARGEST_BLOCK, total // 2)


def _largest_bucket(total: int, resident: int, policy: Policy) -> int:
    """Configs usually ask for 5e8 elements, which would keep most models' gradients whole."""
    weights = low_precision(policy.config) or torch.float32
    widening = max(1, policy.reduction_dtype(weights).itemsize // weights.itemsize)
    large = resident // (FEWEST_LARGE_BUCKETS * widening)
    return max(min(total // FEWEST_BUCKETS, SMALL_BUCKET), large)


def _resident_parameters(model: nn.Module, policy: Policy, sizes: Sizes) -> Parameters:
    if not policy.shards_weights:
        return list(model.parameters())
    zero = policy.config.zero_optimization
    # TorchScript modules take no hooks, so nothing could gather their parameters.
    scripts = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
    scripted = {parameter for module in scripts for parameter in module.parameters()}
    resident, budget = [], zero.model_persistence_threshold
    for parameter in model.parameters():
        numel = sizes.largest([parameter])
        is_small = numel < zero.param_persistence_threshold
        if policy.weights_place is Place.DEVICE and sizes.is_only_copy_of_expert(parameter):
            resident.append(parameter)  # its shard is all of it, so a gather would only copy it
        elif parameter in scripted or (is_small and numel <= budget):
            resident.append(parameter)
            budget -= numel
    return resident


def _scopes(
    module: nn.Module, limit: int, size: _Size, repeated: bool = False
) -> Iterator[tuple[nn.Module, Parameters]]:
    """Each block with all of its parameters, and each module above the blocks with its own."""
    parameters = list(module.parameters())
    is_block = _has_forward(module) and (repeated or not _holds_blocks(module, size))
    if is_block and size(parameters) <= limit:
        yield module, parameters
        return
    yield module, _own_parameters(module)
    kinds = Counter(map(type, module.children()))
    for child in module.children():
        is_repeated = isinstance(module, _CONTAINERS) and kinds[type(child)] > 1
        yield from _scopes(child, limit, size, is_repeated)


def _holds_blocks(module: nn.Module, size: _Size) -> bool:
    return any(isinstance(m, _CONTAINERS) and size(m.parameters()) for m in module.modules())


def _own_parameters(module: nn.Module) -> Parameters:
    """Those of the module itself, and of children that only hold them, such as a ParameterList."""
    holders = (child for child in module.children() if not _has_forward(child))
    return [*module.parameters(recurse=False), *(p for m in holders for p in _own_parameters(m))]


def _has_forward(module: nn.Module) -> bool:
    return getattr_static(module, "forward") is not vars(nn.Module)["forward"]


def _merge(
    neighbours: Iterable[Parameters], limit: int, size: _Size, sizes: Sizes
) -> list[Parameters]:
    """Those of different pipeline ranks stay apart."""
    merged: list[Parameters] = []
    room = -1
    for parameters in filter(None, neighbours):
        numel = size(parameters)
        if numel > room or sizes.pipeline_rank(parameters[0]) != sizes.pipeline_rank(merged[-1][0]):
            merged.append([])
            room = limit
        merged[-1] += parameters
        room -= numel
    return merged
