"""The part of `GatheredParameters` that makes split parameters those of the unsplit model."""

import sys
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from traceback import walk_stack

import torch
from torch import nn

from anyzero._torch_private import CALL, in_backward
from anyzero.errors import AnyzeroError
from anyzero.zero.model import ShardedModel
from anyzero.zero.owners import ParamOwner
from anyzero.zero.params.joined import BoxesWhileRunning, Joined, joined_of
from anyzero.zero.sharded_param import ShardedParam


def to_be_joined(owners: Iterable[ParamOwner]) -> list[ShardedParam]:
    """Those that are split. A model's own code computes with boxes, and so is left with them."""
    split = [owner for owner in owners if isinstance(owner, ShardedParam) and owner.boxes]
    running = {model for model in {owner.model for owner in split} if _is_running(model)}
    return [owner for owner in split if owner.model not in running]


def join(owners: Collection[ShardedParam], undo: ExitStack) -> list[Joined]:
    """Join parameters that have been summoned, until `undo` is closed. Collective.

    With all of a model's come its split buffers, so that its state dict is whole. One that an
    outer block has joined stays that block's to undo.
    """
    everything = []
    for model in dict.fromkeys(owner.model for owner in owners):
        tensors: dict[str, torch.Tensor] = {o.name: o.parameter for o in owners if o.model is model}
        if _are_all_that_are_split(model, tensors):
            tensors |= {n: b for n, b in model.module.named_buffers() if n in model.boxes}
        new = []
        for name, tensor in tensors.items():
            if (joined := joined_of(tensor)) is None:
                new.append(joined := Joined(tensor, model.boxes[name], name))
                undo.callback(joined.end)
            everything.append(joined)
        if new:
            undo.callback(BoxesWhileRunning(model.module, new).close)
    return everything


def spread(joined: Iterable[Joined], modifier_rank: int) -> None:
    """Give every rank that one's values, or raise on all if any has resized one. Collective."""
    unsplit = [each for each in joined if not each.is_showing_box]
    misfit = next(filter(None, (each.misfit for each in unsplit)), None)
    for coordinator in dict.fromkeys(each.boxes.transport.coordinator for each in unsplit):
        if first := next(filter(None, coordinator.exchange(misfit)), None):
            raise AnyzeroError(first)
    for each in unsplit:
        each.take_from(modifier_rank)


def _are_all_that_are_split(model: ShardedModel, names: Collection[str]) -> bool:
    split = (s.name for flat in model.flats if flat.group.split for s in flat.layout.segments)
    return all(name in names for name in split)


def _is_running(model: ShardedModel) -> bool:
    """Below stage 3 nothing follows the model's calls, so this goes by Python's frames."""
    if model.gatherer.is_running or in_backward():
        return True
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code.co_name == CALL)
    called = {m for frame in frames if isinstance(m := frame.f_locals.get("self"), nn.Module)}
    return bool(called) and not called.isdisjoint(model.module.modules())
