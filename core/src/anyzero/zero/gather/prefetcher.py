"""Keep in memory the units in use and the one expected next, and no others."""

from collections.abc import Sequence

import torch

from anyzero.zero.params.unit import Unit
from anyzero.zero.transport import Transport

_Recent = tuple[Unit | None, Unit | None]


class Prefetcher:
    def __init__(self, transport: Transport, max_live: float) -> None:
        """At most one unit is fetched ahead, if the gathered elements stay within `max_live`."""
        self._transport, self._max_live = transport, max_live
        self._fetched: set[Unit] = set()
        self._shown: set[Unit] = set()
        # Two units of context tell forward from backward, and a tied unit's uses apart.
        self._recent: _Recent = (None, None)
        self._successors: dict[_Recent, Unit] = {}

    def show(self, units: Sequence[Unit]) -> None:
        """Make the units' parameters whole, and start on the unit that came next last time."""
        units = [unit for unit in units if unit not in self._shown and not unit.is_lent]
        if not units:
            return
        for unit in units:
            if unit is not self._recent[1]:
                self._successors[self._recent] = unit
                self._recent = (self._recent[1], unit)
        self._shown.update(units)
        expected = self._successors.get(self._recent)
        ahead = [expected] if expected and self._may_prefetch(expected) else []
        self._drop_all_but({*self._shown, *ahead})
        self._fetched.update(units, ahead)
        for unit in units:
            unit.show()
        for unit in ahead:  # last, so that the waits above do not include it
            unit.fetch()

    def hide_all_but(self, in_use: set[Unit]) -> None:
        """A hidden unit keeps its memory until another needs it, in case it is wanted again."""
        for unit in self._shown - in_use:
            unit.hide()
            torch.clear_autocast_cache()  # a cached cast's backward would find the unit hidden
        self._shown &= in_use

    def end_pass(self) -> None:
        """Nothing is expected next, so free every hidden unit."""
        self._drop_all_but(self._shown)
        self._recent = (None, None)

    def _may_prefetch(self, unit: Unit) -> bool:
        live = sum(other.numel for other in {*self._shown, unit})
        is_offloaded = any(flat.is_offloaded for flat in unit.flats)
        return live <= self._max_live and (self._transport.overlaps or is_offloaded)

    def _drop_all_but(self, wanted: set[Unit]) -> None:
        for unit in self._fetched - wanted:
            unit.drop()
        self._fetched &= wanted
