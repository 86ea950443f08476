"""Write a model's state dict as the files that other tools read."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from anyzero.checkpoint.export import peft_names
from anyzero.checkpoint.export.lazy import Lazy
from anyzero.checkpoint.export.state_dict import byte_count, lazy_state_dict, materialize
from anyzero.checkpoint.format import durable, locks, tensor_file
from anyzero.checkpoint.format.description import json_object
from anyzero.checkpoint.format.folder import checked_path
from anyzero.checkpoint.format.manifest import NAME, new_generation
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.progress import Progress
from anyzero.errors import CheckpointError, warn

WEIGHTS_NAMES = (  # in the order in which `from_pretrained` looks for them
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def export(
    reader: Reader,
    out: Path,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
    *,
    safetensors: bool = True,
    exclude_frozen: bool = False,
    always_index: bool = True,
    with_config: bool = True,
) -> None:
    """Write the state dict under its own names, in place of an earlier export."""
    state = lazy_state_dict(reader, dtype, exclude_frozen, extras=not safetensors)
    documents = {}
    if with_config and (config := saved_config(reader, dtype)):
        if peft_names.adapters_in(state):
            warn(
                "These weights have peft's names, which from_pretrained does not load, so no "
                "config.json is written. `anyzero export` writes an adapter or a merged model."
            )
        elif not (out / "config.json").exists():
            documents["config.json"] = config
    name = "model.safetensors" if safetensors else "pytorch_model.bin"
    write_folder(out, name, state, documents, max_shard_size, always_index)


def saved_config(reader: Reader, dtype: torch.dtype | None) -> dict[str, Any] | None:
    """The model's `config.json`, for an export in that dtype."""
    if not (text := reader.manifest.transformers_config):
        return None
    cast = {"dtype": tensor_file.dtype_name(dtype)} if dtype else {}
    return json_object(text, reader.folder / NAME, "its transformers_config") | cast


def write_folder(
    out: Path,
    weights_name: str,
    state: dict[str, Any],
    documents: Mapping[str, Any],
    max_shard_size: int | str | None,
    always_index: bool,
) -> None:
    """Write the weights, or shards of them with an index, and each document as a JSON file."""
    stem, suffix = weights_name.split(".")
    safetensors = suffix == "safetensors"
    parts = [state] if max_shard_size is None else _split(state, _bytes_in(max_shard_size))
    total = sum(map(byte_count, state.values()))
    files = {f"{stem}-{i:05}-of-{len(parts):05}.{suffix}": s for i, s in enumerate(parts, 1)}
    texts = dict(documents)
    if always_index or len(parts) > 1:
        file_of = {key: name for name, part in files.items() for key in part}
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        texts[f"{stem}.{suffix}.index.json"] = index
    else:
        files = {weights_name: state}

    progress = Progress(f"Exporting to {out}", total)
    writers = {name: partial(_write_state, s, safetensors, progress) for name, s in files.items()}
    writers |= {name: partial(_write_json, content) for name, content in texts.items()}
    pattern = re.compile(rf"{stem}(-\d+-of-\d+)?\.{suffix}(\.index\.json)?")
    with _drafts(out, writers) as drafts, locks.turn(out):
        # The index goes first and comes last, so that it never lists the shards of two exports.
        (out / f"{stem}.{suffix}.index.json").unlink(missing_ok=True)
        for name in sorted(drafts, key=WEIGHTS_NAMES.__contains__):
            drafts[name].replace(out / name)
        for path in out.iterdir():  # transformers would prefer some of these to the new files
            if pattern.fullmatch(path.name) and path.name not in drafts:
                path.unlink()
    _warn_of_other_weights(out)


def write_file(path: Path, state: dict[str, Any]) -> None:
    """As safetensors if its name says so, and otherwise in torch's format."""
    progress = Progress(f"Writing {path}", sum(map(byte_count, state.values())))
    safetensors = path.suffix == ".safetensors"
    write = partial(_write_state, state, safetensors, progress)
    with _drafts(checked_path(path).parent, {path.name: write}) as drafts:
        drafts[path.name].replace(path)
    if path.name in WEIGHTS_NAMES:
        _warn_of_other_weights(path.parent)


@contextmanager
def _drafts(
    folder: Path, writers: Mapping[str, Callable[[BinaryIO], object]]
) -> Iterator[dict[str, Path]]:
    """Write each file under a name that no other writer has, for the block to rename."""
    _remove_abandoned_drafts(checked_path(folder))
    generation = new_generation()
    prefix = locks.file_prefix(generation)
    drafts = {name: folder / f"{prefix}-{number}.tmp" for number, name in enumerate(writers)}
    with locks.lock(folder, generation):
        try:
            for name, write in writers.items():
                with durable.new_file(drafts[name]) as file:
                    write(file)
            yield drafts
            durable.sync_folder(folder)
        finally:
            for path in (*drafts.values(), locks.lock_path(folder, generation)):
                path.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """The folder may also hold checkpoints, whose leftovers are for a save to remove."""
    with suppress(OSError):
        for generation, paths in locks.files_by_generation(folder).items():
            lock = locks.lock_path(folder, generation)
            if lock in paths and not locks.is_running(folder, generation, paths):
                left = locks.files_by_generation(folder).get(generation, [])
                if all(path == lock or path.suffix == ".tmp" for path in left):
                    for path in sorted(left, key=lock.__eq__):
                        path.unlink()


def _warn_of_other_weights(folder: Path) -> None:
    if len(found := [name for name in WEIGHTS_NAMES if (folder / name).exists()]) > 1:
        warn(
            f"{folder} also has weights from before. In from_pretrained, {found[0]} takes "
            f"precedence over {' and '.join(found[1:])}. Remove the older weights."
        )


def _write_json(content: Any, file: BinaryIO) -> None:
    file.write(json.dumps(content, indent=2).encode() + b"\n")


def _write_state(
    state: dict[str, Any], safetensors: bool, progress: Progress, file: BinaryIO
) -> None:
    if safetensors:
        tensor_file.write(file, {key: _entry(key, value) for key, value in state.items()}, progress)
    else:
        torch.save(materialize(state, progress), file)


def _entry(name: str, value: Any) -> tensor_file.StreamedTensor:
    if getattr(value, "dtype", None) not in tensor_file.SAFETENSORS_DTYPES:
        raise CheckpointError(f"safetensors cannot hold {name}. Use torch's format instead.")
    chunks = value.chunks() if isinstance(value, Lazy) else [value]
    return tensor_file.StreamedTensor(value.dtype, value.shape, chunks)


def _split(state: dict[str, Any], limit: int) -> list[dict[str, Any]]:
    """Runs of entries with at most `limit` bytes each. A larger entry is alone in its own."""
    parts: list[dict[str, Any]] = [{}]
    used = 0
    for name, value in state.items():
        if parts[-1] and used + byte_count(value) > limit:
            parts.append({})
            used = 0
        parts[-1][name] = value
        used += byte_count(value)
    return parts


def _bytes_in(size: int | str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise CheckpointError(
            f"The shard size is {size!r}. Write it as in 5GB or 200MiB."
        ) from None
