"""The bytes that one rank will need, from the blueprint that its engine would follow."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from anyzero.config import parse_config
from anyzero.hal.ops.reference import PIECE
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.zero.offload import staging
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.ring import SLOTS
from anyzero.zero.owners import shape_of
from anyzero.zero.plan.blueprint import Blueprint, FlatPlan
from anyzero.zero.plan.policy import Policy


@dataclass(frozen=True)
class Needs:
    """The bytes that one rank needs in each kind of memory, apart from activations."""

    state: Counter[Place]
    """Weights, gradients and optimizer state."""
    working: int
    """On the device at the peak: mostly gathered weights, and gradients yet to be reduced."""
    buffers: int
    """In host memory: the ring, and the other buffers that offloaded state passes through."""
    device_is_host: bool

    @property
    def device(self) -> int:
        buffers = self.buffers if self.device_is_host else 0
        return self.state[Place.DEVICE] + self.working + buffers

    @property
    def host(self) -> int:
        return 0 if self.device_is_host else self.state[Place.HOST] + self.buffers

    @property
    def disk(self) -> int:
        return self.state[Place.DISK]


def needs_of(
    model: nn.Module,
    config: dict[str, Any],
    state_tensors: int,
    ranks: int,
    *,
    device_is_host: bool = False,
    overlaps: bool = True,
    has_kernels: bool = True,
) -> Needs:
    """`overlaps` is whether collectives run beside compute, as all but shared memory's do."""
    policy = Policy(parse_config(config), config["gradient_accumulation_steps"], device_is_host)
    trainable = {p for p in model.parameters() if p.requires_grad}
    blueprint = Blueprint(model, trainable, policy, ModelSpecs(MeshShape.data_parallel(ranks)))
    in_step = 0 if has_kernels else _peak_of_reference_step(blueprint, state_tensors)
    return Needs(
        blueprint.bytes_per_rank(state_tensors),
        max(_peak_of_backward(blueprint, model, overlaps), in_step),
        _ring_bytes(blueprint, state_tensors) + _staging_bytes(blueprint),
        device_is_host,
    )


def _peak_of_backward(blueprint: Blueprint, model: nn.Module, overlaps: bool) -> int:
    """The most device memory that gathered weights and unreduced gradients take at one time."""
    policy, units = blueprint.policy, _units_in_backward(blueprint)
    wholes = [_whole_gradient_bytes(unit, policy) for unit in units]
    # A bucket of small parameters fills a little in each of many units.
    buckets = [flat for flat in blueprint.flats if flat.unit is None and policy.shards_weights]
    bucket = max((_whole_gradient_bytes([flat], policy) for flat in buckets), default=0)
    # Autograd keeps a tied parameter's gradient until backward has been through all of its uses.
    waiting = {p: shape_of(p).numel() * blueprint.dtypes[p].itemsize for p in _tied(model)}
    peak = 0
    for index, unit in enumerate(units):
        gathered = [flat for flat in unit if flat.unit is not None]
        ahead = gathered + (units[index + 1] if gathered and units[index + 1 :] else [])
        live = sum(flat.layout.size for flat in ahead)
        if overlaps and live <= policy.config.zero_optimization.max_live_parameters:
            gathered = ahead
        # Behind this unit's gradient, one is being reduced and one is leaving the device.
        behind = overlaps + any(flat.places.optimizer is not Place.DEVICE for flat in unit)
        newest = 0
        for flat in (flat for flat in unit if flat.trainable):
            for parameter in flat.parameters:
                waiting.pop(parameter, None)
                newest = max(newest, shape_of(parameter).numel() * flat.dtype.itemsize)
        weights = sum(flat.layout.size * flat.dtype.itemsize for flat in gathered)
        gradients = sum(wholes[max(0, index - behind) : index + 1]) + sum(waiting.values())
        peak = max(peak, weights + gradients + newest)
    return peak + bucket


