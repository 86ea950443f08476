"""Build the transformers model that will load an export, with no weights and no download."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from anyzero.checkpoint.export.hub_names import HubNames, set_conversions
from anyzero.checkpoint.format.description import Description
from anyzero.errors import CheckpointError, warn

_UNCHECKED = "So the export has the state dict's own names, and nothing has checked that it loads."


@contextmanager
def offline() -> Iterator[None]:
    """Some configs name others on the Hub, for a backbone, which transformers would download."""
    constants: Any = import_module("huggingface_hub.constants")  # it reads the variable only once
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def config_of(document: Mapping[str, Any]) -> Any:
    """transformers' object for the contents of a `config.json`. It runs no model's own code."""
    with TemporaryDirectory() as folder:  # transformers reads only plain UTF-8
        Path(folder, "config.json").write_text(json.dumps(document))
        return import_module("transformers").AutoConfig.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True, attn_implementation="eager"
        )


def model_to_load(
    document: Mapping[str, Any], names: Collection[str], description: Description
) -> Any:
    """A model on the meta device whose parameters all have those names. It raises if none has.

    It is `None` where the names must stay as they are, as for a model with code of its own.
    """
    kind = document.get("model_type")
    if not (kind and isinstance(kind, str)) or document.get("quantization_config"):
        return None
    try:
        transformers = import_module("transformers")
    except ImportError:
        warn(f"transformers is not installed. {_UNCHECKED}")
        return None
    if kind not in transformers.CONFIG_MAPPING:
        return None
    with offline():
        models = _candidates(transformers, document, description.architecture)
        if (model := _best_fit(models, names)) is None:
            warn(f"transformers cannot build this {kind} model. {_UNCHECKED}")
            return None
    if not (missing := _missing(model, names)):
        set_conversions(model, description.conversions)
        return model
    has_own_class = description.architecture and not hasattr(transformers, description.architecture)
    if has_own_class or document.get("auto_map") or _has_hub_names(model, names):
        return None
    raise CheckpointError(
        f"from_pretrained would load this export without {len(missing)} of the weights of "
        f"{type(model).__name__}, such as {missing[0]}. The checkpoint's names begin with "
        f"{next(iter(names), 'nothing')}. If its model wraps the transformers model, pass "
        "--state-dict for the tensors under their own names. If the folder to write to has "
        "another model's config.json, remove that."
    )


def _best_fit(models: Iterator[Any], names: Collection[str]) -> Any:
    best, fewest = None, (False, 0)
    for model in models:
        unused = len(set(names) - model.state_dict().keys())
        misfits = bool(missing := len(_missing(model, names))), missing + unused
        if best is None or misfits < fewest:
            best, fewest = model, misfits
        if not any(misfits):
            break
    return best


def _candidates(
    transformers: Any, document: Mapping[str, Any], architecture: str | None
) -> Iterator[Any]:
    """If its class is not on record, the config's may be that of a base with another head."""

    def suits(kind: Any, config: Any) -> bool:
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        return is_model and kind.config_class is type(config)

    kinds: list[Any] = []
    with suppress(Exception):
        config = config_of(document)
        kinds = [getattr(transformers, architecture or "", None)]
        if not suits(kinds[0], config):
            package = import_module(type(config).__module__.rpartition(".")[0])
            named = [*(config.architectures or []), *(n for n in dir(package) if n[0].isupper())]
            named = [n for n in dict.fromkeys(named) if "Model" in n or "For" in n]
            kinds = [getattr(package, name, None) for name in named if "PreTrained" not in name]
    for kind in kinds:
        if not suits(kind, config):
            continue
        try:
            with torch.device("meta"):
                model = kind(config_of(document))
        except Exception:
            continue
        yield model


def _missing(model: Any, names: Collection[str]) -> list[str]:
    """A tied parameter needs only one of its names."""
    aliases: dict[Any, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    return [group[0] for group in aliases.values() if not any(name in names for name in group)]


def _has_hub_names(model: Any, names: Collection[str]) -> bool:
    """As they are, if the transformers that trained the model did not yet convert them."""
    hub = HubNames(model, {name: p.shape for name, p in model.named_parameters()})
    return all(name in names for group in hub.groups for name in hub.trace(group))
