"""Join the parts that tensor-parallel ranks had, as the files or the user say they were cut."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from anyzero.checkpoint.deepspeed.files import State, config_of
from anyzero.checkpoint.deepspeed.options import Copied, Cut, ImportOptions
from anyzero.checkpoint.deepspeed.tensors import (
    Block,
    Joined,
    Saved,
    Values,
    are_equal,
    index_of,
    rearranged,
    reshaped,
    strides_of,
)
from anyzero.errors import CheckpointError

_SHOWN, _LONGEST_NAME, _MOST_CHOICES = 12, 300, 3
_FUSED_NAME = re.compile(r"qkv|query_key_value|w_pack|c_attn|gate_up|dense_h_to_4h", re.IGNORECASE)
"""The names by which AutoTP knows projections that may be fused."""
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
        self._maps = maps.get("params", {}) if maps.get("version") == 1 else {}
        self._fused = {
            *info.get("autotp_unsupported_parameter_patterns", ()),
            *(p for each in info.get("parameter_with_sub_params", ()) for p in each["patterns"]),
        }
        # AutoTP has such lists too, but they do not tell of every fused projection.
        section = config_of(state).get("tensor_parallel", {})
        is_megatrons = not (section.get("autotp_size") or "parameter_with_sub_params" in info)
        self._patterns = [
            (_compiled(pattern), how)
            for key, how in _KINDS.items()
            for pattern in (info.get(key, ()) if is_megatrons else ())
        ]

    def map_of(self, name: str) -> Mapping[str, Any] | None:
        found: Mapping[str, Any] | None = self._maps.get(_pattern_for(name))
        return found

    def may_be_fused(self, name: str) -> bool:
        return bool(_FUSED_NAME.search(name)) or _pattern_for(name) in self._fused

    def split_of(self, name: str, parts: Sequence[Saved]) -> Cut | Copied | None:
        if parts[0].is_buffer:  # neither of the two splits any
            return Copied() if self._maps or self._patterns else None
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
        # A map of a cut is exact. A tensor that AutoTP calls whole may have been cut by the script.
        if (described := record.map_of(name)) and (how is None or _is_cut(described)):
            result[name] = _mapped(name, parts, described, how != Copied(must_agree=False))
        elif isinstance(how, Cut) and not how.parts and record.may_be_fused(name):
            raise CheckpointError(
                f"{name} may be a fused projection, whose rows a plain join would mix up. If each "
                "rank had its share of each block, give the blocks' sizes, as in --split "
                f"'PATTERN={how.dim}:4,1,1' for queries, keys and values, or '{how.dim}:1,1' for "
                f"gate and up. If each had one unbroken part, pass '{how.dim}:1'."
            )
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
            "Pass --split 'PATTERN=DIM' for those that were cut along a dimension, or "
            "'PATTERN=DIM:SIZES' if they are fused, and then --split '*=whole' for the rest."
        )
    return result


def _concatenated(name: str, parts: Sequence[Saved], cut: Cut) -> Saved:
    dim, shares = cut.dim, cut.parts or (1,)
    shapes, total = [list(part.weights.shape) for part in parts], sum(shares)
    rest = {(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}
    if len(rest) > 1 or any(len(shape) <= dim or shape[dim] % total for shape in shapes):
        fused = f", in parts of {list(shares)}" * (len(shares) > 1)
        raise CheckpointError(
            f"{name} has the shapes {shapes} on the tensor ranks, so it was not cut along "
            f"dimension {dim}{fused}. Say how it was with --split."
        )
    blocks, end = [], 0
    for index, share in enumerate(shares):
        for rank, shape in enumerate(shapes):
            corner, sizes, strides = [0] * len(shape), shape.copy(), strides_of(shape)
            corner[dim], sizes[dim] = end, shape[dim] // total * share
            offset = shape[dim] // total * sum(shares[:index]) * strides[dim]
            blocks.append(Block(corner, sizes, rank, offset, strides))
            end += sizes[dim]
    return rearranged(parts, [*shapes[0][:dim], end, *shapes[0][dim + 1 :]], blocks)


def _is_cut(described: Mapping[str, Any]) -> bool:
    shapes = (list(own["shard_shape"]) for own in described["ranks"].values())
    return any(shape != list(described["logical_shape"]) for shape in shapes)


def _mapped(
    name: str, parts: Sequence[Saved], described: Mapping[str, Any], copies_must_agree: bool
) -> Saved:
    """By AutoTP's map. Several ranks may have a block, such as a head of keys."""
    shape, blocks = described["logical_shape"], dict[Any, Block]()
    for rank, part in enumerate(parts):
        own = described["ranks"][rank]
        pieces = [piece for piece in own["pieces"] if all(piece["shape"])]
        counts = sum(math.prod(map(int, piece["shape"])) for piece in pieces)
        stored = _as_stored(own["shard_shape"], len(part.weights.shape))
        if counts != math.prod(stored) or stored != list(part.weights.shape):
            raise ValueError(f"the map of {name} does not fit rank {rank}'s part")
        for piece in pieces:
            position, strides = piece["source"]
            if piece.get("scale", 1) != 1 or list(strides) != strides_of(shape):
                raise CheckpointError(f"{name} was scaled or permuted, which cannot be imported.")
            block = Block(index_of(position, shape), piece["shape"], rank, *piece["dest"])
            first = blocks.setdefault(block.box, block)
            if copies_must_agree and first is not block:
                _require_equal(name, _alone(first, parts), _alone(block, parts))
    if len(blocks) == 1 and list(parts[0].weights.shape) == list(shape):
        return parts[0]
    whole = rearranged(parts, shape, list(blocks.values()))
    return reshaped(whole, _as_stored(shape, len(parts[0].weights.shape)))


def _as_stored(view: Sequence[int], dims: int) -> list[int]:
    """A map may view a layer's rows as several dimensions, such as heads and their features."""
    sizes, rows = list(map(int, view)), len(view) - dims + 1
    return [math.prod(sizes[:rows]), *sizes[rows:]] if rows > 1 else sizes


def _pattern_for(name: str) -> str:
    """The key under which AutoTP records a parameter."""
    return f"^{re.escape(name)}$"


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
