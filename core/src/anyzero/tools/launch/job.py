"""What every host is told about a job."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

LOOPBACK = "127.0.0.1"
MAX_SLOTS = 1024
MAX_HOSTS = 16_384
MAX_RANKS = 262_144
POLL_SECONDS = 0.1
STOP_SECONDS = 45  # torch's agent gives workers 30 between asking them to stop and killing them

Hosts = dict[str, list[int]]
"""Each host's slots, with the hosts in the order of their ranks."""


@dataclass(frozen=True)
class JobSpec:
    """A command, and the hosts that run it."""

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

    def ranks_on(self, node: int) -> int:
        return len(self.hosts[self.name_of(node)])

    def name_of(self, node: int) -> str:
        return list(self.hosts)[node]


def name_hosts(hosts: Collection[str], most: int = 8) -> str:
    """The first few, for a message."""
    rest = f" and {len(hosts) - most:,} more" if len(hosts) > most else ""
    return ", ".join(islice(hosts, most)) + rest
