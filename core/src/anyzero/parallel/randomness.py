"""Random numbers that differ between ranks whose default generators are alike.

The ranks of a tensor group must drop the same elements of a tensor that they all have, and unlike
elements of one that they have split. The default generator serves the first. For the second, it is
*forked*: seeded anew from its own state and from a number that each rank has to itself.

A fork keeps no state of its own. So whatever saves and restores the default generator, as
activation checkpointing and checkpoints do, also replays every fork.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anyzero.hal.accelerator import get_accelerator

_SPREAD = 0x9E3779B97F4A7C15  # odd, so that different salts give different seeds


def digest(state: torch.Tensor) -> int:
    """A generator's state as one number."""
    return zlib.crc32(state.numpy().data)


class RandomFork:
    """A stream that stands in for the device's default one, between `enter` and `leave`."""

    def __init__(self, salt: int) -> None:
        """Ranks with the same `salt` draw the same numbers."""
        self._salt = salt
        self._states: tuple[torch.Tensor, torch.Tensor] | None = None
        """While it is entered: the default stream's state, and its own first."""

    @property
    def is_entered(self) -> bool:
        return self._states is not None

    def enter(self) -> None:
        if self._states is None:
            accelerator = get_accelerator()
            outside = accelerator.get_rng_state()
            accelerator.manual_seed((digest(outside) + (self._salt + 1) * _SPREAD) % 2**63)
            self._states = outside, accelerator.get_rng_state()

    def leave(self, *, always_advances: bool = False) -> None:
        """Go back to the default stream. If this one was used, the next fork will differ.

        Give `always_advances` where some ranks may have drawn numbers and others none.
        """
        if self._states is not None:
            accelerator, (outside, first), self._states = get_accelerator(), self._states, None
            advances = always_advances or not torch.equal(accelerator.get_rng_state(), first)
            accelerator.set_rng_state(outside)
            if advances:
                torch.rand(1, device=accelerator.current_device_name())

    def forget(self) -> None:
        """For when something else has put the default stream back."""
        self._states = None


@contextmanager
def forked(salt: int) -> Iterator[None]:
    """The body draws from a fork."""
    fork = RandomFork(salt)
    fork.enter()
    try:
        yield
    finally:
        fork.leave(always_advances=True)
