"""`anyzero export`."""

from pathlib import Path
from typing import Annotated

import typer

from anyzero.cli.checkpoint import Checkpoint, Tag
from anyzero.cli.terminal import errors_as_messages, show_written, warnings_as_messages

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def export(
    checkpoint: Checkpoint,
    out: Annotated[Path, typer.Argument(help="The folder to write to.")],
    dtype: Annotated[
        str | None, typer.Option(help="fp32, bf16 or fp16, for parameters. By default, as saved.")
    ] = None,
    max_shard_size: Annotated[str, typer.Option(help="The most in one file.")] = "5GB",
    tag: Tag = None,
) -> None:
    """Write a checkpoint's model as sharded safetensors, which from_pretrained reads."""
    name = dtype and _DTYPES.get(dtype, dtype)
    if name is not None and name not in _DTYPES.values():
        raise typer.BadParameter("it must be fp32, bf16 or fp16.", param_hint="--dtype")

    import torch

    from anyzero.checkpoint.export.files import export as write
    from anyzero.checkpoint.format.reader import Reader

    with errors_as_messages(), warnings_as_messages():
        cast = getattr(torch, name) if name else None
        write(Reader.open(checkpoint, tag), out, cast, max_shard_size)
    show_written(out)
