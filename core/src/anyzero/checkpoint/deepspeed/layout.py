"""Where DeepSpeed's ZeRO stages put each parameter's master weights and optimizer state."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from anyzero.checkpoint.format.ranges import TensorRange


class Scattered(NamedTuple):
    """A flattened tensor that is some 1-D tensors end to end, from an offset on."""

    shape: Sequence[int]
    parts: Sequence[torch.Tensor]
    offset: int = 0

    def as_range(self, name: str) -> TensorRange:
        numel = _numel(self.shape)
        if self.offset + numel > sum(map(len, self.parts)):
            raise ValueError(f"its files hold too few values for {name}")
        return TensorRange(name, self.parts[0].dtype, self.shape, 0, numel, self._read)

    def _read(self, span: slice) -> torch.Tensor:
        start, stop, found = self.offset + span.start, self.offset + span.stop, []
        for part in self.parts:
            found.append(part[max(0, start) : max(0, stop)])
            start, stop = start - len(part), stop - len(part)
        return torch.cat(found)


class TrainedParameter(NamedTuple):
    """A parameter that DeepSpeed trained: its master weights and its optimizer state."""

    name: str
    master: Scattered
    shaped: dict[str, Scattered]
    plain: dict[str, Any]


class Partitions:
    """The flat tensors in every rank's `optimizer_state_dict`, and each parameter's place there."""

    def __init__(self, ranks: Sequence[dict[str, Any]]) -> None:
        self._ranks = ranks
        self.shards_weights = "fp32_flat_groups" in ranks[0]
        self.stage = _stage_of(ranks[0].get("zero_stage", 1))
        masters = "fp32_flat_groups" if self.shards_weights else "single_partition_of_fp32_groups"
        self._masters = [rank[masters] for rank in ranks]
        inner = "optimizer_state_dict" if self.shards_weights else "base_optimizer_state"
        optimizers = [rank[inner] for rank in ranks]
        if isinstance(optimizers[0], list):  # `elastic_checkpoint` keeps no hyper-parameters
            optimizers = [{"state": dict(enumerate(state))} for state in optimizers]
        self._states = [optimizer["state"] for optimizer in optimizers]
        self.shared_state = {k: v for k, v in self._states[0].items() if isinstance(k, str)}
        self.groups: list[dict[str, Any]] = optimizers[0].get("param_groups") or [
            {"params": [index]} for index in range(len(self._masters[0]))
        ]

    def parameters(
        self, shapes_by_flat: Sequence[dict[str, Sequence[int]]]
    ) -> Iterator[TrainedParameter]:
        group_of = {index: group for group in self.groups for index in group["params"]}
        for index, shapes in enumerate(shapes_by_flat):
            masters = [flats[index] for flats in self._masters]
            states = [state.get(index, {}) for state in self._states]
            shaped = [k for k, v in states[0].items() if isinstance(v, torch.Tensor) and v.dim()]
            plain = {key: value for key, value in states[0].items() if key not in shaped}
            step = plain.get("step", group_of[index].get("step") if shaped else None)
            if step is not None:
                plain["step"] = int(step)
            paddings = self._ranks[0].get("param_alignment_paddings")
            offset = 0
            for position, (name, shape) in enumerate(shapes.items()):
                state = {k: self._locate(shape, [s[k] for s in states], offset) for k in shaped}
                yield TrainedParameter(name, self._locate(shape, masters, offset), state, plain)
                offset += self._stride(shape) + (paddings[index][position] if paddings else 0)

    def members(self, shapes_by_flat: Sequence[dict[str, Sequence[int]]]) -> list[list[str]]:
        """The names in each group. Stage 3 may split a group into several flats."""
        return [[n for i in group["params"] for n in shapes_by_flat[i]] for group in self.groups]

    def _stride(self, shape: Sequence[int]) -> int:
        """How far a parameter moves the offset of the next one.

        Stage 3 splits each parameter among the ranks, so that is one rank's part of it. The other
        stages split a whole group, so it is all of it.
        """
        return -(-_numel(shape) // (len(self._ranks) if self.shards_weights else 1))

    def _locate(
        self, shape: Sequence[int], flats: Sequence[torch.Tensor], offset: int
    ) -> Scattered:
        if self.shards_weights:
            return Scattered(shape, [flat[offset : offset + self._stride(shape)] for flat in flats])
        return Scattered(shape, flats, offset)


def _numel(shape: Sequence[int]) -> int:
    return math.prod(torch.Size(shape))  # which refuses a string, that a number would multiply


def _stage_of(saved: Any) -> int:
    """It is a number, or a member of an enum. Some Pythons pickle that by name, others by value."""
    if getattr(saved, "origin", None) == "builtins.getattr":
        return ["disabled", "optimizer_states", "gradients", "weights"].index(saved.arguments[1])
    stage: int = getattr(saved, "arguments", [saved])[0]
    return stage
