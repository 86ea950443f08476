"""Pass a model's weights from its flats to the ones that replace them, or to no flat at all."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import nn

from anyzero.zero import owners
from anyzero.zero.early_shard import EarlyShard, early_shard_of
from anyzero.zero.params import marks
from anyzero.zero.params.encoded import EncodedFlat
from anyzero.zero.params.flat import Flat, FlatContext
from anyzero.zero.params.placeholder import set_values


def hand_over(
    model: nn.Module,
    flats: Sequence[Flat],
    replacements: Mapping[torch.Tensor, torch.Tensor],
    context: FlatContext,
) -> None:
    """Tell the new flats' context where the weights are, and give up the parameters. Collective."""
    places: dict[torch.Tensor, tuple[Flat, int]] = {
        p: (flat, position) for flat in flats for position, p in enumerate(flat.parameters)
    }
    in_model = set(model.parameters())
    for parameter in in_model:
        if (forerunner := replacements.get(parameter, parameter)) in places:
            flat, position = places[forerunner]
            context.given_dtypes[parameter] = flat.context.given_dtypes[forerunner]
            is_same = parameter is forerunner and position not in flat.resized
            if is_same and isinstance(flat, EncodedFlat):
                context.earlier_values[parameter] = flat.hand_over(position)
            elif not early_shard_of(parameter):
                context.earlier_values[parameter] = partial(_values, parameter, flat, position)
    for flat, position in places.values():
        parameter = flat.parameters[position]
        owners.unregister(parameter)
        if parameter not in in_model:  # but the script may have kept it
            set_values(parameter, flat.exact_values(position).to(flat.dtype))
            marks.unmark(parameter)
            if not flat.resident:
                shard_alone(flat, position)


def shard_alone(flat: Flat, position: int) -> None:
    """Leave a parameter that has been made whole as `zero.Init` would leave it. Collective."""
    allocate = partial(flat.tiers.weights.allocate, flat.places.weights)
    parameter, name = flat.parameters[position], flat.layout.segments[position].name
    EarlyShard(parameter, name, flat.context.transport, flat.group.copies, allocate).shard()


def _values(parameter: torch.Tensor, flat: Flat, position: int) -> torch.Tensor:
    """The weights of a parameter that had, or that takes, that place in a flat. Collective.

    Wherever a new value is the rounding of the master in its place, it keeps the master's digits.
    """
    earlier = flat.assemble(flat.weights_of(position))
    if parameter is flat.parameters[position] and position not in flat.resized:
        return earlier
    dtype = torch.promote_types(parameter.dtype, earlier.dtype)
    values = parameter.detach().to(earlier.device, dtype, copy=True)
    if values.ndim == earlier.ndim and earlier.dtype != flat.dtype:
        shared = tuple(slice(min(sizes)) for sizes in zip(values.shape, earlier.shape, strict=True))
        is_kept = earlier[shared].to(flat.dtype) == values[shared]
        values[shared] = torch.where(is_kept, earlier[shared], values[shared])
    return values
