"""`anyzero new-backend`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from anyzero.cli.terminal import errors_as_messages, show


def new_backend(
    name: Annotated[str, typer.Argument(help="What DS_ACCELERATOR will call it, such as acme.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write a backend that already works, as the distribution anyzero-NAME."""
    from anyzero.tools.scaffold import write_backend

    with errors_as_messages():
        name = write_backend(name, folder)
    # In full, because pip takes a bare folder name for a package on an index.
    path = shlex.quote(str(folder.resolve()))
    show(
        f"Wrote anyzero-{name}. Its README.md says what to change. To try it as it is:\n"
        f"  pip install {path}\n"
        f"  anyzero conformance --backend {name}"
    )
