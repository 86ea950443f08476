"""Read frozen weights that a checkpoint left out, from the files of the model that it began as."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch

from anyzero.checkpoint.export.lazy import Lazy
from anyzero.checkpoint.format.description import json_object
from anyzero.checkpoint.format.manifest import damaged
from anyzero.checkpoint.format.tensor_file import SAFETENSORS_DTYPES, memory_of
from anyzero.errors import CheckpointError

_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()}
_LONGEST_HEADER = 100_000_000


def find_base(name: object) -> Path | None:
    """The folder of that name, or the hub's model of that name if it has been downloaded."""
    if not (name and isinstance(name, str)):
        return None
    with suppress(ImportError, OSError, ValueError):
        if Path(name).is_dir():
            return Path(name)
        config = import_module("huggingface_hub").try_to_load_from_cache(name, "config.json")
        return Path(config).parent if isinstance(config, str) else None
    return None


@dataclass(frozen=True)
class Stored(Lazy):
    """A tensor in a safetensors file. The library would map the file, and keep what it read."""

    path: Path
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def read(self, span: slice) -> torch.Tensor:
        values = torch.empty(span.stop - span.start, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset + span.start * self.dtype.itemsize)
            if file.readinto(memory_of(values)) != values.nbytes:
                raise damaged(self.path, "it is cut short")
        return values


class BaseModel:
    """A folder that `save_pretrained` wrote."""

    def __init__(self, folder: Path, prefix: str) -> None:
        """A model that was saved without its head has no `prefix` in its names."""
        self.folder, self._prefix = folder, f"{prefix}."
        self._tensors = {name: t for path in _files(folder) for name, t in tensors_in(path)}

    def tensor(self, names: Sequence[str], shape: torch.Size | None = None) -> Lazy:
        """The one with the first of those names that is there."""
        for name in (*names, *(name.removeprefix(self._prefix) for name in names)):
            if (found := self._tensors.get(name)) is None:
                continue
            if shape is not None and found.shape != shape:
                raise self._wrong(f"has {name} as {list(found.shape)}, and not {list(shape)}")
            if found.dtype.itemsize == 1 and found.dtype.is_floating_point:
                raise self._wrong(f"has {name} quantised")
            return found
        raise self._wrong(f"lacks {names[0]}")

    def _wrong(self, fact: str) -> CheckpointError:
        return CheckpointError(
            f"The base model in {self.folder} {fact}. Pass --base with the model exactly as it "
            "was trained on. If the script changed that, as by adding tokens, save the changed "
            "model with save_pretrained first."
        )


def _files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if not (index := folder / "model.safetensors.index.json").is_file():
        raise CheckpointError(
            f"The base model in {folder} has no model.safetensors, and no index of shards. Load it "
            "with from_pretrained, save it with save_pretrained, and pass that folder as --base."
        )
    if not isinstance(places := json_object(index.read_bytes(), index).get("weight_map"), dict):
        raise damaged(index, "it has no weight_map")
    return [folder / Path(name).name for name in dict.fromkeys(map(str, places.values()))]


def tensors_in(path: Path) -> Iterator[tuple[str, Stored]]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(min(length, _LONGEST_HEADER))
    try:
        for name, entry in json.loads(text).items():
            if name != "__metadata__" and entry["dtype"] in _DTYPES:
                offset, shape = 8 + length + entry["data_offsets"][0], torch.Size(entry["shape"])
                yield name, Stored(path, offset, shape, _DTYPES[entry["dtype"]])
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise damaged(path, "it does not begin with a safetensors header") from None