def _peak_of_reference_step(blueprint: Blueprint, state_tensors: int) -> int:
    """The temporaries of a step without kernels: about two copies of each result."""
    lengths = (
        min(segment.stop - segment.start, _owned(flat, blueprint.policy), PIECE)
        for flat in blueprint.flats
        if flat.trainable and flat.places.optimizer is Place.DEVICE
        for segment in flat.layout.segments
    )
    return 2 * (1 + state_tensors) * max(lengths, default=0) * torch.float32.itemsize


def _owned(flat: FlatPlan, policy: Policy) -> int:
    return flat.layout.shard_size if policy.shards_optimizer else flat.layout.size


def _units_in_backward(blueprint: Blueprint) -> list[list[FlatPlan]]:
    """Where weights stay whole, each bucket of gradients counts as a unit."""
    units = defaultdict[int, list[FlatPlan]](list)
    for flat in blueprint.flats:
        if flat.unit is not None:
            units[flat.unit].append(flat)
    return (list(units.values()) or [[flat] for flat in blueprint.flats if flat.trainable])[::-1]


def _whole_gradient_bytes(flats: Iterable[FlatPlan], policy: Policy) -> int:
    """Below stage 2 they are there all along, as part of the state."""
    trained = (flat for flat in flats if flat.trainable and policy.shards_gradients)
    return sum(flat.layout.size * policy.reduction_dtype(flat.dtype).itemsize for flat in trained)


def _tied(model: nn.Module) -> set[nn.Parameter]:
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in uses.items() if count > 1 and parameter.requires_grad}


def _ring_bytes(blueprint: Blueprint, state_tensors: int) -> int:
    """The host memory of the ring, which offloaded state passes through in the step.

    Chunks take its slots in turn. A slot has a buffer for each operand not in host memory.
    """
    policy, largest, jobs = blueprint.policy, Counter[tuple[int, int]](), 0
    memory = Place.DEVICE if policy.device_is_host else Place.HOST
    for flat in _offloaded(blueprint):
        weights, optimizer = flat.places
        master = (weights if flat.shares_master else optimizer, flat.exact_dtype)
        if policy.shards_gradients:
            gradient = (optimizer, policy.gradient_shard_dtype(flat.dtype))
        else:
            gradient = (Place.DEVICE, policy.reduction_dtype(flat.dtype))
        operands = [master, gradient, *[(optimizer, flat.exact_dtype)] * state_tensors]
        if not flat.shares_master:
            operands.append((weights, flat.dtype))
        part, chunk = flat.layout.shard_size, staging.CHUNK
        for job, start in enumerate(range(0, part, chunk)[:SLOTS], start=jobs):
            largest |= Counter(
                {
                    (job % SLOTS, position): min(chunk, part - start) * dtype.itemsize
                    for position, (place, dtype) in enumerate(operands)
                    if place is not memory
                }
            )
        jobs += -(-part // chunk)
    return largest.total()


def _staging_bytes(blueprint: Blueprint) -> int:
    """The host memory for transfers outside the step: one buffer for each kind of transfer."""
    policy, largest = blueprint.policy, Counter[str]()
    for flat in blueprint.flats:
        if flat.places.weights is Place.DISK:
            size = _chunk(flat) * flat.dtype.itemsize
            largest |= Counter(first_weights=size, fetched_weights=size)
    for flat in _offloaded(blueprint):
        chunk, on_disk = _chunk(flat), flat.places.optimizer is Place.DISK
        if on_disk and not flat.shares_master:
            largest |= Counter(first_master=chunk * flat.exact_dtype.itemsize)
        if policy.shards_gradients and on_disk:
            largest |= Counter(sum=chunk * policy.gradient_shard_dtype(flat.dtype).itemsize)
        if policy.shards_gradients and policy.accumulation_steps > 1 and not policy.device_is_host:
            largest |= Counter(addend=chunk * policy.reduction_dtype(flat.dtype).itemsize)
    return largest.total()


def _offloaded(blueprint: Blueprint) -> list[FlatPlan]:
    return [flat for flat in blueprint.flats if flat.places.optimizer is not Place.DEVICE]


def _chunk(flat: FlatPlan) -> int:
    return min(staging.CHUNK, flat.layout.shard_size)
