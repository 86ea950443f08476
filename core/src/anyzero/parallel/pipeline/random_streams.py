"""Keep the stages' random numbers apart.

Scripts seed every rank alike. Left alone, the first block of each stage would then drop the same
elements as the first block of the model.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from anyzero.parallel.randomness import forked


@contextmanager
def random_stream_of(stage: int) -> Iterator[None]:
    """In the body, torch draws numbers that no other stage draws, on the device and the host."""
    if stage == 0:
        yield
        return
    seed = int(torch.randint(2**31, (), device="cpu")) + stage
    with torch.random.fork_rng(devices=[]), forked(stage):
        torch.default_generator.manual_seed(seed)  # models decide to skip a layer by this one
        yield


def python_state() -> Any:
    """That of Python's and NumPy's generators. Their draws cannot be seen, so it is passed on."""
    name, keys, *rest = np.random.get_state()
    return random.getstate(), (name, keys.tobytes(), *rest)  # type: ignore[attr-defined]


def set_python_state(state: Any) -> None:
    name, keys, position, has_gauss, gauss = state[1]
    random.setstate(state[0])
    np.random.set_state((name, np.frombuffer(keys, dtype=np.uint32), position, has_gauss, gauss))


def reseed_python() -> None:
    """Leave the numbers that would come next to the later stages, which are sent the state."""
    random.seed(random.getrandbits(128))
    np.random.seed(np.random.randint(2**31, size=4))
