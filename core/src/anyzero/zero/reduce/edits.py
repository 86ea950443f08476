"""The gradients that a script has been handed, or has assigned, through `.grad`."""

from collections import defaultdict
from collections.abc import Collection

import torch

from anyzero.errors import AnyzeroError
from anyzero.zero.reduce.gradient import FlatGradient

_Values = dict[int, torch.Tensor | None]


class GradientEdits:
    """What the script takes to be each parameter's gradient, until `commit` makes it so.

    The script keeps these tensors and may write to them by any route. So they are copies, and they
    are compared by value.
    """

    def __init__(self) -> None:
        self._values = defaultdict[FlatGradient, _Values](dict)
        self._assigned = defaultdict[FlatGradient, set[int]](set)
        self._withheld = defaultdict[FlatGradient, set[int]](set)

    def __bool__(self) -> bool:
        return any(self._values.values())

    def has(self, gradient: FlatGradient, position: int) -> bool:
        return position in self._values.get(gradient, ())

    def is_assigned(self, gradient: FlatGradient, position: int) -> bool:
        return position in self._assigned.get(gradient, ())

    def get(self, gradient: FlatGradient, position: int) -> torch.Tensor | None:
        return self._values[gradient][position]

    def hand_out(self, gradient: FlatGradient, position: int, scale: float) -> torch.Tensor | None:
        """An unscaled copy of a gradient that has been reduced, and is whole on this rank."""
        if not gradient.is_reduced:
            return None
        values = _unscaled(gradient, position, scale)
        # Another rank may have used it, which this one can tell only from the sum.
        if position not in gradient.used and not values.any():
            return None
        self._values[gradient][position] = values
        return values

    def withhold(self, gradient: FlatGradient, position: int) -> None:
        """The script was told that there is no gradient, although there may be one."""
        self._withheld[gradient].add(position)

    def assign(self, gradient: FlatGradient, position: int, values: torch.Tensor | None) -> None:
        segment = gradient.flat.layout.segments[position]
        if values is not None and position in self._withheld.get(gradient, ()):
            if not values.any():  # the usual way to fill in for unused parameters
                return
            raise AnyzeroError(
                f"The .grad of {segment.name} read as None only because this rank does not have "
                "it whole, so assigning to it could lose that gradient. Use safe_get_full_grad "
                "and safe_set_full_grad from anyzero.utils."
            )
        if values is not None and values.shape != segment.shape:
            raise AnyzeroError(
                f"{segment.name} has the shape {tuple(segment.shape)}, so its .grad cannot be of "
                f"shape {tuple(values.shape)}. At stage 3, take the shape from ds_shape."
            )
        self._values[gradient][position] = values
        self._assigned[gradient].add(position)

    @torch.no_grad()
    def commit(self, scale: float) -> None:
        """Replace each gradient that the script has changed by the average of the ranks' values."""
        changes = {gradient: self._changes_of(gradient, scale) for gradient in self._values}
        # Clipping or measuring spreads an overflow over every gradient, maybe on one rank alone.
        # The step is skipped either way, so such edits need not be sent.
        if any(changes.values()) and not any(self._still_overflows(g, scale) for g in changes):
            for gradient, changed in changes.items():
                if changed:
                    gradient.replace(changed, scale)
        self.clear()

    def forget(self, gradient: FlatGradient, positions: Collection[int]) -> None:
        for position in positions:
            self._values.get(gradient, {}).pop(position, None)
        for marked in (self._assigned, self._withheld):
            marked.get(gradient, set()).difference_update(positions)

    def clear(self) -> None:
        self._values.clear()
        self._assigned.clear()
        self._withheld.clear()

    def _changes_of(self, gradient: FlatGradient, scale: float) -> _Values:
        return {
            position: values
            for position, values in self._values[gradient].items()
            if values is None
            or self.is_assigned(gradient, position)
            or not _equal(values, _unscaled(gradient, position, scale))
        }

    def _still_overflows(self, gradient: FlatGradient, scale: float) -> bool:
        """Whether a gradient that was handed out was not finite, and is not finite now."""
        return any(
            values is not None
            and not self.is_assigned(gradient, position)
            and not values.isfinite().all()
            and not _unscaled(gradient, position, scale).isfinite().all()
            for position, values in self._values[gradient].items()
        )


@torch.inference_mode(False)
def _unscaled(gradient: FlatGradient, position: int, scale: float) -> torch.Tensor:
    local = gradient.gradient_of(position)
    values = local.read().view(local.segment.shape)
    if scale == 1:
        return values.to(torch.promote_types(values.dtype, gradient.flat.dtype), copy=True)
    return values.to(gradient.flat.plan.exact_dtype) / scale  # in fp16 they would vanish


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.allclose(first, second, 0, 0, equal_nan=True)
