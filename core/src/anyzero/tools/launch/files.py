"""The launcher's two files: the hostfile, and the variables that travel to other hosts."""

import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from anyzero._text import brief
from anyzero.errors import LaunchError
from anyzero.tools.launch.job import MAX_HOSTS, MAX_RANKS, MAX_SLOTS, Hosts
from anyzero.tools.launch.process import say

# MPI's hostfiles may carry further settings, such as max_slots=8.
_ENTRY = re.compile(r"(\S+)\s+slots=([0-9]{1,9})(?:\s+(?!slots=)[\w-]+=\S+)*")
_HOST = re.compile(r"(\w[\w.\\-]*@)?[\w:][\w.:%-]*", re.ASCII)
_LONGEST_HOST = 512  # a domain name has 253 characters, and a user's name may come before it

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"

_PREFIXES = "ANYZERO_ DS_ACCELERATOR GLOO_ MLFLOW MV2 NCCL PYTHON UCX".split()
_ASSIGNMENT = re.compile(r"(?:export\s+)?([^\s=]+)\s*=\s*(.*)")
_QUOTED = re.compile("\"[^\"]*\"|'[^']*'")


def read_hostfile(path: Path) -> Hosts:
    hosts: Hosts = {}
    seen: set[str] = set()
    all_slots = 0
    for place, line in _meaningful_lines(path, max_megabytes=1):
        if not (entry := _ENTRY.fullmatch(line.partition("#")[0].rstrip())):
            raise LaunchError(f"{place}: expected `HOST slots=COUNT`, and found {line[:80]!r}.")
        name, slots = entry[1], int(entry[2])
        if len(name) > _LONGEST_HOST or not _HOST.fullmatch(name):
            raise LaunchError(
                f"{place}: {brief(name)} is not a host name. One has letters, digits, dots and "
                "hyphens, and does not begin with a hyphen."
            )
        if name.lower() in seen:
            raise LaunchError(f"{place}: {name} is listed twice. Keep one line for each host.")
        if slots > MAX_SLOTS:
            raise LaunchError(f"{place}: {name} has {slots} slots, and the most is {MAX_SLOTS}.")
        seen.add(name.lower())
        all_slots += slots
        if len(seen) > MAX_HOSTS or all_slots > MAX_RANKS:
            raise LaunchError(
                f"{place}: a hostfile may have {MAX_HOSTS:,} hosts, with {MAX_RANKS:,} slots in "
                "all. List only this job's."
            )
        hosts[name] = list(range(slots))
    if not hosts:
        raise LaunchError(f"{path} names no host. Give it a line `HOST slots=COUNT` for each.")
    return hosts


def environment_files() -> list[Path]:
    # pathlib raises for a user with no home, or with another's, as containers often have.
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    paths = (folder / DEEPSPEED_ENVIRONMENT_NAME for folder in (home, Path.cwd()))
    return list(filter(os.path.isfile, dict.fromkeys(paths)))


def read_environment_file(path: Path) -> dict[str, str]:
    """A later line wins, because Accelerate appends its variables at every launch."""
    variables = {}
    for place, line in _meaningful_lines(path, max_megabytes=16):
        if "\0" in line or not (assignment := _ASSIGNMENT.fullmatch(line)):
            raise LaunchError(f"{place}: expected NAME=VALUE.")  # the line may hold a secret
        variables[assignment[1]] = assignment[2]
    if quoted := [name for name, value in variables.items() if _QUOTED.fullmatch(value)]:
        say(f"{path}: values are passed as typed, so the quotes are part of {', '.join(quoted)}.")
    return variables


def travelling_variables(backend_prefixes: Iterable[str]) -> dict[str, str]:
    """The variables to send to other hosts, whose shells start without them."""
    prefixes = (*_PREFIXES, *backend_prefixes)
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    for path in environment_files():
        variables |= read_environment_file(path)
    # A file adds to this one, so that a stale copy cannot undo `anyzero as-deepspeed`.
    searched = [os.environ.get("PYTHONPATH", ""), str(Path.cwd()), variables.get("PYTHONPATH", "")]
    folders = filter(None, os.pathsep.join(searched).split(os.pathsep))
    return variables | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(folders))}


def _meaningful_lines(path: Path, max_megabytes: int) -> Iterator[tuple[str, str]]:
    """The place and the text of each line that is neither blank nor a comment."""
    with path.open("rb") as file:
        content = file.read((max_megabytes << 20) + 1)
    if len(content) > max_megabytes << 20:
        raise LaunchError(f"{path} is over {max_megabytes} MB. Check that it is the right file.")
    try:
        lines = io.StringIO(content.decode(), newline=None)
    except UnicodeDecodeError:
        raise LaunchError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    for number, line in enumerate(lines, 1):
        # Files that were joined may have a byte order mark on any line.
        if (text := line.removeprefix("\ufeff").strip()) and not text.startswith("#"):
            yield f"{path}, line {number}", text
