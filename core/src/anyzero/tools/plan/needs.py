"""The bytes that one rank will need, from the blueprint that its engine would follow."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero.config import parse_config
from anyzero.hal.ops.narrow import STATE_BLOCK
from anyzero.hal.ops.reference import PIECE
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.optim.one_bit import memory as one_bit
from anyzero.tools.plan.activations import Activations
from anyzero.tools.plan.quantised_collectives import reduction_bytes
from anyzero.zero.offload import staging
from anyzero.zero.offload.arrays import in_whole_pages
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.read_ahead import read_ahead_bytes
from anyzero.zero.offload.ring import SLOTS
from anyzero.zero.owners import shape_of
from anyzero.zero.plan.blueprint import Blueprint, FlatPlan
from anyzero.zero.plan.encodings import WEIGHTS
from anyzero.zero.plan.narrow import state_bytes
from anyzero.zero.plan.policy import Policy
from anyzero.zero.plan.residency import MOST_UNITS_AHEAD, prefetch_size, units_kept


class BackendSizes(NamedTuple):
    """The elements in a bucket and those gathered ahead, where the config gives no size."""

    bucket: int
    prefetch: int


HOST_SIZES, GPU_SIZES = BackendSizes(1 << 22, 0), BackendSizes(1 << 25, 1 << 24)


@dataclass(frozen=True)
class Needs:
    """The bytes that one rank needs in each kind of memory."""

    state: Counter[Place]
    """Weights, gradients and optimizer state."""
    working: int
    """On the device at the peak: mostly gathered weights, and gradients yet to be reduced."""
    buffers: int
    """In host memory: the ring, and the other buffers that offloaded state passes through."""
    device_is_host: bool
    activations: int = 0
    """What a micro-batch adds to the device's peak, if its size is known."""

    @property
    def device(self) -> int:
        buffers = self.buffers if self.device_is_host else 0
        return self.state[Place.DEVICE] + self.working + self.activations + buffers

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
    activations: Activations | None = None,
    sizes: BackendSizes = HOST_SIZES,
    specs: ModelSpecs | None = None,
) -> Needs:
    """`overlaps` is whether collectives run beside compute, as all but shared memory's do.

    A model that has been cut down to one rank's boxes comes with its `specs`.
    """
    specs = specs or ModelSpecs(MeshShape.data_parallel(ranks))
    steps = config["gradient_accumulation_steps"]
    policy = Policy(parse_config(config), steps, device_is_host, default_bucket_size=sizes.bucket)
    policy = replace(policy, replicates_weights=specs.mesh.size_of(["dp_replicate"]) > 1)
    trainable = {p for p in model.parameters() if p.requires_grad}
    blueprint = Blueprint(model, trainable, policy, specs)
    in_step = 0 if has_kernels else _peak_of_reference_step(blueprint, state_tensors)
    state = blueprint.bytes_per_rank(state_tensors)
    if one_bit.is_named_in(policy.config):
        state[Place.DEVICE] += one_bit.error_bytes(blueprint, ranks)
        in_step = one_bit.peak_of_step(blueprint)
    gathered = _gathered_bytes(blueprint, ranks, overlaps, sizes.prefetch)
    peak_of_backward = partial(_peak_of_backward, blueprint, model, overlaps, gathered)
    working = max(peak_of_backward(None), in_step)
    peak = peak_of_backward(activations) if activations else 0
    return Needs(
        state,
        working,
        _ring_bytes(blueprint, state_tensors) + _staging_bytes(blueprint),
        device_is_host,
        max(0, peak - working),
    )


