"""What `anyzero export` writes: a folder for `from_pretrained`, of transformers or of peft."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from anyzero.checkpoint.export import files, merging, peft_names
from anyzero.checkpoint.export.base_model import BaseModel, find_base
from anyzero.checkpoint.export.hub_names import tied_names
from anyzero.checkpoint.export.hub_tensors import HubTensors
from anyzero.checkpoint.export.lazy import Range
from anyzero.checkpoint.export.meta_model import model_to_load
from anyzero.checkpoint.export.state_dict import SavedModel, cast_of
from anyzero.checkpoint.format.description import description_in, json_object
from anyzero.checkpoint.format.folder import checked_path
from anyzero.checkpoint.format.manifest import NAME
from anyzero.checkpoint.format.reader import Reader
from anyzero.errors import CheckpointError, warn

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CHANGES_THE_BASE = re.compile(r"pissa|corda|astra|olora|loftq|lora_ga", re.IGNORECASE)


@dataclass(frozen=True)
class ExportOptions:
    """The command's flags."""

    dtype: torch.dtype | None = None
    max_shard_size: int | str = "5GB"
    merge: bool = False
    base: str | None = None
    adapter: str | None = None
    adapter_config: Path | None = None


def export(reader: Reader, out: Path, options: ExportOptions) -> None:
    """Write a LoRA run's adapter, or a whole model. It raises rather than write what won't load."""
    run = _Run(reader, checked_path(out), options)
    asks_for_lora = options.merge or options.adapter or options.adapter_config
    if not run.lora_adapters and (asks_for_lora or run.description.adapters):
        kind = "an adapter that is not LoRA" if run.description.adapters else "no LoRA adapter"
        raise CheckpointError(
            f"{reader.folder} has {kind}. Pass --state-dict for its tensors under their own names, "
            "or for a model without adapters, leave out --merge, --adapter and --adapter-config."
        )
    if not (run.config or run.description.adapters or asks_for_lora or options.base):
        files.export(reader, out, options.dtype, options.max_shard_size)
    elif run.lora_adapters and not options.merge:
        _refuse_mixture(out, files.WEIGHTS_NAMES)
        run.write_adapter()
    else:
        _refuse_mixture(out, (_ADAPTER_CONFIG,))
        run.write_model()


def _refuse_mixture(out: Path, names: tuple[str, ...]) -> None:
    if found := next((name for name in names if (out / name).exists()), None):
        raise CheckpointError(
            f"{out} has {found}. With a model and an adapter in one folder, from_pretrained adds "
            "the one to the other. Export to another folder."
        )


