"""Read the unsplit model, with its optimizer, from all the ranks of DeepSpeed's checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from anyzero.checkpoint.deepspeed import stages, tensor_ranks
from anyzero.checkpoint.deepspeed.experts import Experts, as_first_expert
from anyzero.checkpoint.deepspeed.files import Files, ModelRank
from anyzero.checkpoint.deepspeed.groups import Groups
from anyzero.checkpoint.deepspeed.options import ImportOptions
from anyzero.checkpoint.deepspeed.partitions import Partitions
from anyzero.checkpoint.deepspeed.tensors import Saved, Scattered, Values
from anyzero.checkpoint.deepspeed.unsharded import Unsharded
from anyzero.errors import warn


class UnsplitModel:
    """A saved model, put together: first its data ranks, then its stages, then its tensor ranks."""

    def __init__(self, files: Files, options: ImportOptions) -> None:
        self._files, self._options = files, options
        self.groups = Groups()
        self.optimizer: Partitions | Unsharded | None = None
        """The first rank's, for what is the same on all."""
        self.aliases: dict[str, str] = dict(files.first.get("shared_params") or {})
        """The other names of tied parameters, each with the name that it has in `tensors`."""
        self.extra_state: dict[str, Any] = {}
        parts = [self._of_tensor_rank(rank) for rank in range(files.tensor_ranks)]
        self.tensors = tensor_ranks.joined(parts, files.first, options)

    def _of_tensor_rank(self, tensor_rank: int) -> dict[str, Saved]:
        ranks, layers = self._files.ranks(tensor_rank), self._files.layers(tensor_rank)
        experts = list(map(Experts, ranks))
        buffers = {name for rank in ranks for name in rank.models[0]["buffer_names"]}
        dense = {n: v for rank in ranks for n, v in (rank.models[0]["module"] or {}).items()}
        for own in experts:
            dense = own.without_second_names(dense)
        state = dense | stages.state_dict(layers, self._options.tied)
        if not ranks[0].zero:
            self.aliases = _sharing_memory(state) | self.aliases
        weights = {n: v for n, v in state.items() if _kind(n, v, buffers) == "parameter"}
        trained = [
            pair
            for rank, own in zip(ranks, experts, strict=True)
            for pair in self._trained(rank, own, weights)
        ]
        if tied := stages.tied_layers(layers, trained):
            state = dense | stages.state_dict(layers, tied | dict(self._options.tied))
        state |= {name: value for own in experts for name, value in own.tensors.items()}
        tensors = stages.merged(trained, self._options)
        tensors |= self._untrained(ranks[0], state, buffers, {*tensors, *self.aliases})
        for own in experts:
            tensors = own.as_the_model_has_them(tensors, self._options.experts)
        return tensors

    def _trained(
        self, rank: ModelRank, experts: Experts, weights: Mapping[str, torch.Tensor]
    ) -> Iterator[tuple[str, Saved]]:
        optimizer: Partitions | Unsharded
        if rank.zero:
            optimizer = Partitions(rank)
        elif rank.models[0]["optimizer"] and not self._options.weights_only:
            optimizer = Unsharded(rank, partial(self._with_experts, weights, experts))
        else:
            return
        self.optimizer = self.optimizer or optimizer
        trained = list(optimizer.parameters())
        dense = {each.saved.group for each in trained if not experts.has(each.name)}
        of_experts = {each.saved.group or 0 for each in trained if each.saved.group not in dense}
        schedule = rank.models[0].get("lr_scheduler") or {}
        numbers = self.groups.add(optimizer.groups, schedule, of_experts)
        named = [pair for each in trained for pair in experts.numbered(each)]
        if not rank.zero:
            experts.require_every_rank(dict(named))
        for name, saved in named:
            yield name, replace(saved, group=numbers[saved.group or 0])

    def _with_experts(
        self, weights: Mapping[str, torch.Tensor], experts: Experts, rank: int, ranks: int
    ) -> dict[str, Values]:
        """The parameters as one expert rank had them. Experts come right after their router."""
        own: dict[str, Values] = {}
        for name, tensor in weights.items():
            if name not in self.aliases:
                own[name] = Scattered.of(tensor)
                own |= experts.of_rank(name, rank, ranks)
        return own

    def _untrained(
        self, rank: ModelRank, state: Mapping[str, Any], buffers: set[str], known: set[str]
    ) -> dict[str, Saved]:
        """Frozen parameters and buffers."""
        is_sharded = isinstance(self.optimizer, Partitions) and self.optimizer.shards_weights
        shapes, found = rank.models[0].get("frozen_param_shapes") or {}, {}
        for name, value in state.items():
            kind = _kind(name, value, buffers)
            if name in known:
                continue
            if kind == "extra":
                self.extra_state.setdefault(name, value)
            elif kind == "buffer" or not is_sharded:
                found[name] = Saved(Scattered.of(value), is_buffer=kind == "buffer")
            elif name in shapes:
                parts = [model["frozen_param_fragments"][name] for model in rank.models]
                found[name] = Saved(Scattered(shapes[name], [part.reshape(-1) for part in parts]))
            elif value.numel():  # a buffer's second name
                found[name] = Saved(Scattered.of(value), is_buffer=True)
            else:
                warn(f"{name} is left out, because DeepSpeed saved no values for it.")
        for name in sorted(buffers - state.keys()):
            warn(f"The buffer {name} is left out, because no file has it.")
        return found


def _kind(name: str, value: Any, buffers: set[str]) -> str:
    if name.endswith("_extra_state") or not isinstance(value, torch.Tensor):
        return "extra"
    return "buffer" if as_first_expert(name) in buffers else "parameter"


def _sharing_memory(state: Mapping[str, Any]) -> dict[str, str]:
    """Stage 0 does not list tied parameters, but `torch.save` keeps them in one memory."""
    first: dict[Any, str] = {}
    tensors = {n: v for n, v in state.items() if isinstance(v, torch.Tensor) and v.numel()}
    names = {
        n: first.setdefault((v.data_ptr(), v.shape, v.stride()), n) for n, v in tensors.items()
    }
    return {name: original for name, original in names.items() if name != original}