def _peak_of_backward(
    blueprint: Blueprint,
    model: nn.Module,
    overlaps: bool,
    gathered: list[int],
    activations: Activations | None,
) -> int:
    """The most device memory that gathered weights and unreduced gradients take at one time.

    With `activations`, it has those too. They shrink as backward goes, so the peaks do not add.
    """
    policy, units = blueprint.policy, _units_in_backward(blueprint)
    wholes = [_whole_gradient_bytes(unit, policy) for unit in units]
    # A bucket of small parameters fills a little in each of many units.
    has_units = any(flat.unit is not None for flat in blueprint.flats) or policy.shards_weights
    buckets = [flat for flat in blueprint.flats if flat.unit is None and has_units]
    bucket = max((_whole_gradient_bytes([flat], policy) for flat in buckets), default=0)
    # Autograd keeps a tied parameter's gradient until backward has been through all of its uses.
    waiting = {p: shape_of(p).numel() * blueprint.dtypes[p].itemsize for p in _tied(model)}
    peak, alive = 0, activations and _activations_by_unit(units, model, activations)
    for index, unit in enumerate(units):
        # Behind this unit's gradient, one is being reduced and one is leaving the device.
        behind = overlaps + any(flat.places.optimizer is not Place.DEVICE for flat in unit)
        newest = 0
        for flat in (flat for flat in unit if flat.trainable):
            for parameter in flat.parameters:
                waiting.pop(parameter, None)
                newest = max(newest, shape_of(parameter).numel() * flat.dtype.itemsize)
        gradients = sum(wholes[max(0, index - behind) : index + 1])
        if alive:
            before_any, after_some = alive[index]
            in_autograd = max(before_any - wholes[index], after_some)
        else:
            in_autograd = newest + sum(waiting.values())
        gradients += reduction_bytes(unit, policy)
        peak = max(peak, gathered[index] + gradients + in_autograd)
    return peak + bucket


def _gathered_bytes(blueprint: Blueprint, ranks: int, overlaps: bool, prefetch: int) -> list[int]:
    """While backward is in each unit: that one, those ahead of it, and those that are kept."""
    zero, units = blueprint.policy.config.zero_optimization, _units_in_backward(blueprint)
    if not any(flat.unit is not None for flat in blueprint.flats):
        return [0] * len(units)
    numels = [sum(flat.layout.size for flat in unit) for unit in units]
    nbytes = [sum(flat.layout.size * flat.dtype.itemsize for flat in unit) for unit in units]
    kept = {len(units) - 1 - index for index in units_kept(zero, units[::-1])}
    most_ahead = prefetch_size(zero, prefetch, sum(numels))
    reads_ahead = ranks > 1 and blueprint.policy.weights_place is not Place.DEVICE
    # Encoded weights come as records, which are freed once they are decoded.
    stored = [sum(map(_stored_bytes, unit)) for unit in units]
    records = [
        sum(_stored_bytes(f) for f in unit if f.format and not f.keeps_whole) for unit in units
    ]
    ahead = [sum(_stored_bytes(f) for f in unit if not f.keeps_whole) for unit in units]
    for index, unit in enumerate(units):  # rounded weights wait for their use as records too
        ahead[index] += sum(WEIGHTS.nbytes(f.layout.size) for f in unit if f.rounds.weights)
    totals = []
    for index in range(len(units)):
        stop, last = index + 1, min(len(units), index + 1 + MOST_UNITS_AHEAD * overlaps)
        while stop < last and sum(numels[index : stop + 1]) <= zero.max_live_parameters:
            if stop > index + 1 and sum(numels[index + 1 : stop + 1]) > most_ahead:
                break
            stop += 1
        partition = stored[stop] // ranks if reads_ahead and index + 1 < stop < len(units) else 0
        whole = sum(nbytes[unit] for unit in kept | {index}) + records[index]
        coming = sum(ahead[unit] for unit in range(index + 1, stop) if unit not in kept)
        totals.append(whole + coming + partition)
    return totals


def _stored_bytes(flat: FlatPlan) -> int:
    stored = flat.as_stored()
    return stored.layout.size * stored.dtype.itemsize


def _activations_by_unit(
    units: list[list[FlatPlan]], model: nn.Module, activations: Activations
) -> list[tuple[int, int]]:
    """The most that is alive until a unit's first gradient comes, and the most after that.

    A parameter that is in no unit counts with the last one before it, as an adapter does with the
    layer that it adapts. A unit with no gradient runs while the next one's first is awaited.
    """
    places: dict[torch.Tensor, int]
    places = {p: i for i, unit in enumerate(units) for flat in unit for p in flat.parameters}
    place = len(units) - 1
    for each in model.parameters():
        place = places.setdefault(each, place)
    peaks = defaultdict[int, list[int]](list)
    for parameter, peak in activations.items():
        peaks[places[parameter]].append(peak)
    by_unit, first = [], 0
    for index in reversed(range(len(units))):
        first, *later = peaks[index] or [first]
        by_unit.append((first, max(later, default=0)))
    return by_unit[::-1]


