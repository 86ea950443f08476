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
    merge: Annotated[
        bool, typer.Option("--merge", help="Write a LoRA run as a whole model, not as an adapter.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(help="The model that has the frozen weights that were not saved.")
    ] = None,
    adapter: Annotated[
        str | None, typer.Option(help="The adapter's name. By default, the active one.")
    ] = None,
    adapter_config: Annotated[
        Path | None, typer.Option(help="An adapter_config.json, if the checkpoint has none.")
    ] = None,
    state_dict: Annotated[
        bool, typer.Option("--state-dict", help="Write only the tensors, under their own names.")
    ] = False,
) -> None:
    """Write a checkpoint's model, or its LoRA adapter, for from_pretrained."""
    if state_dict and (merge or base or adapter or adapter_config):
        raise typer.BadParameter(
            "it goes with none of --merge, --base, --adapter and --adapter-config.",
            param_hint="--state-dict",
        )
    name = dtype and _DTYPES.get(dtype, dtype)
    if name is not None and name not in _DTYPES.values():
        raise typer.BadParameter("it must be fp32, bf16 or fp16.", param_hint="--dtype")

    import torch

    from anyzero.checkpoint.export import files, pretrained
    from anyzero.checkpoint.format.reader import Reader
    from anyzero.checkpoint.format.trainer_output import locate

    with errors_as_messages(), warnings_as_messages():
        cast = getattr(torch, name) if name else None
        reader = Reader.open(*locate(checkpoint, tag))
        if state_dict:
            files.export(reader, out, cast, max_shard_size, with_config=False)
        else:
            options = pretrained.ExportOptions(
                cast, max_shard_size, merge, base, adapter, adapter_config
            )
            pretrained.export(reader, out, options)
    show_written(out)
