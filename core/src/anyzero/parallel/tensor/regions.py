"""Regions: column layers, the row layer that they feed, and the split activations between them.

A plan names only the layers. It does not say how a fused weight is laid out, which of the module's
attributes count its heads, or which small parameters act on the split activations. So a region
proposes *layouts*, the likeliest first, and the rehearsal finds one that is right.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

from torch import nn

from anyzero.parallel.splitting import shares, unsplit_shape
from anyzero.parallel.tensor.layers import Layer, Segment, units_in
from anyzero.parallel.tensor.styles import Rule, Style

# What attention modules call their sizes.
_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "dim_head", "d_head")
_QUERY_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_KEY_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "n_local_kv_heads")
_GROUP_SIZES = ("num_key_value_groups", "num_queries_per_kv", "n_rep")
_COUNT = re.compile(r"(.*_)?(n?heads|n_?head)(_.*)?|num_multi_query_groups.*")
_WIDTH = re.compile(r".*(size|dim|embd|width|features|channels).*|d_.*")
_MODEL_WIDTH = re.compile(r".*(hidden|embed|embd|model|in_features).*|dim|width")
_KEY_LAYER = re.compile(r"(.*_)?(w?[kv]|kv|keys?|values?)(_.*)?")


class Heads(NamedTuple):
    """The units in which a region is divided. Without attention, they are its features."""

    queries: int
    keys: int

    def of_each_rank(self, ranks: int) -> tuple[list[range], list[range]]:
        """Each rank's query heads, and the key-value heads that those attend with."""
        group = self.queries // self.keys
        if self.keys >= ranks:
            keys = shares(self.keys, ranks)
            return [range(run.start * group, run.stop * group) for run in keys], keys
        queries, keys = [], []
        for key, sharers in enumerate(shares(ranks, self.keys)):
            for run in shares(group, len(sharers)):
                queries.append(range(key * group + run.start, key * group + run.stop))
                keys.append(range(key, key + 1))
        return queries, keys


class Layout(NamedTuple):
    """One way to divide a region. Names start from the region's owner."""

    segments: Mapping[str, Sequence[Segment]]
    """For each layer."""
    attributes: Sequence[Mapping[tuple[str, str], Any]]
    """For each rank, the new values of modules' attributes, such as the number of heads."""
    cut: Mapping[str, tuple[int, Segment]]
    """The other parameters that are cut, each with its dimension."""
    summed: frozenset[str]
    """Those that are whole, but have only a part of their gradient on each rank."""


