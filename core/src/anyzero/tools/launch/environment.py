"""The variables that travel to other hosts, whose shells start without them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from anyzero.errors import LaunchError
from anyzero.tools.launch.lines import meaningful_lines
from anyzero.tools.launch.notices import say

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"

_PREFIXES = "ANYZERO_ DS_ACCELERATOR GLOO_ MLFLOW MV2 NCCL PYTHON UCX".split()
_ASSIGNMENT = re.compile(r"(?:export\s+)?([^\s=\0]+)\s*=\s*([^\0]*)")
_QUOTED = re.compile("\"[^\"]*\"|'[^']*'")


def environment_files() -> list[Path]:
    # pathlib raises for a user with no home, or with another's, as containers often have.
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    paths = (folder / DEEPSPEED_ENVIRONMENT_NAME for folder in (home, Path.cwd()))
    return list(filter(os.path.isfile, dict.fromkeys(paths)))


def read_environment_file(path: Path) -> dict[str, str]:
    """A later line wins, because Accelerate appends its variables at every launch."""
    variables = {}
    for place, line in meaningful_lines(path, max_megabytes=16):
        if not (assignment := _ASSIGNMENT.fullmatch(line)):
            raise LaunchError(f"{place}: expected NAME=VALUE.")  # the line may hold a secret
        variables[assignment[1]] = assignment[2]
    if quoted := [name for name, value in variables.items() if _QUOTED.fullmatch(value)]:
        say(f"{path}: values are passed as typed, so the quotes are part of {', '.join(quoted)}.")
    return variables


def travelling_variables(backend_prefixes: Iterable[str]) -> dict[str, str]:
    prefixes = (*_PREFIXES, *backend_prefixes)
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    for path in environment_files():
        variables |= read_environment_file(path)
    # A file adds to this one, so that a stale copy cannot undo `anyzero as-deepspeed`.
    searched = [os.environ.get("PYTHONPATH", ""), str(Path.cwd()), variables.get("PYTHONPATH", "")]
    folders = filter(None, os.pathsep.join(searched).split(os.pathsep))
    return variables | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(folders))}
