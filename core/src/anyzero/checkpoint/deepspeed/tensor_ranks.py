"""Join the parts that tensor-parallel ranks had, as the files or the user say they were cut."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from anyzero.checkpoint.deepspeed.files import State
from anyzero.checkpoint.deepspeed.options import Copied, Cut, ImportOptions
from anyzero.checkpoint.deepspeed.tensors import (
    Block,
    Joined,
    Saved,
    Values,
    are_equal,
    index_of,
    rearranged,
    strides_of,
)
from anyzero.errors import CheckpointError

_SHOWN, _LONGEST_NAME, _MOST_CHOICES = 12, 300, 3
_KINDS: dict[str, Cut | Copied | None] = {
    "tp_replicated_parameter_patterns": Copied(),
    "parameter_to_average_patterns": None,
    "parameter_with_2_sub_params_cat_dim_0": Cut(0, (1, 1)),
    "parameter_with_row_parallelism_patterns": Cut(1),
}


class _Record:
    """DeepSpeed's `universal_checkpoint_info`.

    AutoTP maps each parameter's blocks. Megatron-DeepSpeed lists patterns of the names that were
    not simply cut along their first dimension.
    """

    def __init__(self, state: State) -> None:
        info = state.get("universal_checkpoint_info") or {}
        maps = info.get("affine_map") or {}
        self.maps = maps.get("params", {}) if maps.get("version") == 1 else {}
        # AutoTP has such lists too, but they do not tell of every fused projection.
        section = state.get("ds_config", {}).get("tensor_parallel", {})
        is_megatrons = not (section.get("autotp_size") or "parameter_with_sub_params" in info)
        self._patterns = [
            (_compiled(pattern), how)
            for key, how in _KINDS.items()
            for pattern in (info.get(key, ()) if is_megatrons else ())
        ]

    def split_of(self, name: str, parts: Sequence[Saved]) -> Cut | Copied | None:
        if parts[0].is_buffer:  # neither of the two splits any
            return Copied() if self.maps or self._patterns else None
        if not self._patterns or len(name) > _LONGEST_NAME:
            return None
        for pattern, how in self._patterns:
            if pattern.match(name):
                return how
        # A list may leave out a whole parameter, so equal parts may be copies.
        return None if are_equal(parts[0].weights, parts[1].weights) else Cut(0)


def joined(
    ranks: Sequence[Mapping[str, Saved]], state: State, options: ImportOptions
) -> dict[str, Saved]:
    """The unsplit model's tensors, from each tensor rank's. `state` is the first rank's file."""
    if len(ranks) == 1:
        return dict(ranks[0])
    for number, theirs in enumerate(ranks):
        if odd := theirs.keys() ^ ranks[0].keys():
            raise CheckpointError(f"Only one of tensor ranks 0 and {number} has {min(odd)}.")
    record, result, unknown = _Record(state), {}, []
    for name in ranks[0]:
        parts, how = [rank[name] for rank in ranks], options.split_of(name)
        if how is None and (blocks := record.maps.get(f"^{re.escape(name)}$")):
            result[name] = _mapped(name, parts, blocks)
        elif (how := how or record.split_of(name, parts)) is None:
            unknown.append(name)
        elif isinstance(how, Cut):
            result[name] = _concatenated(name, parts, how)
        else:
            for part in parts[1:] if how.must_agree else ():
                _require_equal(name, parts[0].weights, part.weights)
            result[name] = parts[0]
    if unknown:
        kinds = list(dict.fromkeys(re.sub(r"(?<![^.])\d+\.", "*.", name) for name in unknown))
        raise CheckpointError(
            f"The checkpoint does not say how {len(unknown)} of its tensors were split among "
            f"{len(ranks)} ranks: {', '.join(kinds[:_SHOWN])}{', ...' * (len(kinds) > _SHOWN)}. "
            "Pass --split 'PATTERN=DIM' for those that were cut along a dimension, and then "
            "--split '*=whole' for the rest."
        )
    return result


def _concatenated(name: str, parts: Sequence[Saved], cut: Cut) -> Saved:
    dim, shapes, total = cut.dim, [list(part.weights.shape) for part in parts], sum(cut.parts)
    rest = {(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}
    if len(rest) > 1 or any(len(shape) <= dim or shape[dim] % total for shape in shapes):
        fused = f", in parts of {list(cut.parts)}" * (len(cut.parts) > 1)
        raise CheckpointError(
            f"{name} has the shapes {shapes} on the tensor ranks, so it was not cut along "
            f"dimension {dim}{fused}. Say how it was with --split."
        )
    blocks, end = [], 0
    for index, share in enumerate(cut.parts):
        for rank, shape in enumerate(shapes):
            corner, sizes, strides = [0] * len(shape), shape.copy(), strides_of(shape)
            corner[dim], sizes[dim] = end, shape[dim] // total * share
            offset = shape[dim] // total * sum(cut.parts[:index]) * strides[dim]
            blocks.append(Block(corner, sizes, rank, offset, strides))
            end += sizes[dim]
    return rearranged(parts, [*shapes[0][:dim], end, *shapes[0][dim + 1 :]], blocks)


def _mapped(name: str, parts: Sequence[Saved], described: Mapping[str, Any]) -> Saved:
    """By AutoTP's map. Several ranks may have a block, such as a head of keys."""
    shape, blocks = described["logical_shape"], dict[Any, Block]()
    for rank, part in enumerate(parts):
        own = described["ranks"][rank]
        pieces = [piece for piece in own["pieces"] if all(piece["shape"])]
        counts = sum(math.prod(map(int, piece["shape"])) for piece in pieces)
        if not counts == math.prod(map(int, own["shard_shape"])) == math.prod(part.weights.shape):
            raise ValueError(f"the map of {name} does not fit rank {rank}'s part")
        for piece in pieces:
            position, strides = piece["source"]
            if piece.get("scale", 1) != 1 or list(strides) != strides_of(shape):
                raise CheckpointError(f"{name} was scaled or permuted, which cannot be imported.")
            block = Block(index_of(position, shape), piece["shape"], rank, *piece["dest"])
            if (first := blocks.setdefault(block.box, block)) is not block:
                _require_equal(name, _alone(first, parts), _alone(block, parts))
    if len(blocks) == 1 and list(parts[0].weights.shape) == list(shape):
        return parts[0]
    return rearranged(parts, shape, list(blocks.values()))


def _alone(block: Block, parts: Sequence[Saved]) -> Values:
    moved = block._replace(corner=[0] * len(block.sizes))
    return Joined(block.sizes, [moved], [part.weights for part in parts])


def _require_equal(name: str, one: Values, other: Values) -> None:
    if not are_equal(one, other):
        raise CheckpointError(
            f"{name} should be the same on the tensor ranks, but differs. If it was cut along a "
            f"dimension, pass --split '{name}=DIM'. To take the first rank's copy, pass "
            f"--split '{name}=first'."
        )


def _compiled(pattern: str) -> re.Pattern[str]:
    """A file's regular expression, unless matching it could take very long."""
    bare = re.sub(r"\\.", "_", pattern)
    choices = sum(map(bare.count, "*+?{")) + bool("|" in bare) * bare.count("(")
    if choices > _MOST_CHOICES or re.search(r"\)[*+{]", bare):
        raise ValueError(f"its pattern {pattern[:100]!r} is too intricate")
    return re.compile(pattern)
