"""What every host is told about a job."""

from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
MAX_SLOTS = 1024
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
