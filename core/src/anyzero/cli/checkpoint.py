"""`anyzero checkpoint`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from anyzero.checkpoint.deepspeed.options import (
    ExpertLayout,
    ImportOptions,
    parse_split,
    parse_tied,
)
from anyzero.cli.terminal import (
    errors_as_messages,
    new_app,
    show,
    show_written,
    warnings_as_messages,
)
from anyzero.errors import CheckpointError

app = new_app("checkpoint")

Checkpoint = Annotated[
    Path,
    typer.Argument(
        help="A folder that save_checkpoint was given, a tag's folder in it, or a Trainer's output."
    ),
]
Tag = Annotated[str | None, typer.Option(help="By default, the one that `latest` names.")]


@app.callback()
def _checkpoint() -> None:
    """Inspect, verify or import a checkpoint. None of these needs ranks or an accelerator."""


@app.command()
def inspect(
    path: Checkpoint,
    tag: Tag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a checkpoint holds. It reads no weights."""
    from anyzero.checkpoint.format import summary

    with errors_as_messages():
        found = summary.summarize(path, tag)
    show(json.dumps(found, indent=2) if as_json else summary.as_text(found))


@app.command()
def verify(path: Checkpoint, tag: Tag = None) -> None:
    """Read every byte. Exit with 1, naming the files, if any is missing or altered."""
    from anyzero.checkpoint.format.manifest import DamageError
    from anyzero.checkpoint.format.reader import Reader, intact_alternative
    from anyzero.checkpoint.format.trainer_output import locate

    with errors_as_messages():
        path, tag = locate(path, tag)
        try:
            reader = Reader.open(path, tag)
            if problems := list(reader.problems()):
                raise DamageError("\n".join(problems))
        except DamageError as error:
            raise CheckpointError(f"{error}{intact_alternative(path, tag)}") from None
    files, elsewhere = len(reader.manifest.files), len(reader.elsewhere)
    verdict = f"{reader.folder} is intact"
    if elsewhere:
        verdict += f" on this host, which has {files - elsewhere} of its {files} files"
    show(f"{verdict}.")


@app.command("import")
def import_(
    source: Annotated[Path, typer.Argument(help="The folder that DeepSpeed saved to.")],
    out: Annotated[Path, typer.Argument(help="The folder to give to load_checkpoint.")],
    tag: Tag = None,
    split: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=HOW",
            help="How tensor ranks had the tensors that match: a dimension, such as 1; one with "
            "the proportions of fused parts, such as 0:4,1,1; whole; or first.",
        ),
    ] = None,
    tied: Annotated[
        list[str] | None,
        typer.Option(metavar="LAYER=KEY", help="A pipeline's tied layer, such as 0=embed."),
    ] = None,
    experts: Annotated[
        ExpertLayout, typer.Option(help="How the model keeps the experts that AutoEP replaced.")
    ] = ExpertLayout.stacked,
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Leave out the optimizer and the scheduler.")
    ] = False,
) -> None:
    """Convert a checkpoint of DeepSpeed's. No code from its pickles is run."""
    from anyzero.checkpoint.deepspeed.conversion import import_checkpoint

    with errors_as_messages(), warnings_as_messages():
        splits, keys = list(map(parse_split, split or ())), dict(map(parse_tied, tied or ()))
        options = ImportOptions(splits, keys, experts, weights_only)
        written = import_checkpoint(source, out, tag, options)
    show_written(written)
