"""Lay a model's parts out in the order in which its forward uses them."""

from collections.abc import Collection, Iterator
from itertools import groupby

import torch
from torch import nn

from anyzero.parallel.pipeline._torch_private import saved_buffers
from anyzero.parallel.pipeline.layout.blocks import items_of
from anyzero.parallel.pipeline.layout.mentions import Mention, Part, mentions_in


class Order:
    """The uses of a model's parts. A part is a *layer*, which runs on one stage, or a tensor.

    The modules around the layers are *opened*: every stage runs their forward.
    """

    def __init__(self, model: nn.Module, cuts: Collection[nn.Module]) -> None:
        """A stage may begin at any of the `cuts`."""
        self._cuts = set(cuts)
        self.opened = {model: None}
        self._open_inside(model)
        self._read: set[nn.Module] = set()
        self.uses = self._uses_in(model)
        """A part is there once for each use, and the opened modules mark where they begin."""
        self.anywhere: list[Part] = []
        """The tensors that no code names."""
        self._add_unnamed(model)

    def _open_inside(self, module: nn.Module) -> None:
        for child in module.children():
            is_never_called = type(child).forward is nn.Module.forward
            below = (inner for inner in child.modules() if inner is not child)
            if is_never_called or not self._cuts.isdisjoint(below):
                self.opened[child] = None
                self._open_inside(child)

    def _uses_in(self, part: Part) -> list[Part]:
        if isinstance(part, torch.Tensor):
            return [part]
        if part not in self.opened:
            return [part] if part in self._cuts or _has_state(part) else []
        if part in self._read:
            return []
        self._read.add(part)
        if (items := items_of(part)) is not None:
            return [part, *(use for item in items for use in self._uses_in(item))]
        if type(part).forward is nn.Module.forward:
            return [part, *_tensors(part), *(u for c in part.children() for u in self._uses_in(c))]
        # Backwards, so that a model that several branches call is read at the last of them.
        groups = groupby(self._calls(mentions_in(part, self.opened)), lambda mention: mention.loop)
        runs = [(loop, [mention.part for mention in group]) for loop, group in groups]
        uses: list[Part] = []
        for loop, parts in reversed(runs):
            for used in reversed(self._unrolled(parts) if loop else parts):
                uses[:0] = self._uses_in(used)
        return [part, *uses]

    def _calls(self, mentions: list[Mention]) -> list[Mention]:
        """A list is also named for its length. It is called last in the longest loop with it."""
        calls: dict[Part, Mention] = {}
        for mention in mentions:
            earlier = calls.get(mention.part, mention)
            if self._items(mention.part) and len(mention.loop or ()) >= len(earlier.loop or ()):
                calls[mention.part] = mention
        return [mention for mention in mentions if calls.get(mention.part, mention) is mention]

    def _unrolled(self, parts: list[Part]) -> list[Part]:
        """Each round of a loop over blocks uses one item of each such list, and all the rest."""
        lists = {part: items for part in parts if (items := self._items(part))}
        rounds = max((len(i) for i in lists.values() if not self._cuts.isdisjoint(i)), default=0)
        if not rounds:
            return parts
        unrolled: list[Part] = []
        for number in range(rounds):
            for part in parts:
                used: list[Part] = [*lists.get(part, [])] or [part]
                unrolled += [used[number]] if len(used) == rounds else used
        return unrolled

    def _items(self, part: Part) -> list[nn.Module] | None:
        return items_of(part) if isinstance(part, nn.Module) and part in self.opened else None

    def _add_unnamed(self, model: nn.Module) -> None:
        """A module that no code names follows the one that was registered before it."""
        used, at = set(self.uses), 0
        for part in self._registered(model):
            if part in used:
                at = max(index for index, use in enumerate(self.uses) if use is part) + 1
            elif isinstance(part, torch.Tensor):
                self.anywhere.append(part)
            else:
                self.uses.insert(at, part)
                at += 1
            used.add(part)

    def _registered(self, module: nn.Module) -> Iterator[Part]:
        if module in self.opened or module in self._cuts or _has_state(module):
            yield module
        if module in self.opened:
            yield from _tensors(module)
            for child in module.children():
                yield from self._registered(child)


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(recurse=False), *saved_buffers(module).values()]


def _has_state(module: nn.Module) -> bool:
    return any(map(_tensors, module.modules()))
