"""Find the fastest strategy that fits, among all that `initialize` would accept."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count

from torch import nn

from anyzero.errors import ConfigError
from anyzero.tools.plan.adapters import with_adapters
from anyzero.tools.plan.cluster import Cluster
from anyzero.tools.plan.machine import Machine
from anyzero.tools.plan.meshes.loads import Loads
from anyzero.tools.plan.meshes.memory import Memory
from anyzero.tools.plan.meshes.splits import Splits
from anyzero.tools.plan.meshes.strategies import (
    Request,
    Strategy,
    orders_for,
    sizes_to_try,
    strategies_of,
)
from anyzero.tools.plan.meshes.timing import Timing
from anyzero.tools.plan.models import count_parameters
from anyzero.tools.plan.setups import Training

USABLE_SHARE = 0.9
"""Of a rank's memory. The rest is left to torch, the driver and fragmentation."""
LEAST_GAIN = 0.03
"""What each kind of splitting must save of a step's time to be worth its trouble."""
_LEAST_GAIN_OF_STAGE = 0.01  # for each above the first, whose hooks the estimates leave out

Wanted = Callable[[Strategy], bool]


class Search:
    """The strategies for one model, batch and cluster. Each is judged only as far as need be."""

    def __init__(
        self,
        model: nn.Module,
        training: Training,
        machine: Machine,
        cluster: Cluster,
        request: Request,
    ) -> None:
        """`model` is on the meta device. It is given the adapters and the dtype of `training`."""
        assert training.batch is not None
        self.training, self.machine, self.cluster = training, machine, cluster
        self.request, self.parameters = request, count_parameters(model)
        self.usable_memory = USABLE_SHARE * machine.memory_of_rank
        self._length = training.batch.length
        if training.lora:
            model = with_adapters(model, training.lora)
        batch = replace(training.batch, size=_marker_for(model, self._length))
        trace = training.trace(model, batch, machine.device_is_host)
        self._splits = splits = Splits(model)
        loads = Loads(splits, trace)
        self.memory = Memory(splits, loads, trace, training, machine)
        self.timing = Timing(splits, loads, training, machine, cluster)
        self._excesses: dict[tuple[int, ...], float] = {}
        self.refusals: dict[str, str] = {}
        """For each axis that the model cannot have at all, what `initialize` would say."""
        self.strategies = list(self._strategies())
        if not self.strategies:
            raise ConfigError(self._why_there_is_none())

    def fastest(self, wanted: Wanted = lambda _: True) -> Strategy | None:
        """Of those that fit. Whichever may be fastest is always judged next, and more closely."""
        queue = self._by_time.copy()
        while queue:
            _, place, rounds, strategy = heapq.heappop(queue)
            if not (wanted(strategy) and self._may_fit(strategy)):
                continue
            if rounds < 2:
                seconds = (
                    self.timing.step(strategy).total if rounds else self.timing.bound(strategy)
                )
                heapq.heappush(queue, (seconds * handicap(strategy), place, rounds + 1, strategy))
            elif self._fits(strategy):
                return strategy
        return None

    def smallest(self, wanted: Wanted = lambda _: True) -> Strategy | None:
        """The one with the least bound on its memory, whether or not it fits."""
        best, to_beat = None, math.inf
        for bound, strategy in self._by_memory:
            if bound >= to_beat:
                break
            if wanted(strategy) and self.memory.bound(strategy) < to_beat:
                best, to_beat = strategy, self.memory.bound(strategy)
        return best

    @cached_property
    def _by_memory(self) -> list[tuple[float, Strategy]]:
        bounds = ((self.memory.bound_if_even(each), each) for each in self.strategies)
        return sorted(bounds, key=lambda pair: pair[0])

    @cached_property
    def _by_time(self) -> list[tuple[float, int, int, Strategy]]:
        """A heap of bounds, each with a place that breaks ties and how often it was refined."""
        return sorted(
            (self.timing.bound_if_even(each) * handicap(each), place, 0, each)
            for place, (least_memory, each) in enumerate(self._by_memory)
            if least_memory <= self.usable_memory
        )

    def _may_fit(self, strategy: Strategy) -> bool:
        excess = self._excesses.get(_units_of(strategy), 0)
        return self.memory.bound(strategy) + excess <= self.usable_memory

    def _fits(self, strategy: Strategy) -> bool:
        """The count is slow, so one that fails warns of the others that have the same units."""
        needs = self.memory.peak(strategy)
        if needs.device > self.usable_memory:
            excess = min(needs.working, needs.device - self.memory.bound(strategy))
            self._excesses[_units_of(strategy)] = excess
        return needs.device <= self.usable_memory

    def _strategies(self) -> Iterator[Strategy]:
        request, machine = self.request, self.machine
        pps, sps, tps, eps = map(self._sizes, ("pp", "sp", "tp", "ep"))
        heads = self._splits.attention.query_heads
        for tp in tps:
            # Uneven shares of the heads work, but the estimates are for even ones.
            for sp in (sp for sp in sps if sp in (1, request.sp) or heads % (sp * tp) == 0):
                for pp, ep in ((pp, ep) for pp in pps for ep in eps):
                    for strategy in strategies_of(request, machine, pp, sp, tp, ep):
                        if not self._splits.refusal("pp", pp * strategy.order.stages_per_rank):
                            yield strategy

    def _sizes(self, axis: str) -> list[int]:
        """Those that the model can be split by."""
        splits, fixed, accepted = self._splits, getattr(self.request, axis), []
        for size in sizes_to_try(self.request, self.machine, axis):
            if not (fixed or size == 1 or self._is_worth_trying(axis, size)):
                continue
            if not (refusal := splits.refusal(axis, size)):
                accepted.append(size)
            elif fixed:
                raise ConfigError(f"initialize would refuse --{axis} {size}. {refusal}")
            elif max(accepted, default=1) == 1:
                self.refusals.setdefault(axis, refusal)
        if max(accepted, default=1) > 1:
            self.refusals.pop(axis, None)
        return accepted

    def _is_worth_trying(self, axis: str, size: int) -> bool:
        if axis == "sp":
            return size <= self._length and self._splits.attention.query_heads % size == 0
        experts = self._splits.experts
        return axis != "ep" or (size <= experts and experts % size == 0)

    def _why_there_is_none(self) -> str:
        request = self.request
        if request.wants_pipeline:
            order = orders_for(request.schedule, request.stages_per_rank)[0]
            if refusal := self._splits.refusal("pp", order.placement(request.pp or 2).stages):
                return f"initialize would refuse that pipeline. {refusal}"
        return (
            f"No mesh of {self.machine.ranks:,} ranks suits this model with {request}. The sizes "
            "pp, dp, sp and tp multiply to the ranks, and dp divides the global batch. ep divides "
            "dp x sp, and so does hpz, which is smaller and a multiple of sp. Change the batch or "
            "the ranks, or fix fewer sizes."
        )


def handicap(strategy: Strategy) -> float:
    """What its time is multiplied by, so that of two that are nearly as fast, the simpler wins."""
    for_stage = 1 + _LEAST_GAIN_OF_STAGE * max(0, strategy.stage - 1)
    return for_stage * (1 + LEAST_GAIN) ** len(strategy.split_axes)


def _units_of(strategy: Strategy) -> tuple[int, ...]:
    """What decides the size of its whole gradients and gathered weights."""
    return strategy.pp, strategy.tp, strategy.ep, strategy.stage


def _marker_for(model: nn.Module, length: int) -> int:
    """A number of samples by which the tensors that grow with the batch can be recognised."""
    sizes = {
        length,
        length - 1,
        length + 1,
        *(parameter.numel() for parameter in model.parameters()),
    }
    primes = (n for n in count(1009, 2) if all(n % d for d in range(3, math.isqrt(n) + 1)))
    return next(prime for prime in primes if all(size % prime for size in sizes if size))
