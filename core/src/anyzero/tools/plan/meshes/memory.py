"""Count the memory that a strategy takes at its peak, on the rank that needs the most."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from operator import le
from typing import NamedTuple

import torch

from anyzero.mesh.axes import MeshShape
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.mesh.param_spec import Box, ParamSpec
from anyzero.parallel.pipeline.schedules.schedule import Kind
from anyzero.tools.plan.activations import LiveBytes, play_back
from anyzero.tools.plan.machine import Machine
from anyzero.tools.plan.meshes.loads import Loads, Parameters
from anyzero.tools.plan.meshes.splits import Shares, Splits
from anyzero.tools.plan.meshes.strategies import Order, Sharding, Slicing, Strategy
from anyzero.tools.plan.needs import Needs, needs_of
from anyzero.tools.plan.setups import Training
from anyzero.tools.plan.trace import Trace

_FP32 = 4


class _StageBytes(NamedTuple):
    """What one micro-batch has alive in one stage."""

    kept: float
    """From its forward to its backward."""
    waiting: float
    """From its backward to its weight gradients, where those wait."""
    peak: float
    """During its forward or its backward."""


class _Moment(NamedTuple):
    """The start of a stage's backward, with the other micro-batches that its rank has then."""

    stage: int
    kept: tuple[tuple[int, int], ...]
    """Each stage, with how many are waiting for their backward there."""
    waiting: tuple[tuple[int, int], ...]
    """Each stage, with how many are waiting for their weight gradients."""

    def is_within(self, other: "_Moment") -> bool:
        """Whether another of the same stage has at least as many of everything."""
        return all(map(le, self.kept + self.waiting, other.kept + other.waiting))


