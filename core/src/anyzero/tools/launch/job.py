"""What every host is told about a job."""

from dataclasses import dataclass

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
