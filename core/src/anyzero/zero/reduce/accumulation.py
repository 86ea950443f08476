"""Where an engine is in its round of micro-batches."""

from dataclasses import dataclass

from anyzero.errors import AnyzeroError


@dataclass
class AccumulationState:
    """The count of micro-batches, from which follows whether the next step updates the weights."""

    accumulation_steps: int
    micro_steps: int = 0
    counted_from: int = 0
    """The micro-step at which an accumulation of this length began."""
    forced_boundary: bool | None = None
    """The caller's own answer to whether the next step updates the weights."""
    syncs: bool = True
    is_mid_accumulation: bool = False
    has_new_gradients: bool = False
    """Whether a backward has come since the last micro-step ended."""

    @property
    def at_boundary(self) -> bool:
        if self.forced_boundary is not None:
            return self.forced_boundary
        return (self.micro_steps + 1 - self.counted_from) % self.accumulation_steps == 0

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
