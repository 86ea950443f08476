"""A model's arguments: what the ranks of a group must agree on before they run it."""

from typing import Any, NamedTuple, TypeAlias

import torch

from anyzero.errors import AnyzeroError
from anyzero.parallel.communication import Communicator
from anyzero.parallel.sequence.slices import Slices

Arguments: TypeAlias = dict[str, Any]

_PRIME = 65_521


def tokens_in(arguments: Arguments) -> torch.Tensor | None:
    ids = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if ids is None else ids


def is_per_token(value: object, samples: int, length: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:2] == (samples, length)


def shifted(labels: torch.Tensor, ignore_index: int = -100) -> torch.Tensor:
    """What each token is to predict. Shifting after the cut would lose each slice's last label."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=ignore_index)


def require_same_batch(
    communicator: Communicator, tokens: torch.Tensor, arguments: Arguments
) -> None:
    """Compare the shape, and a checksum of the integers. Noise may make the rest differ."""
    checksum = tokens.new_zeros((), dtype=torch.int64)
    for _, value in sorted(arguments.items()):
        if torch.is_tensor(value) and value.dim() == 2 and not value.is_floating_point():
            weights = torch.arange(value.numel(), device=tokens.device) % _PRIME + 1
            checksum = 31 * checksum + (value.to(tokens.device).flatten() * weights).sum()
    # It waits for the device once a forward, as transformers does when it makes the masks.
    found = communicator.exchange_numbers([*tokens.shape[:2], int(checksum)])
    if any(other != found[0] for other in found):
        raise AnyzeroError(
            "The ranks that share a sequence were given different batches. With "
            "sequence_parallel_size alone, give each the same whole batch: choose it by "
            "engine.dp_rank, or use training_data=. If the script cuts the sequences itself, call "
            "UlyssesSPAttentionHF.register_with_transformers, and pass its result as mpu=. Under "
            "Trainer or accelerate, set ParallelismConfig's sp_size in place of the key."
        )


class _Outline(NamedTuple):
    """The shape of the slice that one rank was given."""

    samples: int
    length: int
    positions: int
    has_labels: int
    has_shift_labels: int
    mask_dims: int
    mask_rows: int
    mask_columns: int


def join_slices(
    communicator: Communicator, tokens: torch.Tensor, arguments: Arguments, names: set[str]
) -> tuple[Slices, Arguments]:
    """From each rank's own slice, the lengths, and the arguments with masks and positions whole.

    So are those of the `names` that have a value for each token.
    """
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    sides = (mask.dim(), *mask.shape[-2:]) if torch.is_tensor(mask) else (0, 0, 0)
    labels = (int(arguments.get(name) is not None) for name in ("labels", "shift_labels"))
    own = (*tokens.shape[:2], 0 if positions is None else positions.size(-1), *labels, *sides)
    outlines = [_Outline(*found) for found in communicator.exchange_numbers(own)]
    slices = Slices(communicator, tuple(outline.length for outline in outlines))
    _check(outlines, slices)
    whole = {
        name: slices.gather(arguments[name], 1)
        for name in sorted(arguments.keys() & names - {"attention_mask", "position_ids"})
        if is_per_token(arguments[name], len(tokens), slices.own_length)
    }
    if positions is not None:
        whole["position_ids"] = slices.gather(positions, -1)
    if torch.is_tensor(mask) and (dim := _cut_dim(outlines[0], slices)):
        whole["attention_mask"] = slices.gather(mask, dim)
    return slices, arguments | whole


def _cut_dim(outline: _Outline, slices: Slices) -> int | None:
    """The dimension along which the mask is a slice, if it is one."""
    if outline.mask_dims == 2:
        return 1 if outline.mask_columns != slices.whole_length else None
    return 2 if outline.mask_dims == 4 and outline.mask_rows != slices.whole_length else None


def _check(outlines: list[_Outline], slices: Slices) -> None:
    """All ranks have the same outlines, so all raise or none does."""
    kinds = {
        (o.samples, bool(o.positions), o.has_labels, o.has_shift_labels, o.mask_dims)
        for o in outlines
    }
    cuts = {_cut_dim(outline, slices) for outline in outlines}
    if len(kinds) > 1 or len(cuts) > 1 or 0 in slices.lengths:
        shapes = ", ".join(f"{outline.samples} x {outline.length}" for outline in outlines)
        raise AnyzeroError(
            f"The ranks that share a sequence were given slices of {shapes} tokens. Each needs at "
            "least one token of the same samples, and all or none need position_ids, labels and "
            "a mask."
        )
    whole = slices.whole_length
    for outline in outlines:
        if outline.positions not in (0, outline.length):
            raise AnyzeroError(
                f"A slice of {outline.length} tokens has {outline.positions} position_ids. Cut "
                "them as the tokens are cut."
            )
        either = (outline.length, whole)
        fits = {
            0: True,
            2: outline.mask_columns in either,
            4: outline.mask_rows in either and outline.mask_columns == whole,
        }
        if not fits.get(outline.mask_dims):
            raise AnyzeroError(
                f"An attention_mask that ends in {outline.mask_rows} x {outline.mask_columns} does "
                f"not fit a slice of {outline.length} tokens out of {whole}. Give the whole mask, "
                "or cut a 2-D one as the tokens are cut, or a 4-D one along its queries alone."
            )
