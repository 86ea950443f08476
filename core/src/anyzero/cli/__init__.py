"""The `anyzero` command. Commands import what is heavy inside their functions."""

import typer

app = typer.Typer(
    name="anyzero",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _anyzero() -> None:
    """ZeRO training for unmodified PyTorch models, on any vendor's hardware."""
