"""Keep in memory the units in use and the one expected next, and no others."""

from collections.abc import Sequence

import torch

from anyzero._torch_private import outside_transforms
from anyzero.zero.params.unit import Unit, UnitState
from anyzero.zero.plan.policy import Policy
from anyzero.zero.transport import Transport

_Recent = tuple[Unit | None, Unit | None]


class Prefetcher:
    """What moves units between their states, and guesses which will be needed next."""

    def __init__(self, units: Sequence[Unit], policy: Policy, transport: Transport) -> None:
        """At most one unit is gathered ahead, if the whole elements stay within `max_live`."""
        self._overlaps = transport.overlaps
        self._max_live = policy.config.zero_optimization.max_live_parameters
        self._live: set[Unit] = set()
        """Those that may be holding memory."""
        # Two units of context tell forward from backward, and a tied unit's uses apart.
        self._recent: _Recent = (None, None)
        self._successors: dict[_Recent, Unit] = {}

    def unshard(self, units: Sequence[Unit]) -> None:
        """Make the units' parameters whole, and start on the unit that came next last time."""
        units = [u for u in units if u.state is not UnitState.UNSHARDED and not u.is_summoned]
        if not units:
            return
        for unit in units:
            if unit is not self._recent[1]:
                self._successors[self._recent] = unit
                self._recent = (self._recent[1], unit)
        in_use = self._unsharded().union(units)
        expected = self._successors.get(self._recent)
        ahead = [expected] if expected and self._may_prefetch(expected, in_use) else []
        self._free_all_but(in_use.union(ahead))
        self._live.update(units, ahead)
        with outside_transforms():
            for unit in units:
                unit.unshard()
            for unit in ahead:  # last, so that the waits above do not include it
                unit.start_gather()

    def reshard_all_but(self, in_use: set[Unit]) -> None:
        """A resharded unit keeps its memory until another needs it, in case it is wanted again."""
        for unit in self._live - in_use:
            if unit.state is UnitState.UNSHARDED:
                with outside_transforms():
                    unit.reshard()
                torch.clear_autocast_cache()  # a cached cast's backward would find a placeholder

    def end_pass(self) -> None:
        """Nothing is expected next, so free every unit that is not in use."""
        self._free_all_but(self._unsharded())
        self._recent = (None, None)

    def end_forward(self) -> None:
        """The outermost module has returned, or raised."""

    def free_idle(self) -> None:
        """Free every unit that is not in use, since the shards are about to be read or written."""
        self.end_pass()

    def _unsharded(self) -> set[Unit]:
        return {unit for unit in self._live if unit.state is UnitState.UNSHARDED}

    def _may_prefetch(self, unit: Unit, in_use: set[Unit]) -> bool:
        saves_time = self._overlaps or any(flat.is_offloaded for flat in unit.flats)
        return saves_time and sum(other.numel for other in {*in_use, unit}) <= self._max_live

    def _free_all_but(self, wanted: set[Unit]) -> None:
        for unit in self._live - wanted:
            with outside_transforms():
                unit.free()
        self._live &= wanted
