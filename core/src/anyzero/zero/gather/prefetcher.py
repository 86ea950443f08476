"""Keep in memory the units in use, those expected next and those that the budget has room for."""

import math
from collections.abc import Collection, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

import torch

from anyzero._torch_private import outside_transforms
from anyzero.zero.params.encoded import EncodedFlat
from anyzero.zero.params.gathered import GatheredFlat
from anyzero.zero.params.unit import Unit, UnitState
from anyzero.zero.plan.policy import Policy
from anyzero.zero.plan.residency import MOST_UNITS_AHEAD, prefetch_size, units_kept
from anyzero.zero.transport import Transport

_Recent = tuple[Unit | None, Unit | None]


class Residency(NamedTuple):
    """Where the units are to be during one `generate`."""

    held: Sequence[Unit]
    """Those that stay whole throughout."""
    streamed: Sequence[Unit]
    """Those that are gathered for each use, in the model's order."""
    room: float
    """The bytes that the streamed ones may take at once. Units in use are whole regardless."""


_NOT_GENERATING = Residency((), (), math.inf)


class Prefetcher:
    """What moves units between their states, and guesses which will be needed next."""

    def __init__(self, units: Sequence[Unit], policy: Policy, transport: Transport) -> None:
        zero = policy.config.zero_optimization
        self._overlaps, self._end_forward = transport.overlaps, transport.agreement.end_forward
        self._reads_ahead = transport.overlaps and transport.mesh.size > 1
        self._max_live = zero.max_live_parameters
        default = transport.accelerator.default_prefetch_size()
        numel = sum(unit.numel for unit in units) // transport.mesh.shape.size_of(["pp"])
        self._prefetch_size = prefetch_size(zero, default, numel)
        plans = [[flat.plan for flat in unit.flats] for unit in units]
        self.kept = {units[index] for index in units_kept(zero, plans)}
        """Those that stay gathered until the shards change."""
        self._live: set[Unit] = set()
        """Those that are in use or expected, and so may be holding memory."""
        self._idle: set[Unit] = set()
        """The kept ones that have stopped being live, and still hold their memory."""
        # Two units of context tell forward from backward, and a tied unit's uses apart.
        self._recent: _Recent = (None, None)
        self._successors: dict[_Recent, Unit] = {}
        self._residency = _NOT_GENERATING
        self._order_in_training: tuple[_Recent, dict[_Recent, Unit]] = (None, None), {}

    @property
    def is_holding(self) -> bool:
        return self._residency is not _NOT_GENERATING

    @property
    def held_are_whole(self) -> bool:
        return all(u.state is UnitState.UNSHARDED or u.is_summoned for u in self._residency.held)

    def unshard(self, units: Sequence[Unit]) -> None:
        """Make the units' parameters whole, and start on those that came next last time."""
        units = [u for u in units if u.state is not UnitState.UNSHARDED and not u.is_summoned]
        if not units:
            return
        for unit in units:
            if unit is not self._recent[1]:
                self._successors[self._recent] = unit
                self._recent = (self._recent[1], unit)
        in_use = self._unsharded().union(units)
        ahead, after = self._expected(in_use)
        wanted = in_use.union(ahead)
        if after and after.state is UnitState.SHARDED:  # so that a read under way goes on
            wanted.add(after)
        self._free_all_but(wanted)
        self._live = wanted
        with outside_transforms():
            if ahead:  # they queue behind what is needed now, so that the link never idles
                for flat in (flat for unit in units for flat in unit.flats):
                    flat.start_gather(needed=True)
                for unit in ahead:
                    unit.start_gather()
            if after:
                self._read_ahead(after)
            for unit in units:
                unit.unshard()

    def gather_kept(self) -> None:
        """Start on all the kept units, which will be needed before the shards change."""
        with outside_transforms():
            for unit in sorted(self.kept, key=attrgetter("order")):
                if unit.state is UnitState.SHARDED and not unit.is_summoned:
                    self._idle.add(unit)
                    unit.start_gather()

    def reshard_all_but(self, in_use: set[Unit]) -> None:
        """A resharded unit keeps its memory until another needs it, in case it is wanted again."""
        for unit in self._live - in_use:
            if unit.state is UnitState.UNSHARDED:
                with outside_transforms():
                    unit.reshard()
                torch.clear_autocast_cache()  # a cached cast's backward would find a placeholder

    def end_forward(self) -> None:
        """The outermost module has returned, or raised."""
        self._end_forward()

    def end_pass(self) -> None:
        """Nothing is expected next, so free every unit that is neither in use nor kept."""
        self._free_all_but(self._unsharded())
        self._recent = (None, None)

    def free_idle(self) -> None:
        """Free the kept units too, since the shards are about to be read or written."""
        self.end_pass()
        idle, self._idle = self._idle - self._live, set()
        _free(idle)

    def hold(self, residency: Residency) -> None:
        """Make the held units whole. They are not live, so nothing reshards or frees them."""
        held = residency.held
        self._order_in_training, self._residency = (self._recent, self._successors), residency
        self._recent, self._successors = (None, None), _round_and_round(residency.streamed)
        self._live.difference_update(held)
        self._idle.difference_update(held)
        self._free_all_but(self._unsharded())
        with outside_transforms():
            for unit, following in zip_longest(held, held[1:]):
                for flat in unit.flats:
                    flat.start_gather(needed=True)
                if following and not following.is_summoned:
                    following.start_gather()
                unit.hold()
        self._end_forward()

    def let_go(self, in_use: set[Unit]) -> None:
        """Undo `hold`, even if that raised."""
        held, self._residency = self._residency.held, _NOT_GENERATING
        self._recent, self._successors = self._order_in_training
        self._live.update(held)
        for unit in held:
            unit.let_go()
        self.reshard_all_but(in_use)
        self._free_all_but(self._unsharded())

    def _unsharded(self) -> set[Unit]:
        return {unit for unit in self._live if unit.state is UnitState.UNSHARDED}

    def _expected(self, in_use: set[Unit]) -> tuple[list[Unit], Unit | None]:
        """The units to gather ahead, and the one after them if its partition may be read ahead."""
        unit = self._successors.get(recent := self._recent)
        if not unit or not (self._overlaps or any(flat.is_offloaded for flat in unit.flats)):
            return [], None
        ahead: list[Unit] = []
        room, size = self._max_live - sum(other.numel for other in in_use), 0
        spare_bytes = self._residency.room - sum(other.nbytes for other in in_use)
        for _ in range(MOST_UNITS_AHEAD):
            if unit not in in_use and unit not in ahead:
                size += unit.numel
                if unit.nbytes > spare_bytes:
                    return ahead, None
                if size > room or (ahead and size > self._prefetch_size):
                    break
                ahead.append(unit)
                spare_bytes -= unit.nbytes
            elif not self._prefetch_size:
                return [], None
            if not (unit := self._successors.get(recent := (recent[1], unit))):
                break
        if not (self._reads_ahead and ahead and unit) or unit in ahead or unit in in_use:
            return ahead, None
        return ahead, unit if any(flat.is_offloaded for flat in unit.flats) else None

    def _read_ahead(self, unit: Unit) -> None:
        self._live.add(unit)
        for flat in unit.flats:
            gathered = flat.records if isinstance(flat, EncodedFlat) else flat
            if isinstance(gathered, GatheredFlat):
                gathered.read_ahead()

    def _free_all_but(self, wanted: set[Unit]) -> None:
        unwanted = self._live - wanted
        if self.kept:
            kept = {unit for unit in unwanted & self.kept if unit.state is UnitState.GATHERED}
            self._idle |= kept
            unwanted -= kept
            for flat in (flat for unit in kept for flat in unit.flats):
                with flat.tiers.putting_off_failure():
                    flat.wait_for_gather()  # after a wrong guess
        _free(unwanted)
        self._live &= wanted


def _round_and_round(units: Sequence[Unit]) -> dict[_Recent, Unit]:
    """The successors if each token uses the units in that order."""
    uses = [*units, *units[:2]]
    return dict(zip(zip([None, None, *uses], [None, *uses], strict=False), uses, strict=False))


def _free(units: Collection[Unit]) -> None:
    for unit in units:
        with outside_transforms():
            unit.free()
