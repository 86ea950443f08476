"""Turn a checkpoint of DeepSpeed's into ours, under the unsplit model's names and shapes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anyzero.checkpoint.deepspeed.files import Files, State, config_of
from anyzero.checkpoint.deepspeed.model import UnsplitModel
from anyzero.checkpoint.deepspeed.options import ImportOptions
from anyzero.checkpoint.deepspeed.pickles import rebuilt
from anyzero.checkpoint.deepspeed.tensors import Saved, Values, as_range, in_memory
from anyzero.checkpoint.format import manifest
from anyzero.checkpoint.format.folder import checked_path, require_folder, tag_to_save
from anyzero.checkpoint.format.ranges import TensorRange, state_name, weights_name
from anyzero.checkpoint.format.values import Encoder
from anyzero.checkpoint.save.writer import SaveFolder, Writer
from anyzero.checkpoint.state.model import plain_name
from anyzero.errors import CheckpointError
from anyzero.mesh.coordinator import Coordinator

# DeepSpeed stores the client's state among these.
_OWN_KEYS = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes frozen_param_fragments "
    "shared_params lr_scheduler data_sampler random_ltd sparse_tensor_module_names "
    "csr_tensor_module_names skipped_steps global_steps global_samples dp_world_size mp_world_size "
    "checkpoint_parallel_dimensions universal_checkpoint_info ds_config ds_version num_experts "
    "ds_autoep_layers autoep_layers".split()
)


def import_checkpoint(
    source: Path, out: Path, tag: str | None = None, options: ImportOptions | None = None
) -> Path:
    folder = require_folder(source, tag)
    try:
        draft, ranges = _Conversion(Files(folder), options or ImportOptions()).run()
    except (CheckpointError, Warning):
        raise
    except Exception as error:  # any value may be in any place
        cause = repr(error)[:400]
        raise CheckpointError(f"{folder} is not as DeepSpeed writes it: {cause}.") from error
    alone, tag = Coordinator.alone(), tag_to_save(folder.absolute().name)
    writer = Writer(SaveFolder.shared(checked_path(out), alone), tag, draft, ranges, alone)
    writer.run()
    return writer.folder


class _Conversion:
    """The making of a manifest, and of the ranges to write, from DeepSpeed's files."""

    def __init__(self, files: Files, options: ImportOptions) -> None:
        self._files, self._model = files, UnsplitModel(files, options)
        self._optimizer = None if options.weights_only else self._model.optimizer
        self._encoder = Encoder()
        self._ranges: list[TensorRange] = []

    def run(self) -> tuple[manifest.Manifest, list[TensorRange]]:
        first, model = self._files.first, self._model
        saved = {name: each for name, each in model.tensors.items() if not each.is_buffer}
        parameters = [self._parameter(name, each) for name, each in saved.items()]
        ranks = self._ranks()
        self._ranges += [
            TensorRange.whole(name, tensor) for name, tensor in self._encoder.tensors.items()
        ]
        counters = manifest.Counters(
            global_steps=first["global_steps"],
            global_samples=first.get("global_samples", 0),
            skipped_steps=first["skipped_steps"],
            micro_steps=first["global_steps"]
            * int(config_of(first).get("gradient_accumulation_steps", 1)),
        )
        groups = [
            [plain_name(name) for name, each in saved.items() if each.group == group]
            for group in range(len(model.groups.settings) if self._optimizer else 0)
        ]
        draft = manifest.Manifest(
            saved_by=f"DeepSpeed {first.get('ds_version')}, and imported",
            stage=model.optimizer.stage if model.optimizer else 0,
            counters=counters,
            parameters=parameters,
            groups=groups,
            ranks=ranks,
            tensors={each.tensor: each.description() for each in self._ranges},
        )
        return draft, self._ranges

    def _parameter(self, name: str, saved: Saved) -> manifest.Parameter:
        names = self._names_of(name)
        weights = self._add(weights_name(names[0]), saved.weights)
        frozen = saved.group is None and self._model.optimizer is not None
        parameter = manifest.Parameter(names=names, frozen=frozen, weights=weights)
        if self._optimizer:
            for key, values in saved.shaped.items():
                parameter.optimizer.shaped[key] = self._add(state_name(names[0], key), values)
            for key, value in rebuilt(dict(saved.plain), "optimizer").items():
                parameter.optimizer.plain[key] = self._encoder.encode(value, key)
        return parameter

    def _names_of(self, name: str) -> list[str]:
        aliases = [alias for alias, original in self._model.aliases.items() if original == name]
        return list(map(plain_name, [name, *aliases]))

    def _add(self, name: str, values: Values) -> str:
        self._ranges.append(as_range(name, values))
        return name

    def _ranks(self) -> list[manifest.Rank]:
        """At stage 3 each data rank saved its own buffers, which are whole in an unsplit model."""
        files, model = self._files, self._model
        buffers = {
            alias: in_memory(each.weights)
            for name, each in model.tensors.items()
            for alias in (self._names_of(name) if each.is_buffer else ())
        }
        module = buffers | {plain_name(name): value for name, value in model.extra_state.items()}
        if files.stages * files.tensor_ranks > 1 or files.first.get("num_experts"):
            return [self._rank(files.first, module)]
        ranks = []
        for state in files.ranks(0)[0].models:
            own = {plain_name(name): value for name, value in (state["module"] or {}).items()}
            ranks.append(self._rank(state, {name: own.get(name, v) for name, v in module.items()}))
        return ranks

    def _rank(self, state: State, module: dict[str, Any]) -> manifest.Rank:
        client = {key: value for key, value in state.items() if key not in _OWN_KEYS}
        encoder, groups = self._encoder, self._model.groups
        rank = manifest.Rank(
            module=encoder.entries(rebuilt(module, "module")),
            client=encoder.value(rebuilt(client, "client_state"), "client_state"),
        )
        if self._optimizer:
            settings = {
                "param_groups": groups.settings,
                "shared_state": rebuilt(self._optimizer.shared_state, "optimizer"),
                "loss_scaler": _loss_scaler(self._optimizer.loss_scaler),
            }
            rank.optimizer = encoder.value(settings, "optimizer")
            if schedule := groups.scheduler():
                rank.scheduler = encoder.value(schedule, "lr_scheduler")
        return rank


def _loss_scaler(state: Mapping[str, Any]) -> dict[str, Any] | None:
    if not state.get("dynamic"):
        return None
    return {
        "scale": float(state["cur_scale"]),
        "good_steps": state["cur_iter"] - state["last_overflow_iter"] - 1,
        "hysteresis": state["cur_hysteresis"],
    }
