"""`anyzero as-deepspeed`."""

import os
import signal
from typing import Annotated

import typer

from anyzero.cli.terminal import show

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def as_deepspeed(
    command: Annotated[list[str], typer.Argument(help="A program, and its arguments.")],
) -> None:
    """Run a command so that it and its children find anyzero as `deepspeed`."""
    from anyzero.compat.standing_in import environment_for_commands

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        # The command takes this process over, so its signals and exit status need no passing on.
        os.execvpe(command[0], command, environment_for_commands(os.environ))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        hint = " Put `python` in front of a script." if command[0].endswith(".py") else ""
        show(f"Error: cannot run {command[0]!r}: {cause}.{hint}", stderr=True)
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
