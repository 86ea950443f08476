"""Megatron's named random streams, for dropout on tensors that a model has split itself."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from anyzero._torch_private import backward_number, in_backward
from anyzero.errors import AnyzeroError
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.generators import Generator, register_generator

MODEL_PARALLEL = "model-parallel-rng"


class CudaRNGStatesTracker:
    """Named random streams, each of which can stand in for the device's own. Any device will do."""

    def __init__(self) -> None:
        self.states_: dict[str, torch.Tensor] = {}
        self.seeds_: set[int] = set()
        self._rewound_in = -1
        """The backward in which the streams were last set."""

    def reset(self) -> None:
        """Forget every stream."""
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, torch.Tensor]:
        return dict(self.states_)

    def set_states(self, states: Mapping[str, torch.Tensor]) -> None:
        self.states_, self._rewound_in = dict(states), backward_number()

    def add(self, name: str, seed: int) -> None:
        """Start a stream from that seed. The device's own is left as it was."""
        if name in self.states_ or seed in self.seeds_:
            raise AnyzeroError(
                f"There is a random stream called {name!r} already, or one with the seed {seed}. "
                "Give each its own name and seed."
            )
        self.seeds_.add(seed)
        self.states_[name] = get_accelerator().get_rng_state()
        with self.fork(name):
            get_accelerator().manual_seed(seed)
        if self is TRACKER:
            register_generator("tracker", Generator(self.get_states, self.set_states))

    @contextmanager
    def fork(self, name: str = MODEL_PARALLEL) -> Iterator[None]:
        """The body draws from that stream."""
        if name not in self.states_:
            raise AnyzeroError(
                f"There is no random stream called {name!r}. Add it, or call "
                "model_parallel_cuda_manual_seed first."
            )
        if in_backward() and self._rewound_in != backward_number():
            raise AnyzeroError(
                f"The random stream {name!r} is used in a region that backward runs again, but "
                "nothing has rewound it, so the gradients would be those of other random numbers. "
                "Use anyzero.checkpointing.checkpoint in place of torch's."
            )
        accelerator = get_accelerator()
        outside = accelerator.get_rng_state()
        accelerator.set_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = accelerator.get_rng_state()
            accelerator.set_rng_state(outside)


TRACKER = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    """The process's tracker. `checkpoint` replays its streams, and `save_checkpoint` keeps them."""
    return TRACKER


def set_device_state(new_state: torch.Tensor, device: Any = -1) -> None:
    get_accelerator().set_rng_state(new_state)
