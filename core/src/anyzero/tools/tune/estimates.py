"""What a candidate will take: the plan's estimate, corrected by the trials so far.

Its time is a sum of costs, and so is its memory. The plan knows how each cost differs between
candidates, but only roughly how large it is on this hardware. So each has a factor with a mean and
a spread, and Bayesian linear regression fits the factors to the trials.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from anyzero.tools.plan.cluster import Cluster, Group
from anyzero.tools.plan.traffic import Payload, Traffic, rings_of
from anyzero.tools.tune.candidates import NO_OFFLOAD, Candidate
from anyzero.tools.tune.messages import Measurement, Planned, Survey

_FP32 = 4
_LAUNCHES_PER_TENSOR = 10  # in a forward and a backward
_LEAST_COMPUTE = 0.3  # of the first trial's step, however much the plan expects of the rest
_NOISE = 0.03  # of a step's time between two runs, and also of what the costs leave out
_MEMORY_NOISE = 0.02


class Cost(NamedTuple):
    """One term of an estimate."""

    expected: float
    spread: float
    """A standard deviation. It has a sign, so that it can say how candidates vary together."""


Costs = Callable[[Candidate], Mapping[str, Cost]]


class Regression:
    """A sum of costs, given what has been observed of it."""

    def __init__(self, costs: Costs, observed: Mapping[Candidate, float], noise: float) -> None:
        """`noise` is the share of a value that no cost explains."""
        self._costs, self._observed, self._noise = cache(costs), list(observed), noise
        values = np.array(list(observed.values()))
        covariance = np.array([self._covariances(candidate) for candidate in observed])
        self._inverse = np.linalg.inv(covariance + np.diag((noise * values) ** 2))
        self._weights = self._inverse @ (values - [self._prior(c) for c in observed])

    def __call__(self, candidate: Candidate) -> NormalDist:
        shared = np.array(self._covariances(candidate))
        mean = max(self._prior(candidate) + shared @ self._weights, 0.1 * self._prior(candidate))
        variance = self._covariance(candidate, candidate) - shared @ self._inverse @ shared
        return NormalDist(mean, math.sqrt(max(0, variance) + (self._noise * mean) ** 2))

    def _prior(self, candidate: Candidate) -> float:
        return sum(cost.expected for cost in self._costs(candidate).values())

    def _covariances(self, candidate: Candidate) -> list[float]:
        return [self._covariance(candidate, other) for other in self._observed]

    def _covariance(self, first: Candidate, second: Candidate) -> float:
        ours, theirs = self._costs(first), self._costs(second)
        return sum(ours[name].spread * theirs[name].spread for name in ours.keys() & theirs.keys())


def step_times(
    survey: Survey, cluster: Cluster, measured: Mapping[Candidate, Measurement]
) -> Regression:
    """In seconds. At least one candidate must have been measured."""
    first, measurement = next(iter(measured.items()))
    overhead = sum(cost.expected for cost in _overheads(survey, cluster, first).values())
    scale = min(1, (1 - _LEAST_COMPUTE) * measurement.seconds / overhead)
    shares = sum(cost.expected for cost in _shares_of_compute(first).values())
    compute = (measurement.seconds - scale * overhead) / shares

    def costs(candidate: Candidate) -> dict[str, Cost]:
        overheads = _overheads(survey, cluster, candidate)
        return _scaled(overheads, scale) | _scaled(_shares_of_compute(candidate), compute)

    return Regression(costs, {c: each.seconds for c, each in measured.items()}, _NOISE)


def peaks(
    survey: Survey,
    planned: Callable[[Candidate], Planned],
    measured: Mapping[Candidate, Measurement],
    out_of_memory: list[Candidate],
) -> Regression:
    """In bytes. At least one candidate must have been measured."""
    first, measurement = next(iter(measured.items()))
    rest = measurement.peak - survey.hardware.other_memory - planned(first).device
    rest = max(rest, measurement.peak // 20)
    activations = min(max(measurement.activations, rest // 10), rest)
    kept_share = min(1, 0.1 + 1.5 / survey.model.blocks)  # the inputs, and one block at work

    def samples(candidate: Candidate) -> float:
        layout = candidate.layout
        return candidate.micro_batch / layout.sp * (1 + 1 / layout.tp) / 2

    per_sample = activations / samples(first) / (kept_share if first.recompute else 1)
    constant = measurement.peak - planned(first).device - activations

    def costs(candidate: Candidate) -> dict[str, Cost]:
        state, layout = planned(candidate).device, candidate.layout
        whole = per_sample * samples(candidate)
        kept = whole * (kept_share if candidate.recompute else 1)
        return {
            "constant": Cost(constant, rest),
            "state": Cost(state, 0.15 * state),
            "activations": Cost(kept, 0.4 * kept),
            "recomputed": Cost(0, 0.15 * whole * candidate.recompute),
            f"stage {layout.stage} {layout.offload}": Cost(0, 0.1 * state),
            f"mesh {layout.mesh}": Cost(0, 0.2 * (kept + state) * bool(layout.mesh)),
        }

    observed = {candidate: float(each.peak) for candidate, each in measured.items()}
    estimate, full = Regression(costs, observed, _MEMORY_NOISE), survey.hardware.rank_memory
    # Of one that ran out, it is only known that it needs more than there is.
    surprises = {c: 1.05 * full for c in out_of_memory if estimate(c).mean < full}
    return Regression(costs, observed | surprises, _MEMORY_NOISE)


def _scaled(costs: Mapping[str, Cost], factor: float) -> dict[str, Cost]:
    return {name: Cost(factor * mean, factor * spread) for name, (mean, spread) in costs.items()}


def _shares_of_compute(candidate: Candidate) -> dict[str, Cost]:
    """The costs that only a trial can size, as multiples of the model's forward and backward."""
    layout = candidate.layout
    costs = {
        "compute": Cost(1, 0.5),
        "recomputation": Cost(0.3 * candidate.recompute, 0.1 * candidate.recompute),
        # Small products do not fill a device, but large ones overflow its caches.
        "small batches": Cost(0.15 / candidate.micro_batch, 0.2 / candidate.micro_batch),
        "large batches": Cost(0, 0.04 * math.log2(candidate.micro_batch)),
        f"stage {layout.stage}": Cost(0.01 * layout.stage, 0.03),
    }
    for axis, size in layout.mesh.items():
        costs[axis] = Cost(0.1 * math.log2(size), 0.15 * math.log2(size))
    return costs


