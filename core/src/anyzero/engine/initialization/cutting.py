"""Give a model's parameters and buffers their first values, cut down to this rank's boxes.

Each tensor stays the object that it was, so an optimizer that has it goes on working. The tensors
are dealt with one at a time, so a model that did not come whole never becomes so.
"""

import os
from collections.abc import Mapping
from itertools import compress
from typing import Any, TypeAlias

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero.checkpoint.export.lazy import Lazy
from anyzero.checkpoint.failures import failing_together
from anyzero.checkpoint.weights.matching import Match, match_weights
from anyzero.checkpoint.weights.sources import open_weights
from anyzero.config import Config
from anyzero.engine.initialization import meta
from anyzero.engine.initialization.drawing import disown, draw_values
from anyzero.engine.initialization.split_record import record_of
from anyzero.errors import ConfigError
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.mesh.param_spec import Box
from anyzero.zero.early_shard import EarlyShard, early_shard_of
from anyzero.zero.init.construction import shard_allocator
from anyzero.zero.owners import shape_of
from anyzero.zero.params.packed import Packed
from anyzero.zero.params.placeholder import GRAD, forget_gradient_node, set_values
from anyzero.zero.sharded_param import sharded_param_of
from anyzero.zero.transport import Transport

Weights: TypeAlias = str | os.PathLike[str] | Match | None
Boxes: TypeAlias = Mapping[torch.Tensor, Box]


class StartValues:
    """Where each of a model's tensors gets its first values.

    That is the checkpoint, if there is one. Otherwise it is the first rank that has values, or, if
    the tensor is on the meta device on every rank, the model's own initialisation.
    """

    def __init__(self, model: nn.Module, config: Config, checkpoint: Weights) -> None:
        """It is not collective. It may tie the weights of a model on the meta device."""
        self._model, self._config, self._match = model, config, Match({}, {})
        splits = bool(config.parallel_sizes or config.pipeline.split)
        self.fills_meta = checkpoint is not None or splits
        """Whether the model may come on the meta device."""
        given = set(model.parameters())
        if self.fills_meta and any(t.is_meta for t in meta.named_tensors(model).values()):
            meta.restore_unsaved(model)
        self._untied = given - set(model.parameters())
        if checkpoint is not None:
            self._match = _find_weights(model, checkpoint)
        tensors = meta.named_tensors(model)
        self._saved = {tensors[name]: saved for name, saved in self._match.tensors.items()}
        self._names = {t: name for name, t in (*model.named_parameters(), *model.named_buffers())}

    def check(self, boxes: Boxes, specs: ModelSpecs) -> None:
        """Raise if `cut` could not leave this rank with those boxes. It is not collective."""
        for tensor, name in self._names.items():
            is_filled = tensor in self._saved or (tensor.is_meta and self.fills_meta)
            is_quantised = isinstance(tensor, Packed) or type(tensor).to is not torch.Tensor.to
            if is_quantised and (is_filled or tensor in boxes):
                raise ConfigError(
                    f"{name} is quantised (a {type(tensor).__name__}), so it can be neither split "
                    "nor given new values. Load the model without quantisation, or shard it with "
                    "ZeRO stage 3 alone."
                )
            if is_filled and tensor in specs.splits and _was_split(tensor, boxes, specs):
                raise ConfigError(
                    f"{name} was split before initialize, so it must have its own values by then."
                )

    def drop_untied(self, optimizer: Optimizer | None) -> None:
        """An optimizer that was made before the weights were tied has some that are gone."""
        for group in optimizer.param_groups if optimizer and self._untied else ():
            is_kept = [parameter not in self._untied for parameter in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = list(compress(group[key], is_kept))
        for parameter in self._untied if optimizer else ():
            optimizer.state.pop(parameter, None)  # type: ignore[union-attr]

    @torch.no_grad()
    def cut(
        self, boxes: Boxes, specs: ModelSpecs, transport: Transport, optimizer: Optimizer | None
    ) -> None:
        """Leave each tensor with its box, or whole if it has none. Collective."""
        sources = self._sources(transport)
        if not (boxes or sources or self._saved):
            return
        if blank := [tensor for tensor, source in sources.items() if source is None]:
            draw_values(self._model, blank, transport, self._config.parameter_offload)
        with failing_together(transport.coordinator):
            meta.load_other_entries(self._model, self._match)
        for tensor, state in optimizer.state.items() if optimizer else ():
            _cut_state(state, tensor, boxes)
        changing = [
            tensor
            for tensor in self._names
            if tensor in boxes or tensor in self._saved or sources.get(tensor) is not None
        ]
        try:
            with transport.together("initialize(), cutting the model"):
                self._cut_each(changing, sources, boxes, specs, transport)
        except BaseException:
            disown(changing)
            raise

    def _cut_each(
        self,
        tensors: list[torch.Tensor],
        sources: Mapping[torch.Tensor, int | None],
        boxes: Boxes,
        specs: ModelSpecs,
        transport: Transport,
    ) -> None:
        allocate = shard_allocator(self._config.parameter_offload, transport)
        copies = {d: transport.mesh.group(d.copy_axes) for d in specs.distributions}
        # The ranks read side by side, so one that fails goes on to the end, and tells them there.
        failure: Exception | None = None
        for tensor in tensors:
            group = copies[specs.distribution_of(tensor)]
            was_whole = not (early_shard_of(tensor) or tensor in sources or tensor in self._saved)
            box = boxes.get(tensor) or Box.whole(shape_of(tensor))
            if tensor in self._saved:
                values = torch.empty(box.sizes, dtype=tensor.dtype, device=transport.device)
                # All the copies of a box start from the first, so only that rank reads it.
                if group.rank == 0 and not box.is_empty and failure is None:
                    try:
                        _read(self._saved[tensor], box, values)
                    except Exception as error:
                        failure = error
            elif tensor in specs.splits and _was_split(tensor, boxes, specs):
                early = early_shard_of(tensor)
                values = box.take(early.exact_values() if early else tensor.detach())
            else:
                values = box.take(_as_on(sources.get(tensor) or 0, tensor, transport))
            _assign(tensor, values.to(tensor.device) if was_whole else values)
            del values
            shards = self._config.zero_optimization.stage == 3 and not (was_whole or box.is_empty)
            if shards and isinstance(tensor, nn.Parameter):
                EarlyShard(tensor, self._names[tensor], transport, group, allocate).shard()
        with failing_together(transport.coordinator):
            if failure:
                raise failure

    def _sources(self, transport: Transport) -> dict[torch.Tensor, int | None]:
        """For each unsaved tensor that some rank has on the meta device: the first that has not."""
        coordinator, tensors = transport.coordinator, list(self._names)
        saved = [
            f"{name} from the checkpoint" for t, name in self._names.items() if t in self._saved
        ]
        coordinator.require_same(saved, "Give every rank the same checkpoint=.")
        own = [i for i, t in enumerate(tensors) if t.is_meta and t not in self._saved]
        lacking = [set(indices) for indices in coordinator.exchange(own)]
        return {
            tensors[i]: next((rank for rank, its in enumerate(lacking) if i not in its), None)
            for i in sorted(set().union(*lacking))
        }


def _was_split(tensor: torch.Tensor, boxes: Boxes, specs: ModelSpecs) -> bool:
    """Whether the caller has split it. If it has a box too, that is a box of this rank's part."""
    return tensor not in boxes or shape_of(tensor) != specs.splits[tensor].shape


def _find_weights(model: nn.Module, checkpoint: str | os.PathLike[str] | Match) -> Match:
    if isinstance(checkpoint, Match):
        return checkpoint
    if not isinstance(checkpoint, str | os.PathLike):
        raise ConfigError(f"checkpoint= must be a path, not a {type(checkpoint).__name__}.")
    if any(map(sharded_param_of, model.parameters())):
        raise ConfigError("The model has an engine already. Use that engine's load_checkpoint.")
    if record_of(model):
        raise ConfigError(
            "An earlier initialize has split this model, and given it its values. Leave "
            "checkpoint= out, or build the model again."
        )
    match = match_weights(model, open_weights(os.fspath(checkpoint), ""))
    meta.refuse_unfilled(model, match.tensors)
    return match


def _as_on(source: int, tensor: torch.Tensor, transport: Transport) -> torch.Tensor:
    """All the values that the tensor has on that rank, on the device. Collective."""
    everyone = transport.mesh.everyone
    if early := early_shard_of(tensor):
        values = early.exact_values()
        if early.copies.size == everyone.size:
            return values
    elif everyone.rank == source:
        values = tensor.detach().to(transport.device).contiguous()
    else:
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device=transport.device)
    transport.broadcast(values, everyone, source)
    return values