class LocalConfig:
    """A model's config as one module sees it, with some values replaced."""

    def __init__(self, config: Any, values: Mapping[str, Any]) -> None:
        vars(self).update(values, _config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_config":  # as when it is being copied
            raise AttributeError(name)
        return getattr(self._config, name)


class Region:
    """Column layers and their row layer. Its `owner` is the module whose forward calls them all."""

    def __init__(
        self, model: nn.Module, name: str, layers: Sequence[Layer], ranks: int, grain: int
    ) -> None:
        self.name, self.owner, self.ranks = name, model.get_submodule(name), ranks
        self.layers = {self.relative(layer.name): layer for layer in layers}
        self.columns = [layer for layer in layers if layer.is_column]
        self.row = next(layer for layer in layers if not layer.is_column)
        paths = [path.split(".") for path in self.layers]
        names = (".".join(path[:length]) for path in paths for length in range(len(path) + 1))
        self._holders = {name: self.owner.get_submodule(name) for name in names}
        """The modules from the owner down to the layers. Their attributes may be sizes."""
        heads = self._attention_heads()
        self.is_attention = heads is not None
        units = units_in(math.gcd(*(layer.width for layer in layers)), ranks, grain)
        self.heads = heads or Heads(units, units)

    def __str__(self) -> str:
        return f"{self.name or 'the model'} ({type(self.owner).__name__})"

    def relative(self, name: str) -> str:
        return name[len(self.name) + 1 :] if self.name else name

    def size_named(self, *names: str) -> int | None:
        """The first of those attributes that one of its modules has."""
        values = (vars(holder).get(name) for name in names for holder in self._holders.values())
        return next((value for value in values if type(value) is int and value > 0), None)

    @property
    def head_size(self) -> int:
        return self.row.width // self.heads.queries

    @property
    def borrows_keys(self) -> bool:
        """Whether it is an attention that takes its keys and values from an earlier layer."""
        return self.is_attention and [each.width for each in self.columns] == [self.row.width]

    def local_arguments(self, kwargs: dict[str, Any], rank: int) -> dict[str, Any]:
        """The owner's keyword arguments, with only the rank's heads of ALiBi's biases."""
        if not self.is_attention or (alibi := kwargs.get("alibi")) is None:
            return kwargs
        own = self.heads.of_each_rank(self.ranks)[0][rank]
        by_head = alibi.unflatten(0, (-1, self.heads.queries))
        return kwargs | {"alibi": by_head[:, own.start : own.stop].flatten(0, 1)}

    def layouts(self, inner: Sequence[str], rules: Mapping[str, Rule]) -> Iterator[Layout]:
        """The layouts to try. `inner` has the parameters that act on the split activations."""
        divisions = [each for parts in self._fusions() if (each := self._divide(parts))]
        for segments, cut in product(divisions, list(self._cuts(inner, rules, divisions))):
            for attributes in self._attribute_changes(segments):
                yield Layout(segments, attributes, cut, frozenset(inner) - cut.keys())

    def _attention_heads(self) -> Heads | None:
        width, size = self.row.width, self.size_named(*_HEAD_SIZES)
        queries = width // size if size else self.size_named(*_QUERY_COUNTS)
        if not queries or width % queries:
            return None
        if group := self.size_named(*_GROUP_SIZES):
            keys = queries // group
        else:
            narrowest = min(layer.width for layer in self.columns)
            fused = (narrowest - width) // 2 if len(self.columns) == 1 else narrowest
            keys = self.size_named(*_KEY_COUNTS) or fused * queries // width
        return Heads(queries, keys if 0 < keys <= queries and queries % keys == 0 else queries)

    def _fusions(self) -> Iterator[dict[str, tuple[int, ...]]]:
        """The sizes of each layer's parts: as the plan gives them, and as its width suggests."""
        width = self.row.width
        keys = width * self.heads.keys // self.heads.queries
        given: dict[str, tuple[int, ...]] = {}
        guessed: dict[str, tuple[int, ...]] = {}
        for name, layer in self.layers.items():
            parts = layer.rule.parts
            given[name] = (layer.width // parts,) * parts if isinstance(parts, int) else parts
            if self.is_attention and layer.width == width + 2 * keys:
                guessed[name] = (width, keys, keys)
            elif _is_key_layer(name) and layer.width == 2 * keys:
                guessed[name] = (keys, keys)
            else:
                guessed[name] = (width,) * (layer.width // width)
            if sum(guessed[name]) != layer.width:
                guessed[name] = (layer.width,)
        plain: dict[str, tuple[int, ...]] = {n: (each.width,) for n, each in self.layers.items()}
        yield from _distinct([given, plain, guessed])

    def _divide(self, parts: Mapping[str, tuple[int, ...]]) -> dict[str, list[Segment]] | None:
        segments = {}
        for name, sizes in parts.items():
            is_key = len(sizes) < 3 and _is_key_layer(name)
            each = [self._segment(size, is_key or place > 0) for place, size in enumerate(sizes)]
            segments[name] = [segment for segment in each if segment]
            if sum(segment.size for segment in segments[name]) != self.layers[name].width:
                return None
        return segments

    def _segment(self, size: int, is_key: bool) -> Segment | None:
        queries, keys = self.heads.of_each_rank(self.ranks)
        is_scarce = self.heads.keys < self.ranks
        units = queries if is_scarce and not is_key else keys
        if size % units[-1].stop or size < self.ranks:
            return None
        segment = Segment.of(units, size)
        # No two ranks may hold the same weights, so they hold equal parts and share the results.
        return segment._replace(held=shares(size, self.ranks)) if is_scarce and is_key else segment

    def _cuts(
        self,
        inner: Sequence[str],
        rules: Mapping[str, Rule],
        divisions: Sequence[Mapping[str, Sequence[Segment]]],
    ) -> Iterator[dict[str, tuple[int, Segment]]]:
        """Which inner parameters to cut: those that the plan names, or more that have the size."""
        sizes = {s.size for each in divisions for segments in each.values() for s in segments}
        sizes |= set(self.heads) - {1}
        keys = self.heads.keys, self.heads.keys * self.head_size
        shapes = {name: unsplit_shape(self.owner.get_parameter(name)) for name in inner}
        possible: dict[str, tuple[int, Segment]] = {}
        for name, shape in shapes.items():
            for dim, size in enumerate(shape):
                segment = self._segment(size, size in keys) if size in sizes else None
                if segment and segment.held == segment.used:
                    possible.setdefault(name, (dim, segment))
        named = [name for name in possible if name in rules and rules[name].style is Style.COLUMN]
        unlike_a_head = [name for name in possible if shapes[name] != (self.head_size,)]
        for names in _distinct([named, unlike_a_head, list(possible)]):
            yield {name: possible[name] for name in names}

    def _attribute_changes(
        self, segments: Mapping[str, Sequence[Segment]]
    ) -> Iterator[list[dict[tuple[str, str], Any]]]:
        """From the fewest changes to the most, each for every rank."""
        for_each_rank = [self._changes_on(rank, segments) for rank in range(self.ranks)]
        yield from _distinct([list(changes) for changes in zip(*for_each_rank, strict=True)])

    def _changes_on(
        self, rank: int, segments: Mapping[str, Sequence[Segment]]
    ) -> list[dict[tuple[str, str], Any]]:
        queries, keys = (len(each[rank]) for each in self.heads.of_each_rank(self.ranks))
        counts = {self.heads.keys: keys, self.heads.queries: queries} if self.is_attention else {}
        widths: dict[int, int] = {}
        for parts in segments.values():
            widths |= {part.size: len(part.used[rank]) for part in parts}
            widths[sum(part.size for part in parts)] = sum(len(part.used[rank]) for part in parts)
        heads, inner, outer, configs = (dict[tuple[str, str], Any]() for _ in range(4))
        for path, holder in self._holders.items():
            for name, value in vars(holder).items():
                if name == "config" and hasattr(value, "num_attention_heads") and counts:
                    local = {"num_attention_heads": queries, "num_key_value_heads": keys}
                    configs[path, name] = LocalConfig(value, local)
                elif type(value) is not int:
                    continue
                elif name in _GROUP_SIZES and counts:
                    heads[path, name] = queries // keys
                elif _COUNT.fullmatch(name) and value in counts:
                    heads[path, name] = counts[value]
                elif _WIDTH.fullmatch(name) and name not in _HEAD_SIZES and value in widths:
                    (outer if _MODEL_WIDTH.fullmatch(name) else inner)[path, name] = widths[value]
        return [heads, {}, heads | inner, heads | inner | outer, heads | configs]


def pair_up(
    model: nn.Module, layers: Sequence[Layer], generations: int
) -> list[tuple[str, list[Layer]]]:
    """Put each row layer with the nearest column layers. Some layers may be left with no partner.

    Partners have an ancestor in common, within so many `generations`. Each group comes with the
    name of the module that calls its layers.
    """
    groups, alone = [], list(layers)
    for distance in range(generations):
        by_ancestor = defaultdict(list)
        for layer in alone:
            ancestors = [".".join(layer.name.split(".")[: -1 - up]) for up in range(distance + 1)]
            for ancestor in dict.fromkeys(ancestors):
                by_ancestor[ancestor].append(layer)
        for ancestor in sorted(by_ancestor, key=len, reverse=True):
            for group in _in_order([layer for layer in by_ancestor[ancestor] if layer in alone]):
                groups.append((caller_of(model, ancestor), group))
                alone = [layer for layer in alone if layer not in group]
    return groups


def caller_of(model: nn.Module, name: str) -> str:
    """The name of that module, or if it only holds others, of the nearest that has a forward."""
    while name and type(model.get_submodule(name)).forward is nn.Module.forward:
        name = name.rpartition(".")[0]
    return name


def _in_order(layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    """Each row layer takes the columns that were registered before it, and the last the rest."""
    ends = [place + 1 for place, layer in enumerate(layers) if not layer.is_column]
    for start, stop in pairwise([0, *ends[:-1], len(layers)] if ends else []):
        if stop - start > 1:
            yield list(layers[start:stop])


def _is_key_layer(name: str) -> bool:
    last = name.rpartition(".")[2]
    return bool(_KEY_LAYER.fullmatch(last)) and "query" not in last


def _distinct(values: list[Any]) -> list[Any]:
    return [value for place, value in enumerate(values) if value not in values[:place]]
