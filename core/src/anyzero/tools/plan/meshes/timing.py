"""Estimate how long a strategy's step takes, from its loads, the cluster and its schedule."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from anyzero.parallel.pipeline.schedules.schedule import Kind
from anyzero.tools.plan.cluster import Cluster
from anyzero.tools.plan.machine import Machine
from anyzero.tools.plan.meshes.lengths import length_of
from anyzero.tools.plan.meshes.loads import Load, Loads
from anyzero.tools.plan.meshes.splits import Splits
from anyzero.tools.plan.meshes.strategies import Sharding, Slicing, Strategy
from anyzero.tools.plan.setups import Training
from anyzero.tools.plan.traffic import Payload, Traffic, rings_of
from anyzero.zero.plan.policy import DTYPES
from anyzero.zero.plan.units import FEWEST_BUCKETS

_FP32 = 4
_ROUNDS_SIMULATED = 3  # of one micro-batch for each rank


class Seconds(NamedTuple):
    """A time, divided by what the rank does in it."""

    compute: float = 0
    tp: float = 0
    """Waiting for the collectives of that axis, as with the next two."""
    sp: float = 0
    ep: float = 0
    zero: float = 0
    """Waiting for weights and gradients."""
    pp: float = 0
    """Waiting for other stages."""
    optimizer: float = 0

    @property
    def total(self) -> float:
        return sum(self)

    def times(self, factor: float) -> "Seconds":
        return Seconds(*(factor * each for each in self))


def _sum(terms: Iterable[Seconds]) -> Seconds:
    return Seconds(*map(sum, zip(*terms, strict=True)))


class _StageTimes(NamedTuple):
    """What one stage takes."""

    actions: dict[Kind, float]
    """For each micro-batch."""
    micro_batch: Seconds
    """The sum of those."""
    end_of_step: Seconds


class Timing:
    """The estimates for one model on one cluster.

    A step's estimate simulates its schedule, which is slow. So there are quicker bounds, with
    which a search can rule most strategies out.
    """

    def __init__(
        self, splits: Splits, loads: Loads, training: Training, machine: Machine, cluster: Cluster
    ) -> None:
        assert training.batch is not None
        self._splits, self._loads, self._machine, self._cluster = splits, loads, machine, cluster
        self._batch, self._itemsize = training.batch, DTYPES[training.dtype].itemsize
        self._training, self._adds_in_fp32 = training, not training.narrow.masters
        # The step reads and writes a master and its state, reads a gradient, and writes a weight.
        master = self._itemsize if training.narrow.masters else 2 * _FP32  # the weight, if narrow
        state = 2 * training.narrow.state_bytes * training.state_tensors
        self._bytes_to_update = master + state + 2 * self._itemsize
        self.step, self.bound = cache(self._step), cache(self._bound)
        self._stages, self._length = cache(self._each_stage), cache(self._length_of_schedule)
        self._passes, self._zero = cache(self._each_pass), cache(self._zero_of_load)
        self._whole_passes = cache(self._passes_of_whole_model)
        self._whole_zero = cache(self._zero_of_whole_model)

    def bound_of_passes(self, strategy: Strategy) -> float:
        """The quickest bound: only forwards and backwards, with no ZeRO and no bubbles."""
        return strategy.accumulation * sum(self._whole_passes(strategy.slicing)) / strategy.pp

    def bound_if_even(self, strategy: Strategy) -> float:
        """A tighter one, which has those too. It takes the stages to be equal."""
        forward, backward = self._whole_passes(strategy.slicing)
        traffic, update = self._whole_zero(strategy.sharding)
        *waits, at_end = self._waits(traffic, forward, backward, strategy)
        each, order = forward + backward + sum(waits), strategy.order
        # The last rank waits for the first forward. Without zero-bubble, it is done early too.
        idle = (forward if order.is_zero_bubble else each) * (1 - 1 / strategy.pp)
        idle /= 2 * order.stages_per_rank  # halved, since the first stages may be the lightest
        return (strategy.accumulation * each + at_end + update) / strategy.pp + idle

    def _bound(self, strategy: Strategy) -> float:
        """The tightest: each rank waits for its first forward, and then never again."""
        placement, latency = strategy.placement, self._send(strategy)
        busy, ends, wait = [0.0] * strategy.pp, [0.0] * strategy.pp, 0.0
        for stage, times in enumerate(self._stages(strategy)):
            rank = placement.rank_of(stage)
            busy[rank] += strategy.accumulation * times.micro_batch.total
            ends[rank] += times.end_of_step.total
            if stage < strategy.pp:
                busy[rank] += wait
                wait += times.actions[Kind.FORWARD] + latency
                if not strategy.order.is_zero_bubble:  # its last backward must travel back too
                    wait += times.actions[Kind.BACKWARD] + latency
        return max(busy) + max(ends)

    def _step(self, strategy: Strategy) -> Seconds:
        """As the busiest rank spends it."""
        stages, placement = self._stages(strategy), strategy.placement
        ranks = [[stages[s] for s in placement.stages_of(rank)] for rank in range(strategy.pp)]
        busy = max((_sum(each.micro_batch for each in own) for own in ranks), key=sum)
        end = max((_sum(each.end_of_step for each in own) for own in ranks), key=sum)
        busy, idle = busy.times(strategy.accumulation), 0.0
        if strategy.pp > 1:  # the schedule takes as long at stage 1 as at stage 0
            length = self._length(strategy._replace(stage=0) if strategy.stage == 1 else strategy)
            idle = max(0, length - busy.total)
        return _sum([busy, Seconds(pp=idle), end])

    def _length_of_schedule(self, strategy: Strategy) -> float:
        actions, latency = [s.actions for s in self._stages(strategy)], self._send(strategy)
        ranks, count = strategy.pp, strategy.accumulation

        def length(micro_batches: int) -> float:
            return length_of(strategy.order, ranks, micro_batches, actions, latency)

        seconds = length(short := min(count, _ROUNDS_SIMULATED * ranks))
        if short < count:  # in a full pipeline, each round takes as long as the one before
            seconds += (count - short) * (seconds - length(short - ranks)) / ranks
        sends = count * strategy.order.stages_per_rank  # which take turns on one link
        return max(seconds, sends * latency)

    def _send(self, strategy: Strategy) -> float:
        """The time that a micro-batch takes from one stage to the next."""
        nbytes = strategy.slicing.samples * self._batch.length * self._splits.width * self._itemsize
        return self._cluster.send_seconds(strategy.group("pp"), nbytes)

    def _each_stage(self, strategy: Strategy) -> list[_StageTimes]:
        placement = strategy.placement
        loads = self._loads.of(placement.stages, strategy.tp)
        found = {load: self._times_of(load, strategy) for load in set(loads)}
        stages = [found[load] for load in loads]
        for stage, load in enumerate(loads):
            if load.borrowed.nbytes and placement.rank_of(stage) != 0:
                loan = load.borrowed.nbytes + load.borrowed.trained_bytes  # there, and back
                seconds = self._cluster.send_seconds(strategy.group("pp"), loan)
                end = stages[stage].end_of_step._replace(pp=seconds)
                stages[stage] = stages[stage]._replace(end_of_step=end)
        return stages

    def _times_of(self, load: Load, strategy: Strategy) -> _StageTimes:
        passes = self._passes(load, strategy.slicing)
        forward, backward, weights = (each.total for each in passes)
        traffic, update = self._zero(load, strategy.sharding, strategy.order.stages_per_rank)
        in_forward, in_backward, at_end = self._waits(
            traffic, forward, backward + weights, strategy
        )
        weights += in_backward
        if not strategy.weights_wait:
            backward, weights = backward + weights, 0
        return _StageTimes(
            {Kind.FORWARD: forward + in_forward, Kind.BACKWARD: backward, Kind.WEIGHTS: weights},
            _sum([*passes, Seconds(zero=in_forward + in_backward)]),
            Seconds(zero=at_end, optimizer=update),
        )

    def _waits(
        self, traffic: Traffic, forward: float, backward: float, strategy: Strategy
    ) -> tuple[float, float, float]:
        """For ZeRO: in each forward, in each backward, and at the end of the step."""
        beside = (forward, backward) if self._machine.overlaps else (0, 0)
        in_forward, in_backward = traffic.waits(*beside)
        if strategy.stage >= 2:
            return in_forward, in_backward, traffic.after_step
        # Only the last backward reduces, and a pipeline does so after it.
        return 0, 0, (traffic.reduction if strategy.pp > 1 else in_backward) + traffic.after_step

    def _passes_of_whole_model(self, slicing: Slicing) -> tuple[float, float]:
        (load,) = self._loads.of(1, slicing.tp)
        forward, backward, weights = (each.total for each in self._passes(load, slicing))
        return forward, backward + weights

    def _zero_of_whole_model(self, sharding: Sharding) -> tuple[Traffic, float]:
        (load,) = self._loads.of(1, sharding.tp)
        return self._zero(load, sharding, 1)

    def _each_pass(self, load: Load, slicing: Slicing) -> list[Seconds]:
        return [self._pass(load, kind, slicing) for kind in Kind]

    def _pass(self, load: Load, kind: Kind, slicing: Slicing) -> Seconds:
        """Without ZeRO's collectives. Nothing overlaps the others."""
        cluster, work, samples = self._cluster, load.work[kind], slicing.samples
        of_experts = self._splits.expert_share(slicing.ep)
        nbytes = (
            samples * work.activation_bytes + work.weight_bytes + of_experts * work.expert_bytes
        )
        if kind is Kind.WEIGHTS:  # each gradient is read, and added to the sum so far
            trained = load.dense.trained + of_experts * load.experts.trained
            nbytes += trained * (self._itemsize + _FP32)
        flops = samples * work.flops + slicing.micro_batch * work.unsliced_flops
        compute = flops / cluster.device_speed + nbytes / cluster.memory_bandwidth
        launches = work.launches * cluster.launch_latency
        compute = compute + launches if self._machine.device_is_host else max(compute, launches)
        if kind is Kind.WEIGHTS:
            return Seconds(compute)
        tp = cluster.ring_seconds(slicing.group("tp"), samples * work.ring_bytes, work.rings)
        nbytes = load.attentions * self._bytes_around_attention(slicing)
        sp = cluster.all_to_all_seconds(slicing.group("sp"), nbytes, 2 * load.attentions)
        nbytes, calls = 2 * samples * load.routed_bytes, 3 * load.expert_layers  # counts go first
        ep = cluster.all_to_all_seconds(slicing.group("ep"), nbytes, calls)
        passes = 2 if kind is Kind.BACKWARD and self._batch.recomputes else 1
        return Seconds(compute, tp, passes * sp, passes * ep)

    def _bytes_around_attention(self, slicing: Slicing) -> float:
        """A rank's queries, keys, values and results. Scarce keys go to several ranks."""
        heads, tokens = self._splits.attention, slicing.samples * self._batch.length
        count = heads.query_heads / slicing.tp + max(heads.key_heads / slicing.tp, slicing.sp)
        return tokens * count * (heads.key_size + heads.value_size) * self._itemsize

    def _zero_of_load(
        self, load: Load, sharding: Sharding, stages_per_rank: int
    ) -> tuple[Traffic, float]:
        """The traffic, and the time of the optimizer's update."""
        experts = load.experts.scaled(self._splits.expert_share(sharding.ep))
        traffics, updated = [], 0.0
        for parameters, group, hpz, blocks in (
            (load.dense, sharding.group, sharding.hpz, load.attentions),
            (experts, sharding.expert_group, sharding.expert_hpz, load.expert_layers),
        ):
            # Below stage 2, micro-batches are added up in fp32, and that is what is sent.
            is_widened = sharding.stage < 2 and sharding.accumulates and self._adds_in_fp32
            gradients = parameters.trained * _FP32 if is_widened else parameters.trained_bytes
            buckets = parameters.trained / self._machine.sizes.bucket
            buckets = max(buckets, FEWEST_BUCKETS / stages_per_rank)
            calls = max(blocks, 1) if sharding.stage == 3 else buckets
            weights = self._training.stored_bytes(parameters.nbytes, parameters.trained_bytes)
            payload = Payload(weights, parameters.trained_bytes, gradients, calls)
            payload = self._training.collectives.sent(payload, self._itemsize, self._training.lora)
            traffics.append(
                Traffic.of(self._cluster, rings_of(sharding.stage, group, hpz), payload)
            )
            updated += parameters.trained / (group.size if sharding.stage else 1)
        update = updated * self._bytes_to_update / self._cluster.memory_bandwidth
        return Traffic(*map(sum, zip(*traffics, strict=True))), update
