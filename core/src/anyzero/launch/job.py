"""What every host is told about a job."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from anyzero._text import printable
from anyzero.errors import LaunchError

LOOPBACK = "127.0.0.1"
GRACE_SECONDS = 30  # between asking workers to stop and killing them
STOP_SECONDS = GRACE_SECONDS + 15

Hosts = dict[str, list[int]]
"""Each host's slots, with the hosts in the order of their ranks."""


@dataclass(frozen=True)
class Job:
    hosts: Hosts
    program: list[str]
    arguments: list[str]
    passes_local_rank: bool
    master_addr: str
    master_port: int
    max_restarts: int
    binds_cores: bool
    core_list: str | None
    log_folder: str | None

    def ranks_of(self, node: int) -> range:
        counts = [len(slots) for slots in self.hosts.values()]
        return range(sum(counts[:node]), sum(counts[: node + 1]))

    def name_of(self, node: int) -> str:
        return list(self.hosts)[node]


def say(message: str) -> None:
    with suppress(OSError):  # the terminal may be gone, and the workers must still be stopped
        sys.stderr.write(f"anyzero launch: {printable(message)}\n")
        sys.stderr.flush()


def meaningful_lines(path: Path, max_megabytes: int) -> list[tuple[str, str]]:
    """The place and the text of each line that is neither blank nor a comment."""
    with path.open("rb") as file:
        content = file.read((max_megabytes << 20) + 1)
    if len(content) > max_megabytes << 20:
        raise LaunchError(f"{path} is over {max_megabytes} MB. Check that it is the right file.")
    try:
        lines = [line.decode("utf-8-sig").strip() for line in content.splitlines()]
    except UnicodeDecodeError:
        raise LaunchError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [
        (f"{path}, line {number}", line)
        for number, line in enumerate(lines, 1)
        if line and not line.startswith("#")
    ]
