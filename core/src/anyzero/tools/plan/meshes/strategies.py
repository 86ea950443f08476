"""The ways in which a step can be spread over the ranks, and the config for each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import Any, NamedTuple

from anyzero.errors import ConfigError
from anyzero.mesh.axes import describe
from anyzero.parallel.pipeline.schedules.orders import make_schedule
from anyzero.parallel.pipeline.schedules.schedule import Schedule
from anyzero.parallel.pipeline.stage import Placement
from anyzero.tools.plan.cluster import Group
from anyzero.tools.plan.machine import Machine
from anyzero.tools.plan.setups import Setup, Training

# The stages on each rank that are tried with each schedule. The first is its default.
_STAGES_PER_RANK = {"1f1b": [1], "zero_bubble": [1], "interleaved": [2, 4], "zero_bubble_v": [2]}
_MOST_HOSTS_FOR_TP = 2


class Order(NamedTuple):
    """A pipeline's schedule, as its config names it."""

    schedule: str = "1f1b"
    stages_per_rank: int = 1

    def __str__(self) -> str:
        is_usual = self.stages_per_rank == _STAGES_PER_RANK[self.schedule][0]
        return self.schedule if is_usual else f"{self.schedule} x {self.stages_per_rank}"

    def placement(self, ranks: int) -> Placement:
        return Placement(ranks, self.stages_per_rank, self.schedule == "zero_bubble_v")

    @property
    def is_zero_bubble(self) -> bool:
        return self.schedule.startswith("zero_bubble")

    def make(self, ranks: int, micro_batches: int) -> Schedule:
        return make_schedule(self.placement(ranks), micro_batches, self.is_zero_bubble)


def orders_for(schedule: str | None, stages_per_rank: int | None) -> list[Order]:
    """Those that agree with what the user has given."""
    if schedule not in (None, *_STAGES_PER_RANK):
        raise ConfigError(f"--schedule is {schedule!r}. Use one of {', '.join(_STAGES_PER_RANK)}.")
    found = [
        Order(name, count)
        for name, usual in _STAGES_PER_RANK.items()
        for count in ([stages_per_rank] if stages_per_rank else usual)
        if schedule in (None, name) and (count in usual or name in ("interleaved", "zero_bubble"))
    ]
    if not found:
        needed = _STAGES_PER_RANK[str(schedule)][0]
        raise ConfigError(f"--schedule {schedule} needs a --stages-per-rank of {needed}.")
    return found


