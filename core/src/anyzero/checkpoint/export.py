"""A checkpoint's model as an ordinary state dict, in memory or in files."""

import json
import math
import re
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from anyzero.checkpoint import durable, tensor_file
from anyzero.checkpoint.progress import Progress
from anyzero.checkpoint.reader import Reader
from anyzero.checkpoint.values import Decoder
from anyzero.errors import CheckpointError, warn


@dataclass(frozen=True)
class LazyTensor:
    reader: Reader
    name: str
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.reader.manifest.tensors[self.name].shape)

    def contiguous(self) -> torch.Tensor:
        """Read it."""
        return self.reader.whole(self.name, self.dtype)

    def chunks(self) -> Iterator[torch.Tensor]:
        return (chunk.to(self.dtype) for _, chunk in self.reader.chunks(self.name))


def lazy_state_dict(
    reader: Reader,
    dtype: torch.dtype | None = None,
    exclude_frozen: bool = False,
    extras: bool = True,
    decoder: Decoder | None = None,
) -> dict[str, Any]:
    """`dtype` is for floating-point parameters. Without `extras` it holds only tensors."""
    state: dict[str, Any] = {}
    absent = []
    for parameter in reader.manifest.parameters:
        if parameter.frozen and exclude_frozen:
            continue
        if parameter.weights is None:
            absent += parameter.names
            continue
        saved = reader.dtype(parameter.weights)
        is_cast = dtype and saved.is_floating_point and saved.itemsize > 1
        lazy = LazyTensor(reader, parameter.weights, dtype if dtype and is_cast else saved)
        state |= dict.fromkeys(parameter.names, lazy)
    if absent:
        warn(f"{reader.folder} was saved without its frozen parameters, such as {absent[0]}.")
    decoder = decoder or Decoder(reader)
    for name, encoded in decoder.document(reader.manifest.ranks[0].module).items():
        kind = next(iter(encoded)) if isinstance(encoded, dict) else None
        if kind == "tensor":
            state[name] = LazyTensor(reader, encoded[kind], reader.dtype(encoded[kind]))
        elif kind == "scalar" or extras:
            state[name] = decoder.decode(encoded)
        else:
            warn(f"{name} is left out, because safetensors holds only tensors.")
    return state


def materialize(state: dict[str, Any], progress: Progress | None = None) -> dict[str, Any]:
    """Tied parameters share one tensor. Buffers that are merely equal do not."""
    progress = progress or Progress("Reading weights", sum(map(_byte_count, state.values())))
    result, read = dict(state), {}
    for name, value in state.items():
        if isinstance(value, LazyTensor):
            if id(value) not in read:
                read[id(value)] = value.contiguous()
            result[name] = read[id(value)]
            progress.advance(_byte_count(value))
    return result


def export(
    reader: Reader,
    out: Path,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
    *,
    safetensors: bool = True,
    exclude_frozen: bool = False,
    always_index: bool = True,
) -> None:
    """Write files under the names that transformers looks for, in place of an earlier export."""
    stem, suffix = ("model", "safetensors") if safetensors else ("pytorch_model", "bin")
    state = lazy_state_dict(reader, dtype, exclude_frozen, extras=not safetensors)
    shards = _shards(state, _bytes_in(max_shard_size))
    total = sum(map(_byte_count, state.values()))
    files = {f"{stem}-{i:05}-of-{len(shards):05}.{suffix}": s for i, s in enumerate(shards, 1)}
    texts: dict[str, Any] = {}
    if always_index or len(shards) > 1:
        places = {key: name for name, shard in files.items() for key in shard}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        texts[f"{stem}.{suffix}.index.json"] = index
    else:
        files = {f"{stem}.{suffix}": state}
    if (config := reader.manifest.transformers_config) and not (out / "config.json").exists():
        cast = {"dtype": tensor_file.dtype_name(dtype)} if dtype else {}
        texts["config.json"] = json.loads(config) | cast

    durable.make_folder(out)
    progress = Progress(f"Exporting to {out}", total)
    with ExitStack() as staged:  # nothing is replaced until everything is written
        for name, content in texts.items():
            text = json.dumps(content, indent=2) + "\n"
            staged.enter_context(_replacing(out / name)).write(text.encode())
        for name, shard in files.items():
            _write_state(staged.enter_context(_replacing(out / name)), shard, safetensors, progress)
    for path in out.iterdir():  # transformers would prefer some of these to the new files
        is_export = re.fullmatch(rf"{stem}(-\d+-of-\d+)?\.{suffix}(\.index\.json)?", path.name)
        if is_export and path.name not in files | texts:
            path.unlink()


def write_file(path: Path, state: dict[str, Any]) -> None:
    """As safetensors if its name says so, and otherwise in torch's format."""
    durable.make_folder(path.parent)
    progress = Progress(f"Writing {path}", sum(map(_byte_count, state.values())))
    with _replacing(path) as file:
        _write_state(file, state, path.suffix == ".safetensors", progress)


def _replacing(path: Path) -> AbstractContextManager[BinaryIO]:
    return durable.replacing(path, path.with_name(f".{secrets.token_hex(8)}.tmp"))


def _write_state(
    file: BinaryIO, state: dict[str, Any], safetensors: bool, progress: Progress
) -> None:
    if safetensors:
        tensor_file.write(file, {key: _entry(key, value) for key, value in state.items()}, progress)
    else:
        torch.save(materialize(state, progress), file)


def _entry(name: str, value: Any) -> tensor_file.Entry:
    if getattr(value, "dtype", None) not in tensor_file.SAFETENSORS_DTYPES:
        raise CheckpointError(f"safetensors cannot hold {name}. Use torch's format instead.")
    chunks = value.chunks() if isinstance(value, LazyTensor) else [value]
    return tensor_file.Entry(value.dtype, value.shape, chunks)


def _byte_count(value: Any) -> int:
    is_tensor = isinstance(value, LazyTensor | torch.Tensor)
    return math.prod(value.shape) * value.dtype.itemsize if is_tensor else 0


def _shards(state: dict[str, Any], limit: int) -> list[dict[str, Any]]:
    shards: list[dict[str, Any]] = [{}]
    used = 0
    for name, value in state.items():
        if shards[-1] and used + _byte_count(value) > limit:
            shards.append({})
            used = 0
        shards[-1][name] = value
        used += _byte_count(value)
    return shards


def _bytes_in(size: int | str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise CheckpointError(
            f"The shard size is {size!r}. Write it as in 5GB or 200MiB."
        ) from None
