"""What a candidate will take: the plan's estimate, corrected by the trials so far.

Its time is a sum of costs, and so is its memory. The plan knows how each cost differs between
candidates, but only roughly how large it is on this hardware. So each says how wrong it may be,
and the trials show how wrong it is.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from statistics import NormalDist, geometric_mean
from typing import Any, NamedTuple

import numpy as np

from anyzero.tools.plan.cluster import Cluster, Group
from anyzero.tools.plan.traffic import Payload, Traffic, rings_of
from anyzero.tools.tune.candidates import NO_OFFLOAD, Candidate
from anyzero.tools.tune.messages import Measurement, Planned, Survey
from anyzero.tools.tune.noise import noise_of

_FP32 = 4
_LAUNCHES_PER_TENSOR = 10  # in a forward and a backward
_LEAST_COMPUTE = 0.3  # of the first trial's step, however much the plan expects of the rest
_MISFIT = 0.06  # of a step's time: what the costs leave out
_MEMORY_NOISE = 0.015
_RESIDENT_NOISE = 0.025  # on the CPU, where the heap keeps some of what is freed
_FITTING_STEPS = 20
_NUDGE = 0.01
_HIDING = 0.75  # the most of a collective that is hidden, and of compute that hides one


class Cost(NamedTuple):
    """One term of an estimate. How wrong it is, in standard deviations, is its *error*."""

    expected: float
    factor: float = 1
    """What an error of 1 multiplies it by."""
    shift: float = 0
    """What an error of 1 adds to it, for a cost that may as well be a saving."""

    def at(self, error: float) -> float:
        return float(self.expected * self.factor**error + self.shift * error)


Costs = Callable[[Candidate], Mapping[str, Cost]]
Adding = Callable[[Mapping[str, float]], float]


def _sum(costs: Mapping[str, float]) -> float:
    return sum(costs.values())


def _sum_with_overlap(seconds: Mapping[str, float]) -> float:
    """Collectives run beside compute. It hides most of short ones, and only so much of long."""
    sent, room = seconds["gathers"] + seconds["reductions"], _HIDING * seconds["compute"]
    return _sum(seconds) - _HIDING * sent * room / math.hypot(sent, room)


class Estimate:
    """A sum of costs, with the errors that best explain what has been observed of it.

    A cost has one error for all candidates. Gauss-Newton steps find the likeliest errors, and their
    curvature there says how certain they are.
    """

    def __init__(
        self,
        costs: Costs,
        observed: Mapping[Candidate, float],
        misfit: float,
        add: Adding = _sum,
        noises: Mapping[Candidate, float] | None = None,
    ) -> None:
        """`misfit` is the share of a true value that no cost explains. `noises` has the share by
        which each observation may differ from the true value."""
        self._costs, self._misfit, self._add = cache(costs), misfit, add
        self._observed = observed
        self._variances = {c: misfit**2 + (noises[c] ** 2 if noises else 0) for c in observed}
        self._names = list({name: None for each in observed for name in self._costs(each)})
        self._errors = np.zeros(len(self._names))
        targets = np.log(list(observed.values()))
        weights = 1 / np.array(list(self._variances.values()))
        for _ in range(_FITTING_STEPS):
            values, slopes, _ = map(np.array, zip(*map(self._linearised, observed), strict=True))
            weighted = slopes.T * weights
            self._covariance = np.linalg.inv(np.eye(len(self._names)) + weighted @ slopes)
            step = self._covariance @ (weighted @ (targets - values) - self._errors)
            self._errors += step / max(1, 2 * np.abs(step).max())

    def logarithm(self, candidate: Candidate) -> NormalDist:
        """Of one that has not been observed."""
        value, slopes, unobserved = self._linearised(candidate)
        variance = slopes @ self._covariance @ slopes + unobserved + self._misfit**2
        return NormalDist(value, math.sqrt(variance))

    def corrected(self, candidate: Candidate) -> float:
        """Of one that has. The noisier its observation, the more the others' count instead."""
        trust, fitted = self._misfit**2 / self._variances[candidate], self.likeliest(candidate)
        return float(fitted * (self._observed[candidate] / fitted) ** trust)

    def likeliest(self, candidate: Candidate) -> float:
        return math.exp(self._linearised(candidate)[0])

    def chance_below(self, candidate: Candidate, value: float) -> float:
        return self.logarithm(candidate).cdf(math.log(value))

    def prior(self, candidate: Candidate) -> float:
        """What the plan alone expects."""
        return self._add({name: cost.expected for name, cost in self._costs(candidate).items()})

    def _linearised(self, candidate: Candidate) -> tuple[float, Any, float]:
        """The sum's logarithm, its slope by each error, and the variance from costs never seen."""
        costs, errors = self._costs(candidate), dict(zip(self._names, self._errors, strict=True))
        values = {name: cost.at(errors.get(name, 0)) for name, cost in costs.items()}
        added = self._add(values)
        total, slopes = max(added, 0.01 * self.prior(candidate)), {}
        for name, cost in costs.items():
            nudged = values | {name: cost.at(errors.get(name, 0) + _NUDGE)}
            slopes[name] = (self._add(nudged) - added) / _NUDGE / total
        seen = np.array([slopes.pop(name, 0) for name in self._names])
        return math.log(total), seen, sum(slope**2 for slope in slopes.values())


