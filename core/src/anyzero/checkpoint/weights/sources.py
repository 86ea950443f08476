"""Open a file, a folder or a list of files as one state dict, without reading its values."""

import pickle
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from anyzero._text import brief
from anyzero.checkpoint.export.base_model import tensors_in
from anyzero.checkpoint.export.files import WEIGHTS_NAMES
from anyzero.checkpoint.export.lazy import Computed
from anyzero.checkpoint.export.state_dict import byte_count, lazy_state_dict
from anyzero.checkpoint.format.description import json_object
from anyzero.checkpoint.format.folder import tag_folder
from anyzero.checkpoint.format.manifest import damaged
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.format.trainer_output import locate
from anyzero.errors import CheckpointError

_WRAPPERS = ("module", "model", "state_dict", "model_state_dict")
_LONGEST_LIST = 100_000_000


@dataclass(frozen=True)
class SavedWeights:
    """A state dict in files. Each of its tensors is a `Lazy`."""

    name: str
    """What errors call it."""
    state: dict[str, Any]
    may_have_hub_names: bool = True
    left_out: set[str] = field(default_factory=set)
    """The frozen parameters that were not saved, on purpose."""


def open_weights(checkpoint: str | Path | Mapping[str, Any], base_dir: str | Path) -> SavedWeights:
    """`checkpoint` is a path, or the contents of DeepSpeed's checkpoint JSON."""
    try:
        if isinstance(checkpoint, Mapping):
            return _from_files("The checkpoint", _listed(checkpoint, base_dir, Path()))
        path = Path(checkpoint).expanduser()
        if not path.exists() and Path(base_dir, path).exists():
            path = Path(base_dir, path)
        return _from_folder(path, base_dir) if path.is_dir() else _from_file(path, base_dir)
    except OSError as error:
        raise CheckpointError(f"The checkpoint cannot be read: {error}.") from error


def _from_folder(folder: Path, base_dir: str | Path) -> SavedWeights:
    for name in (*WEIGHTS_NAMES, "ds_inference_config.json"):
        if (folder / name).is_file():
            return _from_file(folder / name, base_dir)
    root, tag = locate(folder, None)
    if tag_folder(root, tag):
        reader = Reader.open(root, tag)
        reader.check_files()
        absent = {n for p in reader.manifest.parameters if p.weights is None for n in p.names}
        return SavedWeights(str(reader.folder), _lazily(lazy_state_dict(reader)), False, absent)
    if (folder / "adapter_config.json").is_file():
        raise CheckpointError(
            f"{folder} has only an adapter. Load its base model, and then the adapter with peft."
        )
    raise CheckpointError(
        f"{folder} has no checkpoint of anyzero's, and no {WEIGHTS_NAMES[0]}, {WEIGHTS_NAMES[2]} "
        "or index of shards. If its weights have another name, give the file itself."
    )


def _from_file(path: Path, base_dir: str | Path) -> SavedWeights:
    if path.suffix != ".json":
        return _from_files(str(path), [path])
    with path.open("rb") as file:
        document = json_object(file.read(_LONGEST_LIST), path)
    if isinstance(places := document.get("weight_map"), dict):
        names = dict.fromkeys(map(str, places.values()))
        return _from_files(str(path), [path.parent / Path(name).name for name in names])
    return _from_files(str(path), _listed(document, base_dir, path.parent))


def _listed(document: Mapping[str, Any], base_dir: str | Path, beside: Path) -> list[Path]:
    """The files of a checkpoint JSON. With no `base_dir`, they may also lie beside it."""
    names = document.get("checkpoints")
    is_split = isinstance(names, Mapping) or document.get("parallelization") == "tp"
    is_megatrons = str(document.get("type")).lower() == "megatron"
    if is_split or (is_megatrons and isinstance(names, list) and len(names) > 1):
        raise CheckpointError(
            "This checkpoint was split for tensor parallelism, and its files do not say how. "
            "Give the files of the whole model, of which each rank reads its own part."
        )
    if not (isinstance(names, list) and all(isinstance(name, str | Path) for name in names)):
        raise CheckpointError(
            f'The checkpoint\'s JSON must list its files, as in {{"checkpoints": ["model.bin"]}}, '
            f"and it has {brief(names)}."
        )
    if folder := document.get("base_dir") or base_dir:
        return [Path(folder, name) for name in names]
    return [Path(name) if Path(name).exists() else beside / name for name in names]


def _from_files(name: str, paths: Iterable[Path]) -> SavedWeights:
    state: dict[str, Any] = {}
    for path in paths:
        part = _safetensors(path) if path.suffix == ".safetensors" else _torch_file(path)
        if repeated := part.keys() & state.keys():
            raise CheckpointError(
                f"{path} has {min(repeated)}, and so does another of the checkpoint's files. "
                "List each part of the model once."
            )
        state |= part
    return SavedWeights(name, state)


def _safetensors(path: Path) -> dict[str, Any]:
    tensors, size = dict(tensors_in(path)), path.stat().st_size
    if any(tensor.offset + byte_count(tensor) > size for tensor in tensors.values()):
        raise damaged(path, "it is cut short")
    return tensors


def _torch_file(path: Path) -> dict[str, Any]:
    """It is mapped, unless it has the format of torch before 1.6."""
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is not a torch file of plain tensors, and to load anything else could run "
            "its code. If you trust it, load it into the model yourself."
        ) from error
    except OSError:
        raise
    except Exception as error:  # torch raises many kinds for a file that is not its own
        raise damaged(path, f"torch cannot read it ({brief(error)})") from error
    if not isinstance(state, Mapping):
        raise CheckpointError(f"{path} holds a {type(state).__name__}, and not a state dict.")
    inner = (state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping))
    return _lazily(next(inner, state))


def _lazily(state: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(name): Computed(v.detach, v.shape, v.dtype) if isinstance(v, torch.Tensor) else v
        for name, v in state.items()
    }
