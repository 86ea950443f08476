"""Find the files of DeepSpeed's checkpoint, check that none is missing, and unpickle them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyzero.checkpoint.deepspeed import pickles
from anyzero.checkpoint.progress import Progress
from anyzero.errors import CheckpointError

State = dict[str, Any]

_PATTERNS = {
    "model": r"(?:zero_pp_rank_(?P<number>\d+)_)?mp_rank_(?P<rank>\d+)_model_states\.pt",
    "zero": r"(?:\w+_)?zero_pp_rank_(?P<number>\d+)_mp_rank_(?P<rank>\d+)_optim_states\.pt",
    "expert": r"(?:layer_\d+_)?expert_(?P<number>\d+)_mp_rank_(?P<rank>\d+)_model_states\.pt",
    "expert_optimizer": r"expp_rank_(?P<number>\d+)_mp_rank_(?P<rank>\d+)_optim_states\.pt",
    "layer": r"layer_(?P<number>\d+)(?:-model_(?P<rank>\d+))?-model_states\.pt",
}


def config_of(model: State) -> State:
    """The config in a model's file. It is empty if an older DeepSpeed saved only its path."""
    config = model.get("ds_config")
    return config if isinstance(config, dict) else {}


@dataclass(frozen=True)
class ModelRank:
    """What the ranks that held one stage's, and one tensor rank's, part of the model saved."""

    models: list[State]
    """At stage 3 there is one for each data rank, and otherwise only one."""
    zero: list[State]
    """The state of each data rank's ZeRO optimizer. Stage 0 has none."""
    experts: list[State]
    expert_optimizers: list[State]
    """At stage 0, the state of each expert rank's optimizer."""


class Files:
    """The files of one tag. DeepSpeed numbers its model ranks by stage, and then by tensor rank."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if (folder / "offloaded_tensors").exists():
            raise self._unsupported("optimizer state on NVMe")
        self._found: dict[str, list[tuple[int, int, Path]]] = {kind: [] for kind in _PATTERNS}
        for path in sorted(folder.iterdir()):
            for kind, pattern in _PATTERNS.items():
                if match := re.fullmatch(pattern, path.name):
                    rank, number = int(match["rank"] or 0), int(match["number"] or 0)
                    self._found[kind].append((rank, number, path))
        if not self._found["model"]:
            raise self._incomplete("model")
        size = sum(path.stat().st_size for found in self._found.values() for *_, path in found)
        self._progress = Progress(f"Reading {folder}", size)
        self._loaded: dict[Path, State] = {}
        self.first = self._load(min(self._found["model"])[2])
        """The first rank's state, which has what is the same on all."""
        if self.first.get("folding"):
            raise self._unsupported("AutoEP and AutoTP together")
        self.stages, self.tensor_ranks = self._dimensions()

    def ranks(self, tensor_rank: int) -> list[ModelRank]:
        """One for each stage."""
        return [self._rank(s * self.tensor_ranks + tensor_rank) for s in range(self.stages)]

    def layers(self, tensor_rank: int) -> dict[int, State]:
        """The state dict of each of a `PipelineModule`'s layers, by its number."""
        found = sorted(self._found["layer"])
        return {number: self._load(path) for rank, number, path in found if rank == tensor_rank}

    def _dimensions(self) -> tuple[int, int]:
        if recorded := self.first.get("checkpoint_parallel_dimensions"):
            stages, tensor_ranks = recorded["pp_degree"], recorded["tp_degree"]
            if stages == tensor_ranks == 1 < self.first["mp_world_size"]:
                # Ulysses' ranks are named as model ranks, though each had all of the model.
                self._found = {k: [(0, *f[1:]) for f in found] for k, found in self._found.items()}
        else:
            ranks = self.first.get("mp_world_size", 1)
            tensor_ranks = len({rank for rank, *_ in self._found["layer"]}) or ranks
            stages = ranks // tensor_ranks
        if (last := max(self._found["model"]))[0] >= stages * tensor_ranks:
            raise CheckpointError(
                f"{self.folder} was saved with less model parallelism than {last[2].name} needs. "
                "That file is left from another save."
            )
        return stages, tensor_ranks

    def _rank(self, rank: int) -> ModelRank:
        data_ranks, first = self.first["dp_world_size"], min(self._found["model"])[2]
        shards_weights = first.name.startswith("zero")
        models = self._all("model", rank, data_ranks if shards_weights else 1)
        zero = []
        if self._found["zero"]:
            zero = [state["optimizer_state_dict"] for state in self._all("zero", rank, data_ranks)]
        elif shards_weights or self.first.get("param_shapes"):
            raise self._incomplete("optim")
        experts = [self._load(path) for own, _, path in self._found["expert"] if own == rank]
        count = sum(own == rank for own, *_ in self._found["expert_optimizer"])
        return ModelRank(models, zero, experts, self._all("expert_optimizer", rank, count))

    def _all(self, kind: str, rank: int, count: int) -> list[State]:
        """A model rank's files of one kind, which must be numbered from 0 up to `count`."""
        found = sorted((number, path) for own, number, path in self._found[kind] if own == rank)
        numbers = [number for number, _ in found]
        if (absent := next((n for n in range(count) if n not in numbers), None)) is not None:
            example = self._found[kind][0][2]
            name = re.sub(r"pp_rank_\d+", f"pp_rank_{absent}", example.name)
            name = re.sub(r"mp_rank_\d+", f"mp_rank_{rank:02d}", name)
            raise CheckpointError(f"{example.with_name(name)} is missing.")
        if len(numbers) != count:
            raise CheckpointError(
                f"{self.folder} was saved by {count} ranks, but has files like "
                f"{found[0][1].name} for ranks {numbers}. Some are left from another save."
            )
        return [self._load(path) for _, path in found]

    def _load(self, path: Path) -> State:
        if path not in self._loaded:
            self._loaded[path] = pickles.load(path, self._progress)
        return self._loaded[path]

    def _unsupported(self, feature: str) -> CheckpointError:
        return CheckpointError(f"{self.folder} was saved with {feature}, which cannot be imported.")

    def _incomplete(self, kind: str) -> CheckpointError:
        return CheckpointError(
            f"{self.folder} has no *_{kind}_states.pt, so it is not a whole checkpoint of "
            "DeepSpeed's."
        )
