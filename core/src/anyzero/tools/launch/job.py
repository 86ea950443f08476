"""What every host is told about a job."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice

LOOPBACK = "127.0.0.1"
MAX_SLOTS = 1024
MAX_HOSTS = 16_384
MAX_RANKS = 262_144
POLL_SECONDS = 0.1
GRACE_SECONDS = 30  # between asking workers to stop and killing them
STOP_SECONDS = GRACE_SECONDS + 15
ARRIVAL_SECONDS = 600
SAVE_TIMEOUT = 300
HOST_TIMEOUT = 120
ELASTIC_HOST_TIMEOUT = 15
ELASTIC_RESTARTS = 3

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
    elastic_sizes: list[int] = field(default_factory=list)
    """The numbers of hosts on which the job may run. With none, its hosts are fixed."""
    host_timeout: float = HOST_TIMEOUT
    save_timeout: float = SAVE_TIMEOUT
    hang_timeout: float = 0
    """0 if no rank is watched."""

    @property
    def is_elastic(self) -> bool:
        return bool(self.elastic_sizes)

    @property
    def runs_python(self) -> bool:
        """Otherwise the program is the user's own, and may be a shell script."""
        return len(self.program) > 1

    @property
    def sizes(self) -> list[int]:
        return self.elastic_sizes or [len(self.hosts)]

    @property
    def meeting_place(self) -> str:
        return f"{self.master_addr}, port {self.master_port}"

    @property
    def most_ranks(self) -> int:
        return sum(map(len, self.hosts.values()))

    def ranks_on(self, node: int) -> int:
        return len(self.hosts[self.name_of(node)])

    def name_of(self, node: int) -> str:
        return list(self.hosts)[node]


def name_hosts(hosts: Collection[str], most: int = 8) -> str:
    """The first few, for a message."""
    rest = f" and {len(hosts) - most:,} more" if len(hosts) > most else ""
    return ", ".join(islice(hosts, most)) + rest