def _overheads(survey: Survey, cluster: Cluster, candidate: Candidate) -> dict[str, Cost]:
    """The seconds of a step that go into moving the model's state about."""
    model, layout, passes = survey.model, candidate.layout, candidate.accumulation
    given = survey.given.layout
    replicas = survey.replicas * given.tp * given.sp // (layout.tp * layout.sp)
    shards, share = replicas * layout.sp, layout.sp * replicas / survey.hardware.ranks
    weights, trained = share * model.weight_bytes, share * model.trained_bytes
    wide = share * model.trained * _FP32
    reductions = passes if layout.stage >= 2 else 1

    # Below stage 2, micro-batches are added up in fp32, and that is what is sent.
    payload = Payload(weights, trained, wide if reductions < passes else trained, model.blocks)
    hpz = layout.hpz if 1 < layout.hpz < shards else None
    traffic = Traffic.of(cluster, rings_of(layout.stage, Group(shards, layout.tp), hpz), payload)
    launches = model.tensors * _LAUNCHES_PER_TENSOR * cluster.launch_latency
    state = 2 * wide * (1 + model.state_tensors) / (shards if layout.stage else 1)
    seconds = {
        "passes": passes * ((2 * weights + trained + wide) / cluster.memory_bandwidth + launches),
        "update": state / cluster.memory_bandwidth,
    }
    sent = {
        "gathers": 2 * passes * traffic.gather,
        "reductions": reductions * traffic.reduction + traffic.after_step,
    }
    # An offloaded step's gradients go to the host, and its state is updated there.
    moved = {
        "optimizer": (reductions + 1) * trained / shards,
        "weights": 2 * passes * weights / shards,
    }
    for name, place in zip(moved, layout.offload, strict=True):
        nbytes = moved[name] + state * (name == "optimizer")
        if place != NO_OFFLOAD and not survey.hardware.device_is_host:
            seconds[f"{name} on the host"] = nbytes / cluster.host_bandwidth
        if place == "nvme":
            seconds[f"{name} on disk"] = nbytes * cluster.ranks_per_host / cluster.disk_bandwidth
    # Except in shared memory, collectives run beside compute, which hides some of their time.
    is_hidden = not survey.hardware.device_is_host or cluster.ranks > cluster.ranks_per_host
    seconds |= {name: value / (2 if is_hidden else 1) for name, value in sent.items()}
    return {name: Cost(value, 0.7 * value) for name, value in seconds.items()}