class _Run:
    """A checkpoint to export, with what is known of its model."""

    def __init__(self, reader: Reader, out: Path, options: ExportOptions) -> None:
        self._reader, self._out, self._options = reader, out, options
        self.description = description_in(reader.manifest, reader.folder)
        self.lora_adapters = peft_names.adapters_in(
            name for parameter in reader.manifest.parameters for name in parameter.names
        )
        self._saved_config = files.saved_config(reader, options.dtype)
        self.config = _document(out / _CONFIG) or self._saved_config or {}
        """The one that will be loaded: the folder's own is never replaced."""

    def write_adapter(self) -> None:
        saved, (adapter, config) = SavedModel(self._reader), self._adapter()
        if self._options.base:
            config["base_model_name_or_path"] = self._options.base
        also = saved.trained | self._resized_embeddings(saved, config)
        state, tokens = {}, set()
        for name, source in peft_names.adapter_names(saved.origins, adapter, config, also).items():
            if name.endswith(
                ".trainable_tokens_delta"
            ):  # tied layers share one, which peft loads once
                if saved.origins[source] in tokens:
                    continue
                tokens.add(saved.origins[source])
            if tensor := saved.tensors.get(source):
                dtype = self._options.dtype if source in saved.parameters else None
                state[name] = Range(tensor, 0, tensor.shape, cast_of(tensor.dtype, dtype))
            elif name != source and name != peft_names.PREFIX + source:
                raise self._frozen_adapter(source)
        documents = {_ADAPTER_CONFIG: config}
        files.write_folder(self._out, _ADAPTER_WEIGHTS, state, documents, None, always_index=False)

    def write_model(self) -> None:
        saved, options = SavedModel(self._reader), self._options
        description, configs = self.description.model_copy(), []
        is_recorded = description.adapters and not (options.adapter or options.adapter_config)
        names: Any = saved.origins
        if self.lora_adapters:
            if self.config.get("quantization_config"):
                description.obstacle = "the base is quantised"
            if is_recorded:
                configs = [self._recorded_config(name) for name in description.adapters]
            else:
                adapter, config = self._adapter()
                configs, description.copies = [config], peft_names.copies_of(names, adapter)
                if description.has_merged_layers:
                    description.obstacle = "the model was saved with an adapter merged into it"
            merging.refuse_obstacle(description)
            names = peft_names.base_names(names, description.copies)
        model = model_to_load(self.config, names, description)
        if self.lora_adapters and not is_recorded:
            shapes = {name: tensor.shape for name, tensor in saved.tensors.items()}
            if lost := next(iter(peft_names.lora_layers(saved.absent, adapter).values()), None):
                raise self._frozen_adapter(lost)
            description.layers = merging.layers_from_config(config, adapter, shapes, model)
        recipes = merging.recipes_for(saved.origins, description)
        if lost := next(
            (f for r in recipes.values() for f in r.factors if f in saved.absent), None
        ):
            raise self._frozen_adapter(lost)
        base = None
        if absent := next((n for n, r in recipes.items() if r.base in saved.absent), None):
            base = BaseModel(self._base(absent, configs), getattr(model, "base_model_prefix", ""))
        state = HubTensors(saved, recipes, model, base, options.dtype).tensors
        is_untied = any(recipes[a] != recipes[b] for a, b in tied_names(model, recipes).items())
        if is_untied and (self._out / _CONFIG).exists():
            raise CheckpointError(
                f"{self._out / _CONFIG} ties the embeddings, but this model's differ, so a loader "
                "may drop one of them. Remove that file, or set its tie_word_embeddings to false."
            )
        documents = self._documents(model, is_untied, base)
        name = files.WEIGHTS_NAMES[0]
        files.write_folder(self._out, name, state, documents, options.max_shard_size, True)

    def _adapter(self) -> tuple[str, dict[str, Any]]:
        """The one to export, and its config."""
        known, asked = self.lora_adapters, self._options.adapter
        active = [name for name in self.description.active if name in known]
        choices = [asked] if asked else active or known
        if len(choices) > 1 or choices[0] not in known:
            raise CheckpointError(
                f"{self._reader.folder} has the adapters {', '.join(known)}. "
                "Choose one of them with --adapter."
            )
        name = choices[0]
        if given := self._options.adapter_config:
            file = given / _ADAPTER_CONFIG if given.is_dir() else given
            config = json_object(file.read_bytes(), file)
        elif name in self.description.adapters:
            config = self._recorded_config(name)
        else:  # a Trainer writes it beside the checkpoint
            beside = self._reader.folder.absolute().parent / ("" if name == "default" else name)
            if not (config := _document(beside / _ADAPTER_CONFIG)):
                raise CheckpointError(
                    f"{self._reader.folder} has a LoRA adapter, but not its config, which holds "
                    "lora_alpha. Write that with its LoraConfig(...).save_pretrained(FOLDER), "
                    "and pass --adapter-config FOLDER."
                )
        if (kind := config.get("peft_type")) != "LORA":
            raise CheckpointError(
                f"The peft_type of the adapter {name} is {kind}, and only LORA can be exported. "
                "Pass --state-dict for its tensors under their own names."
            )
        return name, config

    def _recorded_config(self, adapter: str) -> dict[str, Any]:
        manifest = self._reader.folder / NAME
        return json_object(self.description.adapters[adapter], manifest, "its adapter's config")

    def _resized_embeddings(self, saved: SavedModel, config: dict[str, Any]) -> set[str]:
        """An adapter brings them along, since the base has no values for the new tokens."""
        base = find_base(config.get("base_model_name_or_path"))
        words = _vocabulary(self._saved_config or {})
        if not (base and words) or _vocabulary(_document(base / _CONFIG)) in (None, words):
            return set()
        names = {name for name, tensor in saved.tensors.items() if tensor.shape[:1] == (words,)}
        if not names:
            warn(
                f"The model has {words} tokens, unlike its base in {base}, and the checkpoint was "
                "saved without its embeddings. Load the adapter over a base that has the same ones."
            )
        return names

    def _base(self, absent: str, configs: list[dict[str, Any]]) -> Path:
        lack = f"{self._reader.folder} was saved without its frozen parameters, such as {absent}"
        inits = (str(config.get("init_lora_weights")) for config in configs)
        cause = next(
            (f"init_lora_weights={i!r}" for i in inits if _CHANGES_THE_BASE.match(i)), None
        )
        if any(config.get("layer_replication") for config in configs):
            cause = "layer_replication"
        if cause or self.description.has_merged_layers:
            raise CheckpointError(
                f"{lack}. No base model has them, because {cause or 'merge_adapter()'} changed "
                "them. Save with the frozen parameters, or export the adapter alone."
            )
        recorded = (config.get("base_model_name_or_path") for config in configs)
        name = self._options.base or next(filter(None, recorded), None)
        if folder := find_base(name):
            return folder
        where = f" Its base, {name}, is neither a folder nor in the hub's cache." if name else ""
        raise CheckpointError(
            f"{lack}, so the export would load without them.{where} "
            "Pass --base with the folder of the model that training began with."
        )

    def _documents(self, model: Any, is_untied: bool, base: BaseModel | None) -> dict[str, Any]:
        """Those that the folder does not have already."""
        config = dict(self._saved_config or (_document(base.folder / _CONFIG) if base else {}))
        architecture = self.description.architecture or (model and type(model).__name__)
        if config and architecture:
            config["architectures"] = [architecture]
        if config and is_untied:
            config = _untied(config) | {"tie_word_embeddings": False}
        if text := self.description.generation_config:
            generation = json_object(text, self._reader.folder / NAME, "its generation_config")
        elif settings := getattr(model, "generation_config", None):
            folders = [self._reader.folder.absolute().parent, *([base.folder] if base else [])]
            found = filter(None, (_document(folder / _GENERATION_CONFIG) for folder in folders))
            generation = next(found, {}) or json.loads(settings.to_json_string())
        else:
            generation = {}
        documents = {_CONFIG: config, _GENERATION_CONFIG: generation}
        return {n: d for n, d in documents.items() if d and not (self._out / n).exists()}

    def _frozen_adapter(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self._reader.folder} lacks {name}, which was frozen and left out. Choose the "
            "adapter that was trained with --adapter, or save with the frozen parameters."
        )


def _document(file: Path) -> dict[str, Any]:
    return json_object(file.read_bytes(), file) if file.is_file() else {}


def _vocabulary(config: dict[str, Any]) -> Any:
    text = config.get("text_config")
    return (text if isinstance(text, dict) else config).get("vocab_size")


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    """A model of several parts has the key in the config of each."""
    nested = {key: _untied(part) for key, part in config.items() if isinstance(part, dict)}
    return config | nested | {key: False for key in config if key == "tie_word_embeddings"}
