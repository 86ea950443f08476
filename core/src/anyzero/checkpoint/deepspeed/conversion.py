"""Turn a checkpoint of DeepSpeed's ZeRO stage 1, 2 or 3 into ours."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anyzero.checkpoint.deepspeed import pickles
from anyzero.checkpoint.deepspeed.layout import Partitions, Scattered
from anyzero.checkpoint.format import manifest
from anyzero.checkpoint.format.folder import checked_path, require_folder, tag_to_save
from anyzero.checkpoint.format.ranges import TensorRange, state_name, weights_name
from anyzero.checkpoint.format.values import Encoder
from anyzero.checkpoint.progress import Progress
from anyzero.checkpoint.save.writer import SaveFolder, Writer
from anyzero.checkpoint.state.model import plain_name
from anyzero.errors import CheckpointError, warn
from anyzero.mesh.coordinator import Coordinator
from anyzero.optim import settings

# DeepSpeed stores the client's state among these.
_OWN_KEYS = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes frozen_param_fragments "
    "shared_params lr_scheduler data_sampler random_ltd sparse_tensor_module_names "
    "csr_tensor_module_names skipped_steps global_steps global_samples dp_world_size mp_world_size "
    "checkpoint_parallel_dimensions universal_checkpoint_info ds_config ds_version".split()
)
_UNSUPPORTED = {
    "*mp_rank_01*": "tensor or pipeline parallelism",
    "layer_*": "pipeline parallelism or experts",
    "offloaded_tensors": "optimizer state on NVMe",
}


def import_checkpoint(source: Path, out: Path, tag: str | None = None) -> Path:
    folder = require_folder(source, tag)
    for pattern, feature in _UNSUPPORTED.items():
        if any(folder.glob(pattern)):
            raise CheckpointError(f"{folder} was saved with {feature}, which cannot be imported.")
    models, optimizers = _by_rank(folder, "model"), _by_rank(folder, "optim")
    if not models or not optimizers:
        raise CheckpointError(
            f"{folder} has no *_{'optim' if models else 'model'}_states.pt, so it is not a whole "
            "checkpoint of DeepSpeed's ZeRO stage 1, 2 or 3."
        )
    progress = Progress(f"Reading {folder}", sum(p.stat().st_size for p in models + optimizers))
    try:
        states = [pickles.load(path, progress) for path in models]
        ranks = [pickles.load(p, progress)["optimizer_state_dict"] for p in optimizers]
        partitions = Partitions(ranks)
        expected = states[0]["dp_world_size"]
        _require_ranks(optimizers, expected)
        _require_ranks(models, expected if partitions.shards_weights else 1)
        draft, ranges = _Conversion(states, partitions, ranks[0].get("loss_scaler")).run()
    except (CheckpointError, Warning):
        raise
    except Exception as error:  # any value may be in any place
        cause = repr(error)[:400]
        raise CheckpointError(f"{folder} is not as DeepSpeed writes it: {cause}.") from error
    alone, tag = Coordinator.alone(), tag_to_save(folder.absolute().name)
    writer = Writer(SaveFolder.shared(checked_path(out), alone), tag, draft, ranges, alone)
    writer.run()
    return writer.folder


def _by_rank(folder: Path, kind: str) -> list[Path]:
    return sorted(folder.glob(f"*mp_rank_00_{kind}_states.pt"), key=_rank_of)


def _rank_of(path: Path) -> int:
    return int(match[1]) if (match := re.search(r"pp_rank_(\d+)", path.name)) else 0


def _require_ranks(paths: list[Path], ranks: int) -> None:
    found = list(map(_rank_of, paths))
    if (absent := next((rank for rank in range(ranks) if rank not in found), None)) is not None:
        name = re.sub(r"pp_rank_\d+", f"pp_rank_{absent}", paths[0].name)
        raise CheckpointError(f"{paths[0].with_name(name)} is missing.")
    if len(found) != ranks:
        raise CheckpointError(
            f"{paths[0].parent} was saved by {ranks} ranks, but has files like {paths[0].name} "
            f"for ranks {found}. Some are left from another save."
        )


class _Conversion:
    """The making of a manifest, and of the ranges to write, from DeepSpeed's unpickled files."""

    def __init__(self, states: list[dict[str, Any]], partitions: Partitions, scaler: Any) -> None:
        self._states, self._partitions, self._scaler = states, partitions, scaler
        self._first = states[0]
        self._aliases: dict[str, str] = self._first.get("shared_params") or {}
        self._encoder = Encoder()
        self._ranges: list[TensorRange] = []

    def run(self) -> tuple[manifest.Manifest, list[TensorRange]]:
        first = self._first
        trained = {t.name: t for t in self._partitions.parameters(first["param_shapes"])}
        parameters = []
        for name, master, shaped, plain in trained.values():
            parameters.append(parameter := self._parameter(name, master, frozen=False))
            for key, values in shaped.items():
                tensor = state_name(parameter.names[0], key)
                parameter.optimizer.shaped[key] = self._add(tensor, values)
            for key, value in _rebuilt(plain, "optimizer").items():
                parameter.optimizer.plain[key] = self._encoder.encode(value, key)
        for name, values in self._frozen({*trained, *self._aliases}):
            parameters.append(self._parameter(name, values, frozen=True))
        ranks = [self._rank(state) for state in self._states]
        self._ranges += [
            TensorRange.whole(name, tensor) for name, tensor in self._encoder.tensors.items()
        ]
        counters = manifest.Counters(
            global_steps=first["global_steps"],
            global_samples=first.get("global_samples", 0),
            skipped_steps=first["skipped_steps"],
            micro_steps=first["global_steps"]
            * int(first.get("ds_config", {}).get("gradient_accumulation_steps", 1)),
        )
        groups = self._partitions.members(first["param_shapes"])
        draft = manifest.Manifest(
            saved_by=f"DeepSpeed {first.get('ds_version')}, and imported",
            stage=self._partitions.stage,
            counters=counters,
            parameters=parameters,
            groups=[list(map(plain_name, names)) for names in groups],
            ranks=ranks,
            tensors={each.tensor: each.description() for each in self._ranges},
        )
        return draft, self._ranges

    def _parameter(self, name: str, values: Scattered, frozen: bool) -> manifest.Parameter:
        aliases = [alias for alias, original in self._aliases.items() if original == name]
        names = list(map(plain_name, [name, *aliases]))
        weights = self._add(weights_name(names[0]), values)
        return manifest.Parameter(names=names, frozen=frozen, weights=weights)

    def _add(self, name: str, values: Scattered) -> str:
        self._ranges.append(values.as_range(name))
        return name

    def _is_parameter(self, name: str) -> bool:
        return name not in self._first["buffer_names"] and not name.endswith("_extra_state")

    def _frozen(self, known: set[str]) -> Iterator[tuple[str, Scattered]]:
        shapes = self._first.get("frozen_param_shapes") or {}
        for name, value in self._first["module"].items():
            if name in known or not self._is_parameter(name):
                continue
            if not self._partitions.shards_weights:
                yield name, Scattered(value.shape, [value.reshape(-1)])
            elif name in shapes:
                parts = [state["frozen_param_fragments"][name] for state in self._states]
                yield name, Scattered(shapes[name], [part.reshape(-1) for part in parts])
            else:
                warn(f"{name} is left out, because DeepSpeed saved no values for it.")

    def _rank(self, state: dict[str, Any]) -> manifest.Rank:
        module = {plain_name(n): v for n, v in state["module"].items() if not self._is_parameter(n)}
        client = {key: value for key, value in state.items() if key not in _OWN_KEYS}
        schedule, encoder = _rebuilt(state.get("lr_scheduler") or {}, "lr_scheduler"), self._encoder
        groups = [settings.of_group(_rebuilt(g, "optimizer")) for g in self._partitions.groups]
        for group in groups:
            group.pop("step", None)  # each parameter has its own
        for group, rate in zip(groups, schedule.get("_last_lr", ()), strict=False):
            group.setdefault("lr", rate)  # an elastic checkpoint has no rates but its scheduler's
        optimizer = {
            "param_groups": groups,
            "shared_state": _rebuilt(self._partitions.shared_state, "optimizer"),
            "loss_scaler": _loss_scaler(self._scaler),
        }
        return manifest.Rank(
            module=encoder.entries(_rebuilt(module, "module")),
            client=encoder.value(_rebuilt(client, "client_state"), "client_state"),
            optimizer=encoder.value(optimizer, "optimizer"),
            scheduler=encoder.value(schedule, "lr_scheduler") if schedule else None,
        )


def _loss_scaler(scaler: Any) -> dict[str, Any] | None:
    state = getattr(scaler, "state", None) or {}
    if not state.get("dynamic"):
        return None
    return {
        "scale": float(state["cur_scale"]),
        "good_steps": state["cur_iter"] - state["last_overflow_iter"] - 1,
        "hysteresis": state["cur_hysteresis"],
    }


def _rebuilt(values: dict[str, Any], path: str) -> dict[str, Any]:
    """The entries that could be unpickled without running code. It warns of the others."""
    kept = {}
    for key, value in values.items():
        if origin := pickles.foreign_in([key, value]):
            warn(f"{path}[{key!r}] is left out: it holds {origin}, which only code could rebuild.")
        else:
            kept[key] = value
    return kept
