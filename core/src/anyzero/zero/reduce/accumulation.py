"""Where an engine is in its round of micro-batches."""

import math
from dataclasses import dataclass

from anyzero.errors import AnyzeroError


@dataclass
class AccumulationState:
    """The count of micro-batches, from which follows whether the next step updates the weights."""

    accumulation_steps: int
    is_managed: bool = True
    """If it is not, nothing is counted, and every step updates the weights."""
    micro_steps: int = 0
    counted_from: int = 0
    """The micro-step at which an accumulation of this length began."""
    forced_boundary: bool | None = None
    """The caller's own answer to whether the next step updates the weights."""
    syncs: bool = True
    coalesces: bool = False
    """Whether even gradients that are to be sharded stay on this rank for now."""
    backward_passes: int = 0
    """How many the gradients so far have come from, without other engines'."""
    is_mid_accumulation: bool = False
    has_new_gradients: bool = False
    """Whether a backward has come since the last micro-step ended."""
    shares: tuple[float, ...] = ()
    """What each micro-batch's loss counts for in this step, if the engine's loader has said so."""

    @property
    def counts_steps(self) -> bool:
        """Whether it is the count of calls of `step` that ends an accumulation."""
        return self.is_managed and self.forced_boundary is None

    @property
    def place(self) -> int:
        """How many micro-batches of this accumulation are done."""
        done = self.micro_steps - self.counted_from if self.counts_steps else self.backward_passes
        return done % self._length

    @property
    def weight(self) -> float:
        """What the next backward's loss counts for, beside that of an even micro-batch."""
        if not self.shares:
            return 1.0
        weight = self.shares[self.place] * self.accumulation_steps
        return 1.0 if math.isclose(weight, 1) else weight

    @property
    def _length(self) -> int:
        return len(self.shares) or self.accumulation_steps

    @property
    def at_boundary(self) -> bool:
        if self.forced_boundary is not None:
            return self.forced_boundary
        done = self.micro_steps + 1 - self.counted_from
        return not self.is_managed or done % self._length == 0

    @property
    def is_last_backward(self) -> bool:
        """Whether an update is known to follow the next backward."""
        is_known = self.is_managed or self.forced_boundary is not None
        return is_known and self.syncs and self.at_boundary

    @property
    def micro_batches(self) -> int:
        """How many the next update stands for."""
        return self.accumulation_steps if self.is_managed else self.backward_passes

    def set_accumulation_steps(self, steps: int) -> None:
        if self.is_mid_accumulation:
            raise AnyzeroError("The batch size cannot change in the middle of an accumulation.")
        self.accumulation_steps, self.counted_from = steps, self.micro_steps

    def restart(self) -> None:
        """Have the next micro-batch begin an accumulation, wherever the last one had got to."""
        self.counted_from, self.is_mid_accumulation = self.micro_steps, False

    def end_micro_step(self) -> bool:
        """Whether the weights are to be updated now."""
        at_boundary = self.at_boundary
        self.micro_steps += 1
        self.is_mid_accumulation, self.has_new_gradients = not at_boundary, False
        return at_boundary