class Memory:
    """The counts for one model on one machine.

    The real count makes the engine's blueprint, which is slow. So there are two quicker bounds,
    with which a search can rule most strategies out.
    """

    def __init__(
        self, splits: Splits, loads: Loads, trace: Trace, training: Training, machine: Machine
    ) -> None:
        self._splits, self._loads, self._trace = splits, loads, trace
        self._training, self._machine = training, machine
        self._state_tensors = training.state_tensors
        self.on_rank, self._state = cache(self._on_rank), cache(self._state_of_each_rank)
        self._live, self._live_per_sample = cache(self._play_back), cache(self._play_back_sample)
        self._per_sample, self.bound = cache(self._activations_per_sample), cache(self._bound)
        self._stages_per_sample = cache(self._stage_bytes_per_sample)

    def bound_if_even(self, strategy: Strategy) -> float:
        """The quickest bound. It takes the stages to be equal."""
        (state,) = self._state(Order(), 1, strategy.sharding)
        kept = self._live_per_sample(strategy.tp).kept * strategy.micro_batch / strategy.sp
        # The first rank has a micro-batch for each rank, but not the head's share of any.
        live = 1 if strategy.pp == 1 else min(strategy.accumulation, strategy.pp) / 2
        return (state + live * kept) / strategy.pp

    def _bound(self, strategy: Strategy) -> float:
        """A tighter one, which lacks only whole gradients and gathered weights."""
        return max(self._bound_on_each_rank(strategy))

    def peak(self, strategy: Strategy) -> Needs:
        return max(self.on_fullest_ranks(strategy), key=lambda needs: needs.device)

    def on_fullest_ranks(self, strategy: Strategy) -> Iterator[Needs]:
        """On the one with the highest bound, and on a pipeline's ends, which have large weights."""
        bounds = self._bound_on_each_rank(strategy)
        for rank in dict.fromkeys([bounds.index(max(bounds)), 0, strategy.pp - 1]):
            yield self.on_rank(strategy, rank)

    def _on_rank(self, strategy: Strategy, rank: int) -> Needs:
        """`rank` is along `pp`."""
        model, machine = self._splits.model, self._machine
        specs, live = self._splits.specs(strategy, rank), self._live(strategy.slicing)
        shape = MeshShape({"pp": 1, "dp": 1} | strategy.mesh)
        if strategy.hpz:
            shape = shape.with_replicas(strategy.dp * strategy.sp // strategy.hpz)
        alive = self._alive_in_pipeline(strategy, rank) if strategy.pp > 1 else None
        with _cut_down(specs):
            # With no other rank's boxes to compare, the blueprint goes by these.
            (described := ModelSpecs(shape)).add(model, specs, lambda tensor: tensor.shape)
            by_gradient = live.by_gradient
            if alive is not None:
                own = (parameter for parameter in model.parameters() if parameter.numel())
                by_gradient = dict.fromkeys(own, round(alive))
            return needs_of(
                model,
                strategy.config(self._training),
                self._state_tensors,
                machine.ranks,
                device_is_host=machine.device_is_host,
                overlaps=machine.overlaps,
                has_kernels=machine.has_kernels,
                activations=by_gradient,
                sizes=machine.sizes,
                specs=described,
            )

    def _alive_in_pipeline(self, strategy: Strategy, rank: int) -> float:
        """The most activations that the rank has, with the tied weights that it borrows."""
        placement, slicing = strategy.placement, strategy.slicing
        shares = self._splits.shares(slicing.tp, slicing.ep, slicing.sp)
        stages = self._stages(placement.stages, self._live(slicing), shares, slicing.micro_batch)
        moments = _moments(strategy.order, strategy.pp, strategy.enough_micro_batches)[rank]
        loads = self._loads.of(placement.stages, strategy.tp)
        loans = [loads[stage].borrowed for stage in placement.stages_of(rank) if rank]
        borrowed = sum(each.nbytes + each.trained * _FP32 for each in loans)
        return _most_alive(moments, stages, strategy.weights_wait) + borrowed

    def _bound_on_each_rank(self, strategy: Strategy) -> list[float]:
        order, ranks, samples = strategy.order, strategy.pp, strategy.slicing.samples
        count = min(strategy.accumulation, 2 * ranks)
        per_sample = self._per_sample(order, ranks, count, strategy.tp, strategy.weights_wait)
        states = self._state(order, ranks, strategy.sharding)
        return [state + samples * each for state, each in zip(states, per_sample, strict=True)]

    def _state_of_each_rank(self, order: Order, ranks: int, sharding: Sharding) -> list[float]:
        placement, states = order.placement(ranks), [0.0] * ranks
        of_experts = self._splits.expert_share(sharding.ep)
        for stage, load in enumerate(self._loads.of(placement.stages, sharding.tp)):
            dense = self._state_bytes(load.dense, sharding, sharding.shards, sharding.hpz)
            copies = sharding.shards // sharding.ep
            experts = self._state_bytes(load.experts, sharding, copies, sharding.expert_hpz)
            states[placement.rank_of(stage)] += dense + of_experts * experts
        return states

    def _state_bytes(
        self, parameters: Parameters, sharding: Sharding, shards: int, hpz: int | None
    ) -> float:
        """The ZeRO paper's formula. A blueprint adds padding, and weights that stay whole."""
        narrow, trained = self._training.narrow, parameters.trained
        optimizer = trained * narrow.optimizer_bytes(self._state_tensors, self._training.dtype)
        weights = self._training.stored_bytes(parameters.nbytes, parameters.trained_bytes)
        is_widened = sharding.accumulates and not narrow.masters
        gradients = trained * _FP32 if is_widened else parameters.trained_bytes
        return (
            optimizer / (shards if sharding.stage >= 1 else 1)
            + gradients / (shards if sharding.stage >= 2 else 1)
            + weights / ((hpz or shards) if sharding.stage == 3 else 1)
        )

    def _activations_per_sample(
        self, order: Order, ranks: int, micro_batches: int, tp: int, weights_wait: bool
    ) -> list[float]:
        """By rank."""
        stages = self._stages_per_sample(order.placement(ranks).stages, tp)
        moments = _moments(order, ranks, micro_batches)
        return [_most_alive(own, stages, weights_wait) for own in moments]

    def _stage_bytes_per_sample(self, count: int, tp: int) -> list[_StageBytes]:
        shares = self._splits.shares(tp, ep=1)
        return self._stages(count, self._live_per_sample(tp), shares, samples=1)

    def _play_back(self, slicing: Slicing) -> LiveBytes:
        shares = self._splits.shares(slicing.tp, slicing.ep, slicing.sp)
        return play_back(self._trace, slicing.micro_batch, shares)

    def _play_back_sample(self, tp: int) -> LiveBytes:
        """Only what grows with a rank's tokens, so that it can be scaled to any number of them."""
        shares = self._splits.shares(tp, ep=1)
        return play_back(self._trace, 1, lambda s: shares(s) if s.is_per_token else 0)

    def _stages(
        self, count: int, live: LiveBytes, shares: Shares, samples: int
    ) -> list[_StageBytes]:
        """While a stage runs, the earlier ones hold just what they keep, and the later nothing."""
        stage_of, starts = self._splits.stages(count).of_module, {0: 0.0}
        peaks, waiting = [0.0] * count, [0.0] * count
        for module, before in live.before.items():
            starts.setdefault(stage := stage_of[module], before)
            peaks[stage] = max(peaks[stage], live.peaks[module])
            for size in self._trace.for_weights.get(module, ()):
                waiting[stage] += samples * size.nbytes * shares(size.source)
        bounds = [live.kept]
        for stage in reversed(range(count)):
            bounds.insert(0, starts.get(stage, bounds[0]))  # it may have run nothing
        return [
            _StageBytes(max(0, stop - start), waiting[stage], max(0, peaks[stage] - start))
            for stage, (start, stop) in enumerate(pairwise(bounds))
        ]


def _most_alive(moments: list[_Moment], stages: list[_StageBytes], weights_wait: bool) -> float:
    def alive(moment: _Moment) -> float:
        own = stages[moment.stage]
        total = own.peak + sum(count * stages[stage].kept for stage, count in moment.kept)
        if weights_wait:
            total += max(0, own.waiting - own.kept)
            total += sum(count * stages[stage].waiting for stage, count in moment.waiting)
        return total

    return max(map(alive, moments))


@cache
def _moments(order: Order, ranks: int, micro_batches: int) -> list[list[_Moment]]:
    """For each rank, the moments at which the schedule may have it hold the most."""
    schedule, found = order.make(ranks, micro_batches), []
    splits = Kind.WEIGHTS in schedule.kinds
    for rank, actions in enumerate(schedule.actions):
        stages = schedule.placement.stages_of(rank)
        kept, waiting = dict.fromkeys(stages, 0), dict.fromkeys(stages, 0)
        moments: dict[int, list[_Moment]] = {stage: [] for stage in stages}
        for kind, stage, _ in actions:
            if kind is Kind.FORWARD:
                kept[stage] += 1
            elif kind is Kind.WEIGHTS:
                waiting[stage] -= 1
            else:
                kept[stage] -= 1
                moment = _Moment(stage, tuple(kept.items()), tuple(waiting.items()))
                _add_if_fuller(moments[stage], moment)
                waiting[stage] += splits
        found.append(list({moment for own in moments.values() for moment in own}))
    return found


def _add_if_fuller(moments: list[_Moment], moment: _Moment) -> None:
    """While a pipeline fills or drains, each moment is within the next or the last."""
    if moments and moments[-1].is_within(moment):
        moments[-1] = moment
    elif not (moments and moment.is_within(moments[-1])):
        moments.append(moment)


@contextmanager
def _cut_down(specs: Mapping[torch.Tensor, ParamSpec]) -> Iterator[None]:
    """In the body, each tensor has the shape of its box."""
    wholes = {tensor: tensor.data for tensor in specs}
    try:
        for tensor, spec in specs.items():
            if spec.ranges is not None:
                tensor.data = tensor.new_empty(Box.of(spec.ranges).sizes)
        yield
    finally:
        for tensor, whole in wholes.items():
            tensor.data = whole
