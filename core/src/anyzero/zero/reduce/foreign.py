"""Gradients that a model gets from another engine's loss, as a GAN's critic does."""

from collections.abc import Sequence

from anyzero.zero.reduce.accumulation import AccumulationState
from anyzero.zero.reduce.gradient import FlatGradient, Snapshot


class ForeignGradients:
    """What lets `zero_grad` drop those gradients, and keep an accumulation that is under way."""

    def __init__(self, accumulation: AccumulationState) -> None:
        self._accumulation = accumulation
        self._snapshots: dict[FlatGradient, Snapshot] = {}
        self._taken_at = -1
        self._are_wanted = False

    def expect(self, gradients: Sequence[FlatGradient]) -> None:
        """Some are about to be added, so remember what has accumulated before them."""
        if self._taken_at != self._accumulation.micro_steps:
            self.keep()
        if self._accumulation.is_mid_accumulation and not (self._snapshots or self._are_wanted):
            self._snapshots = {gradient: gradient.snapshot() for gradient in gradients}
            self._taken_at = self._accumulation.micro_steps

    def keep(self) -> None:
        """A script that keeps them trains two models on one loss, and needs no more snapshots."""
        self._are_wanted |= bool(self._snapshots)
        self._snapshots = {}

    def drop(self) -> bool:
        """Go back to before them, and say whether that was possible."""
        if not self._snapshots or self._taken_at != self._accumulation.micro_steps:
            return False
        while self._snapshots:
            gradient, snapshot = self._snapshots.popitem()
            gradient.roll_back(snapshot)
        return True
