"""The device memory that comes and goes during a step, apart from activations."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import nn

from anyzero.hal.ops.reference import PIECE
from anyzero.zero.offload.places import Place
from anyzero.zero.owners import shape_of
from anyzero.zero.plan.blueprint import Blueprint, FlatPlan
from anyzero.zero.plan.policy import Policy


def peak_of_backward(blueprint: Blueprint, model: nn.Module, overlaps: bool) -> int:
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


def peak_of_reference_step(blueprint: Blueprint, state_tensors: int) -> int:
    """A kernel needs nothing. Torch's operators make about two copies of each of their results."""
    lengths = (
        min(segment.stop - segment.start, _owned(flat, blueprint.policy), PIECE)
        for flat in blueprint.flats
        if flat.trainable and flat.places.optimizer is Place.DEVICE
        for segment in flat.layout.segments
    )
    return 2 * (1 + state_tensors) * max(lengths, default=0) * torch.float32.itemsize


def _owned(flat: FlatPlan, policy: Policy) -> int:
    return flat.layout.part_size if policy.shards_optimizer else flat.layout.size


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
