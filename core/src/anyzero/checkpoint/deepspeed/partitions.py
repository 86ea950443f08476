"""Where DeepSpeed's ZeRO stages put each parameter's master weights and optimizer state."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from anyzero.checkpoint.deepspeed.files import ModelRank, State, config_of
from anyzero.checkpoint.deepspeed.tensors import Saved, Scattered
from anyzero.errors import CheckpointError


class Trained(NamedTuple):
    """A parameter that DeepSpeed trained, under the name that it had on the ranks that held it."""

    name: str
    saved: Saved
    expert_rank: int = 0
    expert_ranks: int = 1


class Partitions:
    """The flat tensors in each data rank's ZeRO optimizer, and each parameter's place there."""

    def __init__(self, rank: ModelRank) -> None:
        self._ranks, self._model = rank.zero, rank.models[0]
        first = rank.zero[0]
        self.shards_weights = is_stage_3 = "fp32_flat_groups" in first
        if is_stage_3 and len(rank.models) != len(rank.zero):
            raise ValueError("its files of the model are not those of stage 3")
        self.stage = _stage_of(first.get("zero_stage", 1))
        masters = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
        self._masters = [state[masters] for state in rank.zero]
        inner = "optimizer_state_dict" if is_stage_3 else "base_optimizer_state"
        optimizers = [state[inner] for state in rank.zero]
        if isinstance(optimizers[0], list):  # `elastic_checkpoint` keeps no hyper-parameters
            optimizers = [{"state": dict(enumerate(state))} for state in optimizers]
        self._states = [optimizer["state"] for optimizer in optimizers]
        self.shared_state = {k: v for k, v in self._states[0].items() if isinstance(k, str)}
        self.groups: list[State] = optimizers[0].get("param_groups") or [
            {"params": [index]} for index in range(len(self._masters[0]))
        ]
        self.loss_scaler = getattr(first.get("loss_scaler"), "state", None) or {}

    def parameters(self) -> Iterator[Trained]:
        # Stage 3 may divide a group into several flats.
        group_of = {flat: i for i, group in enumerate(self.groups) for flat in group["params"]}
        for flat, shapes in enumerate(self._model["param_shapes"]):
            holders = self._holders_of(flat)
            for expert_rank, ranks in enumerate(holders):
                for name, saved in self._unpack(flat, shapes, ranks, group_of[flat]):
                    yield Trained(name, saved, expert_rank, len(holders))

    def _holders_of(self, flat: int) -> list[range]:
        """For each expert rank, the data ranks that divide its flat. Other flats have one list."""
        first, everyone = self._ranks[0], range(len(self._ranks))
        count = len(everyone)
        if recorded := first.get("ds_zero_partition_groups"):
            count = recorded[flat]["partition_count"]
        elif self._model.get("num_experts") and not self.shards_weights:
            count = first["partition_count"][flat]
        if count < 1 or len(everyone) % count:
            raise ValueError(f"{len(everyone)} ranks cannot have flats in {count} partitions")
        expert_ranks, config = len(everyone) // count, config_of(self._model)
        if not config and min(count, expert_ranks) > 1:
            raise CheckpointError(
                "This checkpoint does not have its config, which says which ranks shared each "
                "expert. Load it in DeepSpeed with the config as a dict, and save it again."
            )
        if config.get("use_data_before_expert_parallelism"):
            return [everyone[rank * count : (rank + 1) * count] for rank in range(expert_ranks)]
        return [everyone[rank::expert_ranks] for rank in range(expert_ranks)]

    def _unpack(
        self, flat: int, shapes: Mapping[str, Sequence[int]], ranks: range, group: int
    ) -> Iterator[tuple[str, Saved]]:
        masters = [self._masters[rank][flat] for rank in ranks]
        states = [self._states[rank].get(flat, {}) for rank in ranks]
        keys = [k for k, v in states[0].items() if isinstance(v, torch.Tensor) and v.dim()]
        plain = plain_state(states[0], keys, self.groups[group])
        paddings, offset = self._ranks[0].get("param_alignment_paddings"), 0
        for position, (name, shape) in enumerate(shapes.items()):
            shaped = {key: self._locate(shape, [s[key] for s in states], offset) for key in keys}
            yield name, Saved(self._locate(shape, masters, offset), group, shaped, plain)
            offset += self._stride(shape, len(ranks))
            offset += paddings[flat][position] if paddings else 0

    def _stride(self, shape: Sequence[int], ranks: int) -> int:
        """How far a parameter moves the offset of the next one.

        Stage 3 splits each parameter among the ranks, so that is one rank's part of it. The other
        stages split a whole group, so it is all of it.
        """
        return -(-math.prod(torch.Size(shape)) // (ranks if self.shards_weights else 1))

    def _locate(
        self, shape: Sequence[int], flats: Sequence[torch.Tensor], offset: int
    ) -> Scattered:
        if not self.shards_weights:
            return Scattered(shape, flats, offset)
        stop = offset + self._stride(shape, len(flats))
        return Scattered(shape, [flat[offset:stop] for flat in flats])


def plain_state(state: State, shaped_keys: Sequence[str], group: State) -> State:
    """The state that does not have its parameter's shape. Some optimizers count steps by group."""
    plain = {key: value for key, value in state.items() if key not in shaped_keys}
    if (step := plain.get("step", group.get("step") if shaped_keys else None)) is not None:
        plain["step"] = int(step)
    return plain


def _stage_of(saved: Any) -> int:
    """It is a number, or a member of an enum. Some Pythons pickle that by name, others by value."""
    if getattr(saved, "origin", None) == "builtins.getattr":
        return ["disabled", "optimizer_states", "gradients", "weights"].index(saved.arguments[1])
    stage: int = getattr(saved, "arguments", [saved])[0]
    return stage
