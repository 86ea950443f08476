"""A checkpoint's weights as an fp32 state dict, under the names of DeepSpeed's functions."""

import argparse
import io
import os
from pathlib import Path
from typing import Any, TypeVar

import torch

from anyzero._text import printable
from anyzero.checkpoint.export import files as export
from anyzero.checkpoint.export.state_dict import lazy_state_dict, materialize
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.format.values import Decoder
from anyzero.checkpoint.state.model import ModelState
from anyzero.errors import AnyzeroError

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "get_model_state_file",
    "get_optim_files",
    "load_state_dict_from_zero_checkpoint",
    "main",
]

_Folder = str | os.PathLike[str]
_Model = TypeVar("_Model", bound=torch.nn.Module)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: _Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """With `lazy_mode`, a tensor is read only when its `contiguous()` is called."""
    reader = Reader.open(Path(checkpoint_dir), tag)
    state = lazy_state_dict(reader, torch.float32, exclude_frozen_parameters)
    return state if lazy_mode else materialize(state)


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: _Folder,
    output_dir: _Folder,
    max_shard_size: int | str = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write `pytorch_model.bin` or `model.safetensors`, or shards of it with an index."""
    export.export(
        Reader.open(Path(checkpoint_dir), tag),
        Path(output_dir),
        torch.float32,
        max_shard_size,
        safetensors=safe_serialization,
        exclude_frozen=exclude_frozen_parameters,
        always_index=False,
    )


def load_state_dict_from_zero_checkpoint(
    model: _Model, checkpoint_dir: _Folder, tag: str | None = None
) -> _Model:
    """Move an unsharded model to the CPU, and give it the weights whose names it has."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    model.cpu().load_state_dict(ModelState(model).as_state_dict(state), strict=False)
    return model


def get_optim_files(checkpoint_dir: _Folder) -> list[io.BytesIO]:
    """For Lightning's converter, which only hands the stage on to `get_model_state_file`."""
    stage = Reader.open(Path(checkpoint_dir)).manifest.stage
    return [_as_torch_file({"optimizer_state_dict": {"zero_stage": stage}})]


def get_model_state_file(checkpoint_dir: _Folder, zero_stage: int) -> io.BytesIO:
    """Rank 0's client state, as a file in memory that `torch.load` reads."""
    reader = Reader.open(Path(checkpoint_dir))
    return _as_torch_file(Decoder(reader).value(reader.manifest.ranks[0].client))


def _as_torch_file(value: Any) -> io.BytesIO:
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file


def main() -> None:
    """The command line of the `zero_to_fp32.py` that is saved beside `latest`."""
    parser = argparse.ArgumentParser(description="Write a checkpoint's weights in fp32.")
    parser.add_argument("checkpoint_dir", help="the folder that save_checkpoint was given")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default="5GB")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("-t", "--tag", help="default: the one that `latest` names")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    parser.add_argument("-d", "--debug", action="store_true", help="show an error's traceback")
    arguments = vars(parser.parse_args())
    debug = arguments.pop("debug")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**arguments)
    except (AnyzeroError, OSError) as error:
        if debug:
            raise
        parser.exit(1, f"Error: {printable(error)}\n")


if __name__ == "__main__":
    main()