def _read(saved: Lazy, box: Box, values: torch.Tensor) -> None:
    """Fill `values` with the box. Only its own rows are read."""
    if not saved.shape:
        values.copy_(saved.contiguous())
        return
    width, runs = saved.shape[1:].numel(), box.ranges[0]
    for run, own in zip(runs, values.split([len(run) for run in runs]), strict=True):
        rows = saved.read(slice(run.start * width, run.stop * width)).view(-1, *saved.shape[1:])
        for piece in Box(((range(len(run)),), *box.ranges[1:])).pieces():
            own[piece.in_local].copy_(rows[piece.in_unsplit])


def _assign(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if early := early_shard_of(tensor):
        early.let_go()
    if tensor.is_meta:
        meta.give_values(tensor, values)
    elif isinstance(tensor, nn.Parameter):
        GRAD.__set__(tensor, None)
        set_values(tensor, values)
        forget_gradient_node(tensor)
    else:
        tensor.data = values


def _cut_state(state: dict[str, Any], tensor: torch.Tensor, boxes: Boxes) -> None:
    """Of an optimizer that has stepped already, or that makes its state as it is built."""
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.is_meta:
            state[key] = torch.empty(0, device="cpu")  # as under zero.Init: it is made afresh
        elif (
            tensor in boxes and key != "step" and getattr(value, "shape", None) == shape_of(tensor)
        ):
            state[key] = boxes[tensor].take(value)
