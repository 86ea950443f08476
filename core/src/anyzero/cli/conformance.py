"""`anyzero conformance`."""

import json
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from anyzero.cli.terminal import errors_as_messages, plain_console, show
from anyzero.tools.conformance import Result, Results, Status, run
from anyzero.tools.conformance.runner import DEFAULT_TIMEOUT

_LABELS = {
    Status.PASSED: ("passed", "green"),
    Status.FAILED: ("FAILED", "bold red"),
    Status.SKIPPED: ("skipped", "yellow"),
}


def conformance(
    backend: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="By default, the one that training would select."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    bench: Annotated[
        bool, typer.Option("--bench", help="Also time each op and each collective.")
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A check, a group or a member. It may be repeated."),
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(help="By default one for each device, or three if they can share one."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="Seconds after which a check counts as hung.")
    ] = DEFAULT_TIMEOUT,
) -> None:
    """Check that a backend behaves as anyzero needs. Exit with 1 if it does not."""
    with errors_as_messages(), plain_console(stderr=True).status("Loading the backend") as status:

        def show_progress(result: Result) -> None:
            status.update(Text(f"{result.name} {result.status.value}"))

        results = run(
            backend,
            ranks=ranks,
            only=only or (),
            bench=bench,
            timeout=timeout,
            on_result=show_progress,
        )
    if as_json:
        show(json.dumps(results.to_dict(), indent=2))
    else:
        _print_table(results)
    if not results.passed:
        raise typer.Exit(1)


def _print_table(results: Results) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("Check", no_wrap=True)
    table.add_column("Result", no_wrap=True)
    table.add_column("Detail", overflow="fold")
    for result in results:
        table.add_row(result.name, Text(*_LABELS[result.status]), Text(result.message))
    plain_console().print(table, soft_wrap=False)
    for failure in results.failures:
        show(f"\n{failure}\n{failure.trace}".rstrip())
    show(f"\n{results.summary()}")