class Sharding(NamedTuple):
    """All of a strategy that ZeRO's state and traffic depend on."""

    shards: int
    """The data and sequence ranks."""
    tp: int
    ep: int
    stage: int
    hpz: int | None
    accumulates: bool

    @property
    def group(self) -> Group:
        return Group(self.shards, self.tp)

    @property
    def expert_group(self) -> Group:
        """The ranks that have the same experts, and shard them."""
        return Group(self.shards // self.ep, self.ep * self.tp)

    @property
    def expert_hpz(self) -> int | None:
        """Experts that are divided are never kept by several groups."""
        return self.hpz if self.ep == 1 else None


class Slicing(NamedTuple):
    """All of a strategy that a rank's share of one micro-batch depends on."""

    micro_batch: int
    sp: int
    tp: int
    ep: int

    @property
    def samples(self) -> float:
        """The whole sequences that a rank's tokens would make."""
        return self.micro_batch / self.sp

    def group(self, axis: str) -> Group:
        return Group(getattr(self, axis), 1 if axis == "tp" else self.tp)


class Strategy(NamedTuple):
    """One way to spread a step over the ranks."""

    pp: int
    dp: int
    sp: int
    tp: int
    ep: int
    stage: int
    hpz: int | None
    order: Order
    micro_batch: int
    accumulation: int

    @property
    def split_axes(self) -> tuple[str, ...]:
        """Those along which it splits the model or its sequences."""
        are_used = self.pp > 1, self.sp > 1, self.tp > 1, self.ep > 1
        return tuple(compress(("pp", "sp", "tp", "ep"), are_used))

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.pp, self.dp, self.sp, self.tp, self.ep

    @property
    def mesh(self) -> dict[str, int]:
        axes = ("pp", "dp", "sp", "tp", "ep")
        return {a: size for a, size in zip(axes, self.sizes, strict=True) if size > 1} or {"dp": 1}

    @property
    def placement(self) -> Placement:
        return self.order.placement(self.pp)

    @property
    def sharding(self) -> Sharding:
        shards = self.dp * self.sp
        return Sharding(shards, self.tp, self.ep, self.stage, self.hpz, self.accumulation > 1)

    @property
    def slicing(self) -> Slicing:
        return Slicing(self.micro_batch, self.sp, self.tp, self.ep)

    @property
    def weights_wait(self) -> bool:
        """Whether their gradients are left for later, as they can be only if they stay whole."""
        return self.order.is_zero_bubble and self.stage < 3

    @property
    def enough_micro_batches(self) -> int:
        """As many of a step's as it takes to see how the pipeline runs once it is full."""
        rounds, rest = divmod(self.accumulation, self.pp)
        return min(rounds, 3) * self.pp + rest

    def group(self, axis: str) -> Group:
        """The ranks along one of the `split_axes`."""
        if axis == "pp":
            return Group(self.pp, self.dp * self.sp * self.tp)
        return self.slicing.group(axis)

    def config(self, training: Training, for_trainer: bool = False) -> dict[str, Any]:
        assert training.batch is not None
        batch = replace(training.batch, size=self.micro_batch)
        training = replace(training, accumulation=self.accumulation, batch=batch)
        config = (training.trainer_config if for_trainer else training.config)(Setup(self.stage))
        if not for_trainer:  # so that it is refused on a number of ranks that would change it
            config = {"train_batch_size": self.dp * self.micro_batch * self.accumulation} | config
        zero = config["zero_optimization"]
        if self.hpz:
            zero["zero_hpz_partition_size"] = self.hpz
        if self.pp > 1 and self.stage >= 2:
            zero["keep_gathered_bytes"] = 0  # or it would keep all whole, and save nothing
        if for_trainer and self.split_axes:
            zero["stage3_gather_16bit_weights_on_model_save"] = True
        for axis in self.split_axes:
            config |= section_for(axis, getattr(self, axis), self.order)
        return config

    def __str__(self) -> str:
        text = f"{describe(self.mesh)} at stage {self.stage}"
        text += f" in groups of {self.hpz}" if self.hpz else ""
        return f"{text}, with {self.order}" if self.pp > 1 else text


def section_for(axis: str, size: int, order: Order | None = None) -> dict[str, Any]:
    """The keys of a config that ask for that axis."""
    sections: dict[str, dict[str, Any]] = {
        "pp": {"pipeline": {"split": True, "stages": size, **(order or Order())._asdict()}},
        "sp": {"sequence_parallel_size": size},
        "tp": {"tensor_parallel": {"autotp_size": size}},
        "ep": {"expert_parallel": {"autoep_size": size}},
    }
    return sections[axis]


@dataclass(frozen=True)
class Request:
    """The sequences in a step, and whatever else the user has fixed."""

    global_batch: int
    pp: int | None = None
    dp: int | None = None
    sp: int | None = None
    tp: int | None = None
    ep: int | None = None
    stage: int | None = None
    hpz: int | None = None
    schedule: str | None = None
    stages_per_rank: int | None = None
    micro_batch: int | None = None
    accumulation: int | None = None
    for_trainer: bool = False

    @property
    def wants_pipeline(self) -> bool:
        return (self.pp or 1) > 1 or self.schedule is not None or self.stages_per_rank is not None

    def check(self, ranks: int) -> None:
        """Raise if what it fixes cannot be had with any model."""
        orders_for(self.schedule, self.stages_per_rank)
        sizes = {a: size for a in ("pp", "dp", "sp", "tp") if (size := getattr(self, a))}
        if ranks % (fixed := math.prod(sizes.values())) or (len(sizes) == 4 and fixed != ranks):
            raise ConfigError(f"{ranks:,} ranks cannot be arranged as {describe(sizes)}.")
        samples = (self.dp or 1) * (self.micro_batch or 1) * (self.accumulation or 1)
        if self.global_batch % samples:
            raise ConfigError(
                f"--global-batch is {self.global_batch:,}. It must be a multiple of {samples:,}, "
                "since it is --dp times --micro-batch times --accumulation."
            )
        if self.wants_pipeline and self.pp == 1:
            raise ConfigError("--schedule and --stages-per-rank are for a pipeline, but --pp is 1.")
        if (self.hpz or 1) > 1 and self.stage not in (None, 3):
            raise ConfigError(f"--hpz is for stage 3, but --stage is {self.stage}.")
        if self.for_trainer and self.wants_pipeline:
            raise ConfigError(
                "transformers' Trainer cannot run a pipeline. Leave out --trainer, and call "
                "engine.train_batch in a loop of your own."
            )
        if self.for_trainer and (self.sp or 1) > 1:
            raise ConfigError(
                "transformers' Trainer takes sp from its parallelism_config, and not from this "
                "config. Leave out --trainer or --sp."
            )

    def __str__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value is not None}
        trainer = ["--trainer"] * given.pop("for_trainer")
        return " ".join([*(f"--{n.replace('_', '-')} {v}" for n, v in given.items()), *trainer])


