"""A cluster's speeds, and a model of how long it takes to compute and to send."""

from dataclasses import dataclass
from typing import NamedTuple


class Group(NamedTuple):
    """The ranks of one collective. All the other groups of that shape run theirs with it."""

    size: int
    stride: int = 1
    """How far apart its ranks are."""


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """The figures that times are estimated from, in seconds, bytes and floating-point operations.

    The defaults are round numbers for hosts of eight datacentre GPUs.
    """

    ranks: int
    ranks_per_host: int = 8
    device_speed: float = 400e12
    """What a rank reaches in large matrix products."""
    memory_bandwidth: float = 2.5e12
    launch_latency: float = 10e-6
    """What the host takes to start one operation."""
    link_bandwidth: float = 300e9
    """From a rank to the others on its host."""
    link_latency: float = 2e-6
    network_bandwidth: float = 25e9
    """From a host to the other hosts. Its ranks share it."""
    network_latency: float = 10e-6
    host_bandwidth: float = 20e9
    """Between a device and its host's memory."""
    disk_bandwidth: float = 3e9
    """Of a host's disk, for reads and writes in equal parts. Its ranks share it."""

    def spans_hosts(self, group: Group) -> bool:
        """Whether any group of that shape has ranks on several hosts."""
        fills_hosts_evenly = self.ranks_per_host % (group.size * group.stride) == 0
        return group.size > 1 and self.ranks > self.ranks_per_host and not fills_hosts_evenly

    def ring_seconds(self, group: Group, nbytes: float, calls: float = 1) -> float:
        """For all-gathers or reduce-scatters of that many whole bytes. An all-reduce is two."""
        bandwidth, hop = self.link_bandwidth, self.link_latency
        if self.spans_hosts(group):
            # A ring leaves each host once, but a host has a part in as many rings as the stride.
            bandwidth = min(bandwidth, self._network_share(group.stride))
            hop += (self.network_latency - hop) / self._on_one_host(group)
        return (group.size - 1) * (nbytes / group.size / bandwidth + calls * hop)

    def all_to_all_seconds(self, group: Group, nbytes: float, calls: float = 1) -> float:
        """For calls in which each rank deals out that many bytes in all, in equal parts."""
        if group.size == 1:
            return 0
        part, near = nbytes / group.size, self._on_one_host(group)
        within = (near - 1) * part / self.link_bandwidth + calls * self.link_latency
        if near == group.size:
            return within
        between = (group.size - near) * part / self._network_share(self.ranks_per_host)
        return max(within, between + calls * self.network_latency)

    def send_seconds(self, group: Group, nbytes: float) -> float:
        """From a rank to the next one in its group, where those two are farthest apart."""
        if self.spans_hosts(group):
            return nbytes / self._network_share(group.stride) + self.network_latency
        return nbytes / self.link_bandwidth + self.link_latency

    def _network_share(self, senders: int) -> float:
        return self.network_bandwidth / min(senders, self.ranks_per_host)

    def _on_one_host(self, group: Group) -> int:
        """How many of the group's ranks are together."""
        if not self.spans_hosts(group):
            return group.size
        return min(max(1, self.ranks_per_host // group.stride), group.size - 1)
