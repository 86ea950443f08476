"""The geometry of boxes: which elements a stored box and a wanted one have in common.

A box is some runs of each dimension's indices. Its elements are counted as those of a tensor that
has just those indices, in row-major order. This does not import torch.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import NamedTuple

import xxhash

Runs = tuple[tuple[range, ...], ...]
"""A box: for each dimension, the runs of the unsplit tensor's indices that it has, end to end."""


class Copy(NamedTuple):
    """A block of elements that two boxes share, and the position of its first one in each."""

    sizes: tuple[int, ...]
    source: int
    target: int


class _Match(NamedTuple):
    """Consecutive indices of one dimension that two boxes share, and where they start in each."""

    source: int
    target: int
    length: int


def whole(shape: Sequence[int]) -> Runs:
    return tuple((range(size),) for size in shape)


def from_pairs(pairs: Iterable[Iterable[Sequence[int]]]) -> Runs:
    return tuple(tuple(range(*pair) for pair in runs) for runs in pairs)


def to_pairs(box: Runs) -> list[list[tuple[int, int]]]:
    return [[(run.start, run.stop) for run in runs] for runs in box]


@lru_cache(maxsize=1024)
def sizes_of(box: Runs) -> tuple[int, ...]:
    return tuple(sum(map(len, runs)) for runs in box)


def strides_of(box: Runs) -> list[int]:
    sizes = sizes_of(box)
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def copies(source: Runs, source_span: slice, target: Runs, target_span: slice) -> Iterator[Copy]:
    """The blocks that a span of one flattened box has in common with a span of another."""
    matches = _matches(source, target)
    if not all(matches):
        return
    source_strides, target_strides = strides_of(source), strides_of(target)
    theirs = _blocks(sizes_of(source), source_span.start, source_span.stop)
    ours = _blocks(sizes_of(target), target_span.start, target_span.stop)
    for in_source, in_target in product(theirs, ours):
        for choice in product(*map(_within, matches, in_source, in_target)):
            yield Copy(
                tuple(match.length for match in choice),
                sum(m.source * stride for m, stride in zip(choice, source_strides, strict=True)),
                sum(m.target * stride for m, stride in zip(choice, target_strides, strict=True)),
            )


def make_up(boxes: Iterable[Runs], shape: Sequence[int]) -> bool:
    """Whether each element of the shape is in exactly one of the boxes.

    Comparing every pair would take too long for a large manifest. So each element has a weight
    that looks random, and the boxes must weigh what the tensor does.
    """
    weight = 0
    for box in boxes:
        if len(box) != len(shape) or not all(runs and all(runs) for runs in box):
            return False
        weight += _weight(box)
    return weight == _weight(whole(shape))


def _weight(box: Runs) -> int:
    def below(index: int, dim: int) -> int:
        return xxhash.xxh3_64_intdigest(b"%d" % index, seed=dim)

    return math.prod(
        sum(below(run.stop, dim) - below(run.start, dim) for run in runs)
        for dim, runs in enumerate(box)
    )


def _blocks(sizes: Sequence[int], start: int, stop: int) -> list[tuple[range, ...]]:
    """A span of a flattened tensor as blocks: the end of a row, whole rows, and a row's start."""
    if start >= stop:
        return []
    if not sizes:
        return [()]
    width = math.prod(sizes[1:])
    (first, head), (last, tail) = divmod(start, width), divmod(stop, width)

    def in_row(row: int, start: int, stop: int) -> list[tuple[range, ...]]:
        return [(range(row, row + 1), *block) for block in _blocks(sizes[1:], start, stop)]

    if first == last:
        return in_row(first, head, tail)
    rows = range(first + bool(head), last)
    middle = [(rows, *map(range, sizes[1:]))] if rows else []
    return [*in_row(first, head or width, width), *middle, *in_row(last, 0, tail)]


@lru_cache(maxsize=4096)
def _matches(source: Runs, target: Runs) -> list[list[_Match]]:
    return [list(_match_runs(*runs)) for runs in zip(source, target, strict=True)]


def _match_runs(source: Sequence[range], target: Sequence[range]) -> Iterator[_Match]:
    theirs, ours = _last_first(source), _last_first(target)
    while theirs and ours:
        (their_run, their_place), (our_run, our_place) = theirs[-1], ours[-1]
        start, stop = max(their_run.start, our_run.start), min(their_run.stop, our_run.stop)
        if start < stop:
            in_source, in_target = start - their_run.start, start - our_run.start
            yield _Match(their_place + in_source, our_place + in_target, stop - start)
        (theirs if their_run.stop == stop else ours).pop()


def _last_first(runs: Sequence[range]) -> list[tuple[range, int]]:
    """Each run with its place in the box, in falling order of the unsplit tensor's indices."""
    places = accumulate(map(len, runs), initial=0)
    return sorted(zip(runs, places, strict=False), key=lambda pair: -pair[0].start)


def _within(matches: Iterable[_Match], in_source: range, in_target: range) -> list[_Match]:
    kept = []
    for source, target, length in matches:
        first = max(0, in_source.start - source, in_target.start - target)
        end = min(length, in_source.stop - source, in_target.stop - target)
        if first < end:
            kept.append(_Match(source + first, target + first, end - first))
    return kept