def _peak_of_reference_step(blueprint: Blueprint, state_tensors: int) -> int:
    """The temporaries of a step without kernels: about two copies of each result.

    Narrow state is widened first, and rounding it takes a few more.
    """
    copies = 2 * (1 + state_tensors) + 8 * bool(blueprint.policy.config.narrow_keys)
    lengths = (
        min(segment.stop - segment.start, _owned(flat, blueprint.policy), PIECE)
        for flat in blueprint.flats
        if flat.trainable and flat.places.optimizer is Place.DEVICE
        for segment in flat.layout.segments
    )
    return copies * max(lengths, default=0) * torch.float32.itemsize


def _owned(flat: FlatPlan, policy: Policy) -> int:
    return flat.layout.shard_size if policy.shards_optimizer else flat.layout.size


def _units_in_backward(blueprint: Blueprint) -> list[list[FlatPlan]]:
    """Where weights stay whole, each bucket of gradients counts as a unit."""
    units = defaultdict[int, list[FlatPlan]](list)
    flats = [flat for flat in blueprint.flats if not flat.is_absent]
    for flat in flats:
        if flat.unit is not None:
            units[flat.unit].append(flat)
    return (list(units.values()) or [[flat] for flat in flats if flat.trainable])[::-1]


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
        master = (weights if flat.shares_master else optimizer, flat.master_dtype.itemsize)
        if policy.shards_gradients:
            gradient = (optimizer, policy.gradient_shard_dtype(flat.dtype).itemsize)
        else:
            gradient = (Place.DEVICE, policy.reduction_dtype(flat.dtype).itemsize)
        state = (optimizer, state_bytes(policy.config, STATE_BLOCK, flat.exact_dtype) / STATE_BLOCK)
        operands = [master, gradient, *[state] * state_tensors]
        if not flat.shares_master:
            operands.append((weights, flat.dtype.itemsize))
        part, chunk = flat.layout.shard_size, staging.CHUNK
        for job, start in enumerate(range(0, part, chunk)[:SLOTS], start=jobs):
            largest |= Counter(
                {
                    (job % SLOTS, position): int(min(chunk, part - start) * size)
                    for position, (place, size) in enumerate(operands)
                    if place is not memory
                }
            )
        jobs += -(-part // chunk)
    return largest.total()


def _staging_bytes(blueprint: Blueprint) -> int:
    """The host memory for transfers outside the step: one buffer for each kind of transfer."""
    policy, largest = blueprint.policy, Counter[str]()
    for flat in map(FlatPlan.as_stored, blueprint.flats):
        if flat.places.weights is Place.DISK:
            size = _chunk(flat) * flat.dtype.itemsize
            largest |= Counter(first_weights=size, fetched_weights=size)
    for flat in _offloaded(blueprint):
        chunk, on_disk = _chunk(flat), flat.places.optimizer is Place.DISK
        if on_disk and not flat.shares_master:
            largest |= Counter(first_master=chunk * flat.master_dtype.itemsize)
        if policy.shards_gradients and on_disk:
            largest |= Counter(sum=chunk * policy.gradient_shard_dtype(flat.dtype).itemsize)
        if policy.shards_gradients and policy.accumulation_steps > 1 and not policy.device_is_host:
            largest |= Counter(addend=chunk * policy.reduction_dtype(flat.dtype).itemsize)
    in_files = blueprint.weight_bytes(padded=in_whole_pages)[Place.DISK]
    if in_files and not any(flat.trainable for flat in blueprint.flats):
        largest["fetched_weights"] = read_ahead_bytes(in_files)
    return largest.total()


def _offloaded(blueprint: Blueprint) -> list[FlatPlan]:
    return [flat for flat in blueprint.flats if flat.places.optimizer is not Place.DEVICE]


def _chunk(flat: FlatPlan) -> int:
    return min(staging.CHUNK, flat.layout.shard_size)
