"""`anyzero report`, which is also installed as `anyzero-report`."""

import json
from typing import Annotated

import typer

from anyzero.cli.terminal import errors_as_messages, new_app, show


def report(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Exit with 1 if training could not start, or would land on the CPU by accident.",
        ),
    ] = False,
    timeout: Annotated[
        float,
        typer.Option(min=1, max=86400, help="Seconds to allow a plugin that does not answer."),
    ] = 120,
) -> None:
    """Show the backends, devices, ops and versions, for a bug report."""
    from anyzero.tools.report import as_text, make_report

    with errors_as_messages():
        found = make_report(timeout)
    show(json.dumps(found, indent=2) if as_json else as_text(found))
    if check and found["problems"]:
        raise typer.Exit(1)


def main() -> None:
    app = new_app("anyzero-report")
    app.command()(report)
    app()
