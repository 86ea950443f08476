"""Make programs find anyzero where they look for DeepSpeed, without touching an installed one."""

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from anyzero.compat.importer import VERSION
from anyzero.errors import AnyzeroError

_FOLDER = Path(__file__).with_name("drop_in")


def environment_for_commands(environment: Mapping[str, str]) -> dict[str, str]:
    def first(folder: str, rest: str | None) -> str:
        return os.pathsep.join(filter(None, [str(_FOLDER / folder), rest]))

    return {
        **environment,
        "ANYZERO_PYTHON": sys.executable,
        "PATH": first("bin", environment.get("PATH", os.defpath)),
        "PYTHONPATH": first("site", environment.get("PYTHONPATH")),
    }


def stand_in_here() -> None:
    """The same for this process alone."""
    if "deepspeed" not in sys.modules:
        sys.path.insert(0, str(_FOLDER / "site"))
    if getattr(import_module("deepspeed"), "__version__", None) != VERSION:
        raise AnyzeroError(
            "DeepSpeed itself is already imported, so it would do the training. "
            "Start the program with `anyzero as-deepspeed` in front of its command."
        )
