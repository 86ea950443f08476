"""Seeds and generator states decide what the device draws."""

from collections.abc import Callable

import torch

from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import expect, expect_equal
from anyzero.tools.conformance.subject import Subject
from anyzero.tools.conformance.tensors import expect_close

checks = Checks("rng")


def _draw(device: torch.device) -> torch.Tensor:
    return torch.rand(257, device=device).cpu()


def _expect_seeds(member: str, seed: Callable[[int], object], device: torch.device) -> None:
    draws = []
    for value in (11, 11, 12):
        seed(value)
        draws.append(_draw(device))
    expect_close(member, "a second draw from one seed", draws[1], draws[0])
    expect(member, not torch.equal(draws[0], draws[2]), "two seeds gave the same numbers")


@checks.add("seeds", "manual_seed manual_seed_all initial_seed")
def seeds(subject: Subject) -> None:
    for member, value in (("manual_seed", 21), ("manual_seed_all", 2**40 + 22)):
        _expect_seeds(member, getattr(subject.accelerator, member), subject.device)
        getattr(subject.accelerator, member)(value)
        _draw(subject.device)
        expect_equal("initial_seed", subject.accelerator.initial_seed(), value)


@checks.add("state", "get_rng_state set_rng_state")
def state(subject: Subject) -> None:
    accelerator = subject.accelerator
    for index in ((), (0,)):
        _draw(subject.device)  # so that restoring the seed alone is not enough
        saved = accelerator.get_rng_state(*index)
        is_portable = isinstance(saved, torch.Tensor) and saved.is_cpu
        expect("get_rng_state", is_portable, "did not return a host tensor, as a checkpoint needs")
        first = _draw(subject.device)
        moved = not torch.equal(accelerator.get_rng_state(*index), saved)
        expect("get_rng_state", moved, "returned the same state before and after a draw")
        accelerator.set_rng_state(saved.clone(), *index)
        expect_close("set_rng_state", "the draw after restoring", _draw(subject.device), first)


@checks.add("generators", "default_generator random")
def generators(subject: Subject) -> None:
    generator = subject.accelerator.default_generator(0)
    _expect_seeds("default_generator", generator.manual_seed, subject.device)
    _expect_seeds("random", subject.accelerator.random().manual_seed, torch.device("cpu"))
