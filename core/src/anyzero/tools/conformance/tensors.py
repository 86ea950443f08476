"""Guarded device buffers, and comparisons that say where two tensors differ."""

from typing import NamedTuple

import torch

from anyzero.tools.conformance.expectations import Failure, expect, expect_equal

_GUARD = 64  # elements: wider than any vector store, and a multiple of any alignment
_SENTINEL = 123  # exact in every dtype; unlike NaN, arithmetic changes it


class Tolerance(NamedTuple):
    """How far a value may be from the one that is wanted."""

    relative: float = 0.0
    absolute: float = 0.0


EXACT = Tolerance()


class Guarded:
    """Values on the device, `shift` elements off alignment, between two regions of sentinels."""

    def __init__(
        self, name: str, values: torch.Tensor, device: torch.device, shift: int = 0
    ) -> None:
        self.name, self.initial = name, values
        self._span = slice(_GUARD + shift, _GUARD + shift + values.numel())
        padded = torch.full([self._span.stop + _GUARD], _SENTINEL, dtype=values.dtype)
        padded[self._span] = values
        self._padded = padded.to(device)
        self.tensor = self._padded[self._span]

    def read(self, member: str) -> torch.Tensor:
        """The values now, on the host, once both guards have been found intact."""
        padded = self._padded.to("cpu", copy=True)
        for side, guard in (
            ("before the start", padded[: self._span.start]),
            ("past the end", padded[self._span.stop :]),
        ):
            if damaged := int((guard != _SENTINEL).sum()):
                elements = f"{damaged} element{'s' * (damaged > 1)}"
                raise Failure(member, f"wrote {elements} {side} of {self.name}")
        return padded[self._span]

    def expect_unchanged(self, member: str) -> None:
        expect_close(
            member, f"{self.name}, which is only to be read,", self.read(member), self.initial
        )


def expect_close(
    member: str, what: str, found: torch.Tensor, wanted: torch.Tensor, limit: Tolerance = EXACT
) -> None:
    """With a tolerance, an infinity matches a NaN, since formulas differ in which they give."""
    expect_equal(member, found.dtype, wanted.dtype, f"{what} has the dtype")
    expect_equal(member, tuple(found.shape), tuple(wanted.shape), f"{what} has the shape")
    found, wanted = found.detach().cpu().flatten(), wanted.detach().cpu().flatten()
    if torch.equal(found, wanted):
        return
    if limit == EXACT:
        agree = (found == wanted) | (found.isnan() & wanted.isnan())
    else:
        agree = torch.isclose(found.double(), wanted.double(), limit.relative, limit.absolute)
        agree |= ~found.isfinite() & ~wanted.isfinite()
    wrong = (~agree).nonzero().flatten()
    if len(wrong):
        first = int(wrong[0])
        raise Failure(
            member,
            f"{what} has {found[first].item():.9g} at index {first}, and not "
            f"{wanted[first].item():.9g}; {len(wrong)} of {len(found)} elements are wrong",
        )


def expect_on(member: str, tensor: torch.Tensor, device: torch.device) -> None:
    is_there = tensor.device.type == device.type and device.index in (None, tensor.device.index)
    expect(member, is_there, f"gave a tensor on {tensor.device}, and not on {device}")
