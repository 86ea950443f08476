"""Find the fastest strategy that fits, among all that `initialize` would accept."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import count, product
from typing import NamedTuple

from torch import nn

from anyzero.errors import ConfigError
from anyzero.tools.plan.adapters import with_adapters
from anyzero.tools.plan.cluster import Cluster
from anyzero.tools.plan.machine import Machine
from anyzero.tools.plan.meshes.loads import Loads
from anyzero.tools.plan.meshes.memory import Memory
from anyzero.tools.plan.meshes.splits import Splits
from anyzero.tools.plan.meshes.strategies import (
    Order,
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


class _Candidate(NamedTuple):
    """A strategy in the search's queue, with the least time that it may yet turn out to take."""

    seconds: float
    least_memory: float
    """It breaks ties, and so does the next."""
    place: tuple[int, int]
    refinements: int
    """How often `seconds` has been worked out again, more closely."""
    strategy: Strategy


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
        self._splits = splits = Splits(model, trace.logits)
        loads = Loads(splits, trace)
        self.memory = Memory(splits, loads, trace, training, machine)
        self.timing = Timing(splits, loads, training, machine, cluster)
        self._excesses: dict[tuple[int, ...], float] = {}
        """By how much the real count has exceeded the bound, for strategies with those units."""
        self.refusals: dict[str, str] = {}
        """For each axis that the model cannot have at all, what `initialize` would say."""
        self._meshes = sorted(self._strategies_by_mesh(), key=self._bound_of_mesh)
        self._candidates = cache(self._candidates_on)
        self.strategies = [strategy for mesh in self._meshes for strategy in mesh]
        if not self.strategies:
            raise ConfigError(self._why_there_is_none())

    def fastest(self, wanted: Wanted = lambda _: True) -> Strategy | None:
        """The fastest of the wanted strategies that fit.

        Whichever may still be the fastest is judged next, and more closely. A mesh's strategies
        join the queue only once nothing in it can beat that mesh's bound.
        """
        queue: list[_Candidate] = []
        for index, mesh in enumerate(self._meshes):
            if any(map(wanted, mesh)):
                if found := self._first_to_fit(queue, self._bound_of_mesh(mesh)):
                    return found
                for candidate in self._candidates(index):
                    if wanted(candidate.strategy):
                        heapq.heappush(queue, candidate)
        return self._first_to_fit(queue, math.inf)

    def smallest(self, wanted: Wanted = lambda _: True) -> Strategy | None:
        """The one with the least bound on its memory, whether or not it fits."""
        best, to_beat, memory = None, math.inf, self.memory
        for strategy in sorted(filter(wanted, self.strategies), key=memory.bound_if_even):
            if memory.bound_if_even(strategy) >= to_beat:
                break
            if (bound := self._least_memory(strategy)) < to_beat:
                best, to_beat = strategy, bound
        return best

    def _first_to_fit(self, queue: list[_Candidate], to_beat: float) -> Strategy | None:
        """Work through the queue, for as long as its first may take less than those seconds."""
        estimates = self.timing.bound, lambda strategy: self.timing.step(strategy).total
        while queue and queue[0].seconds < to_beat:
            candidate = heapq.heappop(queue)
            strategy, done = candidate.strategy, candidate.refinements
            if self._least_memory(strategy) > self.usable_memory:
                continue
            if done < len(estimates):
                seconds = estimates[done](strategy) * handicap(strategy)
                heapq.heappush(queue, candidate._replace(seconds=seconds, refinements=done + 1))
            elif self._fits(strategy):
                return strategy
        return None

    def _bound_of_mesh(self, mesh: list[Strategy]) -> float:
        """None of its strategies is faster. A sample costs least in the largest micro-batch."""
        largest = max(mesh, key=lambda strategy: strategy.micro_batch)
        return self.timing.bound_of_passes(largest) * handicap(largest._replace(stage=0))

    def _candidates_on(self, mesh: int) -> list[_Candidate]:
        """Those strategies of the mesh with that index which the quickest bound lets fit."""
        found = []
        for index, strategy in enumerate(self._meshes[mesh]):
            if (least_memory := self.memory.bound_if_even(strategy)) <= self.usable_memory:
                seconds = self.timing.bound_if_even(strategy) * handicap(strategy)
                found.append(_Candidate(seconds, least_memory, (mesh, index), 0, strategy))
        return found

    def _least_memory(self, strategy: Strategy) -> float:
        return self.memory.bound(strategy) + self._excesses.get(_units_of(strategy), 0)

    def _fits(self, strategy: Strategy) -> bool:
        """The count is slow, so one that fails warns of the others that have the same units."""
        for needs in self.memory.on_fullest_ranks(strategy):
            if needs.device > self.usable_memory:
                excess = min(needs.working, needs.device - self.memory.bound(strategy))
                self._excesses[_units_of(strategy)] = max(0, excess)
                return False
        return True

    def _strategies_by_mesh(self) -> Iterator[list[Strategy]]:
        request, heads = self.request, self._splits.attention.query_heads
        pps, sps, tps, eps = map(self._sizes, ("pp", "sp", "tp", "ep"))
        orders = {pp: self._orders(pp) for pp in pps}
        for pp, sp, tp, ep in product(pps, sps, tps, eps):
            # Uneven shares of the heads work, but the estimates are for even ones.
            if sp not in (1, request.sp) and heads % (sp * tp):
                continue
            if mesh := list(strategies_of(request, self.machine, orders[pp], pp, sp, tp, ep)):
                yield mesh

    def _orders(self, pp: int) -> list[Order]:
        """The schedules for which the model has enough blocks."""
        if pp == 1:
            return [Order()]
        orders = orders_for(self.request.schedule, self.request.stages_per_rank)
        return [
            each for each in orders if not self._splits.refusal("pp", each.placement(pp).stages)
        ]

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
    return strategy.pp, strategy.tp, strategy.ep, strategy.stage, strategy.accumulation > 1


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
