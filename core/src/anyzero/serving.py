"""Hand the weights of a model that is training to an inference server."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from anyzero.checkpoint.export.description import describe, transformers_model_in
from anyzero.checkpoint.export.hub_names import HubNames, left_out
from anyzero.checkpoint.export.live_weights import LiveWeights
from anyzero.checkpoint.export.merging import Merger, check_fit, recipes_for
from anyzero.engine.engine import Engine
from anyzero.errors import AnyzeroError

__all__ = ["named_weights"]

_Groups = list[list[str]]


@contextmanager
def named_weights(model: nn.Module) -> Iterator[Iterator[tuple[str, torch.Tensor]]]:
    """A `with` block that gives an iterator of whole tensors, as vLLM's `load_weights` takes them.

    They have the hub's names and the model's dtypes, and active LoRA adapters are merged in. Each
    is a copy, made when it is needed. `model` is an engine, its module, or a part of that.

    Every rank enters the block, and takes as many tensors as it likes. At the block's end it lends
    its shards for as long as other ranks still want some.
    """
    handout = _Handout(model.module if isinstance(model, Engine) else model)
    try:
        yield handout.tensors()
    except Exception:  # after Ctrl-C the others may not be coming
        handout.finish()
        raise
    handout.finish()


class _Handout:
    """One pass over a model's weights, in batches that the ranks gather together."""

    def __init__(self, module: nn.Module) -> None:
        self._live = live = LiveWeights(module)
        self._recipes = recipes = recipes_for(live.origins, describe(module))
        for recipe in recipes.values():
            check_fit(recipe, live.dtypes[recipe.base], live.shapes)
        model: Any = transformers_model_in(module)
        self._hub = HubNames(model, {name: live.shapes[r.base] for name, r in recipes.items()})
        omitted = left_out(model, recipes, lambda one, other: recipes[one] == recipes[other])
        groups = [group for group in self._hub.groups if not omitted.issuperset(group)]
        self._batches = self._gathered(self._in_batches(groups))
        self._values: dict[str, torch.Tensor] = {}
        self._ready: dict[str, torch.Tensor] = {}
        self._is_open = True

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        self._require_open()
        for batch in self._batches:
            for group in batch:
                self._ready = self._hub.convert({name: self._merged(name) for name in group})
                for name in list(self._ready):
                    yield name, self._ready.pop(name).contiguous()
                    self._require_open()

    def finish(self) -> None:
        """Take part in the gathers that other ranks still want. A failed one was the last."""
        self._is_open = False
        self._ready.clear()
        for _ in self._batches:
            pass
        self._values.clear()

    def _gathered(self, batches: list[_Groups]) -> Iterator[_Groups]:
        """Each batch is given once its inputs are in `_values`."""
        for batch in batches:
            self._values.clear()
            if not self._live.is_wanted_by_any_rank(self._is_open):
                return
            self._values = self._live.gather(self._inputs(batch))
            yield batch

    def _in_batches(self, groups: _Groups) -> list[_Groups]:
        """Small tensors share a meeting of the ranks, but no batch exceeds the largest group.

        Groups that use one tensor stay apart, because each changes or hands out its own copy.
        """
        sizes = [self._bytes(self._inputs([group])) for group in groups]
        batches: list[_Groups] = []
        limit, room, bases = max(sizes, default=0), -1, set[str]()
        for group, size in zip(groups, sizes, strict=True):
            own = {self._recipes[name].base for name in group}
            if size > room or own & bases:
                batches.append([])
                room, bases = limit, set()
            batches[-1].append(group)
            room, bases = room - size, bases | own
        return batches

    def _inputs(self, groups: _Groups) -> list[str]:
        recipes = (self._recipes[name] for group in groups for name in group)
        return list(dict.fromkeys(name for r in recipes for name in (r.base, *r.factors)))

    def _bytes(self, names: Sequence[str]) -> int:
        return sum(math.prod(self._live.shapes[n]) * self._live.dtypes[n].itemsize for n in names)

    def _merged(self, name: str) -> torch.Tensor:
        recipe = self._recipes[name]
        weight = self._values.pop(recipe.base)
        if recipe.terms:
            merger = Merger(recipe, weight.shape, weight.__getitem__, self._values)
            for rows in merger.blocks():
                weight[rows] = merger.merged(rows)
        return weight

    def _require_open(self) -> None:
        if not self._is_open:
            raise AnyzeroError(
                "The iterator of named_weights was used after its `with` block, where the other "
                "ranks no longer lend their shards. Take the tensors inside the block."
            )