def step_times(
    survey: Survey, cluster: Cluster, runs: Mapping[Candidate, list[Measurement]]
) -> Estimate:
    """In seconds. At least one candidate must have been measured."""
    first, (measurement, *_) = next(iter(runs.items()))
    overhead = sum(cost.expected for cost in _overheads(survey, cluster, first).values())
    scale = min(1, (1 - _LEAST_COMPUTE) * measurement.seconds / overhead)
    shares = sum(cost.expected for cost in _shares_of_compute(first).values())
    compute = (measurement.seconds - scale * overhead) / shares

    def costs(candidate: Candidate) -> dict[str, Cost]:
        overheads = _overheads(survey, cluster, candidate)
        return _scaled(overheads, scale) | _scaled(_shares_of_compute(candidate), compute)

    # In shared memory, the ranks' own cores do the sending.
    overlaps = not survey.hardware.device_is_host or cluster.ranks > cluster.ranks_per_host
    seconds = {c: geometric_mean(each.seconds for each in trials) for c, trials in runs.items()}
    noise = noise_of(list(runs.values()))
    noises = {candidate: noise / math.sqrt(len(trials)) for candidate, trials in runs.items()}
    return Estimate(costs, seconds, _MISFIT, _sum_with_overlap if overlaps else _sum, noises)


def peaks(
    survey: Survey,
    planned: Callable[[Candidate], Planned],
    measured: Mapping[Candidate, Measurement],
    out_of_memory: list[Candidate],
) -> Estimate:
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

    # On the CPU, the first forward also brings in libraries' code, which counts as resident.
    doubt = 2.5 if survey.hardware.device_is_host else 1.6

    def costs(candidate: Candidate) -> dict[str, Cost]:
        state, layout = planned(candidate).device, candidate.layout
        kept = per_sample * samples(candidate) * (kept_share if candidate.recompute else 1)
        return {
            "constant": Cost(constant, shift=rest / 2),
            "state": Cost(state, 1.15),
            f"activations {candidate.recompute}": Cost(kept, doubt),
            f"stage {layout.stage} {layout.offload}": Cost(0, shift=0.15 * state),
            "accumulating": Cost(0, shift=0.2 * state * (candidate.accumulation > 1)),
            f"mesh {layout.mesh}": Cost(0, shift=0.2 * (kept + state) * bool(layout.mesh)),
        }

    observed = {candidate: float(each.peak) for candidate, each in measured.items()}
    noise = _RESIDENT_NOISE if survey.hardware.device_is_host else _MEMORY_NOISE
    estimate, full = Estimate(costs, observed, noise), survey.hardware.rank_memory
    # Of one that ran out, it is only known that it needs more than there is.
    surprises = {c: 1.05 * full for c in out_of_memory if estimate.likeliest(c) < full}
    return Estimate(costs, observed | surprises, noise)


def _scaled(costs: Mapping[str, Cost], scale: float) -> dict[str, Cost]:
    return {name: Cost(scale * c.expected, c.factor, scale * c.shift) for name, c in costs.items()}


def _shares_of_compute(candidate: Candidate) -> dict[str, Cost]:
    """The costs that only a trial can size, as multiples of the model's forward and backward."""
    layout = candidate.layout
    costs = {
        "compute": Cost(1, 2),
        "recomputation": Cost(0.25 * candidate.recompute, 1.8),
        # Small products do not fill a device, but large ones overflow its caches.
        "small batches": Cost(0.25 / candidate.micro_batch, 2.5),
        "large batches": Cost(0, shift=0.03 * math.log2(candidate.micro_batch)),
        f"stage {layout.stage}": Cost(0.01 * layout.stage, shift=0.03),
    }
    for axis, size in layout.mesh.items():
        costs[axis] = Cost(0.1 * math.log2(size), shift=0.15 * math.log2(size))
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
    return {name: Cost(value, 3) for name, value in seconds.items()}
