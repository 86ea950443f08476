"""The host memory that offloaded state passes through."""

from collections import Counter

from anyzero.zero.offload import staging
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.ring import SLOTS
from anyzero.zero.plan.blueprint import Blueprint, FlatPlan


def ring_bytes(blueprint: Blueprint, state_tensors: int) -> int:
    """Chunks take the slots in turn. A slot has a buffer for each operand not in host memory."""
    policy, largest, jobs = blueprint.policy, Counter[tuple[int, int]](), 0
    memory = Place.DEVICE if policy.device_is_host else Place.HOST
    for flat in _offloaded(blueprint):
        weights, optimizer = flat.places
        operands = [
            (weights if flat.shares_master else optimizer, flat.exact_dtype),
            (optimizer, policy.gradient_shard_dtype(flat.dtype))
            if policy.shards_gradients
            else (Place.DEVICE, policy.reduction_dtype(flat.dtype)),
            *[(optimizer, flat.exact_dtype)] * state_tensors,
            *[(weights, flat.dtype)] * (not flat.shares_master),
        ]
        part, chunk = flat.layout.part_size, staging.CHUNK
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


def staging_bytes(blueprint: Blueprint) -> int:
    """Outside the step, a thread has a buffer for each kind of transfer that it makes."""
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
    return min(staging.CHUNK, flat.layout.part_size)
