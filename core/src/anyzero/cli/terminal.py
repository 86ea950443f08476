"""Printing that shows text as it is, whoever wrote it."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console

from anyzero._text import log_line, printable
from anyzero.errors import AnyzeroError


def new_app(name: str) -> typer.Typer:
    # typer's own tracebacks can show local variables, and so secrets.
    return typer.Typer(
        name=name,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def plain_console(*, stderr: bool = False) -> Console:
    """A console that reads no markup and breaks no line, so that commands can be pasted."""
    stream = sys.stderr if stderr else sys.stdout
    if reconfigure := getattr(stream, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def show(text: object, *, stderr: bool = False) -> None:
    plain_console(stderr=stderr).print(printable(text))


def show_written(path: object) -> None:
    """The work is done, so the command succeeds even if this cannot be printed."""
    log_line(printable(f"Wrote {path}."), sys.stdout)


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """End the command with the error's message and status 1, instead of a traceback."""
    try:
        yield
    except (AnyzeroError, OSError) as error:
        show(f"Error: {error}", stderr=True)
        raise typer.Exit(1) from None


@contextmanager
def warnings_as_messages() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: log_line(printable(f"Warning: {message}"))
        yield
