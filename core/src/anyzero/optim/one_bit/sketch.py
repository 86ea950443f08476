"""Estimate the norm of a sum over ranks, without sending its terms.

The ranks' own norms will not do: they are larger than that of their mean by a factor that depends
on the noise, so clipping by them would shrink every step once the warm-up had ended.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from anyzero.zero.transport import Transport

_COLUMNS = 251  # a prime, so that a matrix's own rows and columns do not line up with these
_REPEATS = 8


class NormSketch:
    """A fixed, random, linear map to a few thousand numbers, which keeps a vector's norm roughly.

    Being linear, the sum of the ranks' sketches is the sketch of their sum. The vector is folded
    into rows, and those are added up with random signs, several times over.
    """

    def __init__(self, lengths: Sequence[int], transport: Transport) -> None:
        """The vector comes in parts of those lengths."""
        self._transport = transport
        rows = max(lengths, default=0) // _COLUMNS + 1 + len(lengths)
        generator = torch.Generator("cpu").manual_seed(0)
        bits = torch.randint(2, (_REPEATS, rows), generator=generator, device="cpu")
        self._signs = bits.float().mul_(2).sub_(1).to(transport.device)

    def squares_of_sum(self, parts: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """About the sum's sum of squares. It is not finite if any term is not. Collective."""
        sketch = self._signs.new_zeros(_REPEATS, _COLUMNS)
        # Each part starts one sign later, so that parts with equal values do not add up.
        for first, part in enumerate(parts):
            if part is None:
                continue
            values, rows = part.float(), len(part) // _COLUMNS
            folded, rest = values.split([rows * _COLUMNS, len(part) % _COLUMNS])
            signs = self._signs[:, first : first + rows + 1]
            sketch.addmm_(signs[:, :-1], folded.view(rows, _COLUMNS))
            sketch.addcmul_(signs[:, -1:], F.pad(rest, (0, _COLUMNS - len(rest))))
        self._transport.all_reduce("a sketch of the gradient", sketch)
        return sketch.square().sum().view(1) / _REPEATS