def sizes_to_try(request: Request, machine: Machine, axis: str) -> list[int]:
    """Those of one axis, whatever the model."""
    if size := getattr(request, axis):
        return [size]
    if request.for_trainer and axis in ("pp", "sp"):
        return [1]
    least = 2 if axis == "pp" and request.wants_pipeline else 1
    most = _MOST_HOSTS_FOR_TP * machine.ranks_per_host if axis == "tp" else machine.ranks
    return [size for size in _divisors(machine.ranks) if least <= size <= most]


def strategies_of(
    request: Request, machine: Machine, orders: list[Order], pp: int, sp: int, tp: int, ep: int
) -> Iterator[Strategy]:
    """All that there are with those schedules and sizes."""
    dp, rest = divmod(machine.ranks, pp * sp * tp)
    if rest or request.dp not in (None, dp) or request.global_batch % dp or dp * sp % ep:
        return
    samples = request.global_batch // dp
    batches: list[tuple[int, int]] = []
    for size in _divisors(samples):
        is_allowed = request.micro_batch in (None, size)
        is_allowed &= request.accumulation in (None, samples // size)
        if is_allowed and (not batches or size >= 2 * batches[-1][0]):  # near ones differ little
            batches.append((size, samples // size))
    for zero, order, batch in product(_zeros(request, machine, pp, dp, sp, tp), orders, batches):
        yield Strategy(pp, dp, sp, tp, ep, *zero, order, *batch)


def _zeros(
    request: Request, machine: Machine, pp: int, dp: int, sp: int, tp: int
) -> Sequence[tuple[int, int | None]]:
    """Each stage, and stage 3 with each size of groups."""
    groups = [sp * count for count in _divisors(dp)[:-1] if sp * count > 1]
    if (request.hpz or 1) > 1:
        return [(3, size) for size in groups if size == request.hpz]
    if request.stage is None and dp * sp == 1:
        return [(0, None)]  # with nothing to shard over, the stages are alike
    stages = [(stage, None) for stage in range(4) if request.stage in (None, stage)]
    # Groups are for keeping gathers off the network, so only whole hosts are tried.
    if request.hpz or request.stage not in (None, 3) or pp > 1:
        return stages
    return [*stages, *((3, size) for size in groups if size * tp % machine.ranks_per_host == 0)]


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
