"""A model, on paper, of a step's time on 8 to 1,024 devices. traffic.py checks its bytes.

Collectives are rings. They overlap compute, so the slower of the two sets the time. The first
gather, the last reduction and the optimizer come on top. So does all of the agreement, as if the
host never ran ahead of the device.
"""

import argparse
from typing import NamedTuple

ASSUMPTIONS = {
    "parameters": 7e9,
    "units": 34,
    "tokens": 8192,  # on each device
    "flops": 400e12,
    "memory_bandwidth": 2.5e12,
    "per_host": 8,
    "link_bandwidth": 300e9,  # of a device, within its host
    "host_bandwidth": 25e9,  # of a host's network, which its devices share
    "hop_seconds": 10e-6,
    "tcp_seconds": 100e-6,  # a message between hosts
    # As agreement.py measures them.
    "scheduled_us": 8.0,
    "agreement_us": 251.0,
    "relay_us": 1407.0,
    "board_us": 3284.0,
}


class Ring(NamedTuple):
    """One pass around `ranks` ranks that lie `stride` apart, with that share of the model."""

    ranks: int
    stride: int = 1
    share: float = 1.0

    @property
    def sent(self) -> float:
        """By each rank, in models."""
        return self.share * (self.ranks - 1) / self.ranks


def rings_of(stage: int, ranks: int, group: int) -> list[Ring]:
    """A step's, without accumulation."""
    if stage < 3:
        return [Ring(ranks)] * 2  # gradients, then weights; or an all-reduce's two halves
    between_groups = Ring(ranks // group, stride=group, share=1 / group)
    # Forward, backward and gradients in the group. Gradients and new weights between the groups.
    return [Ring(group)] * 3 + [between_groups] * 2


def step_seconds(devices: int, group: int, agrees: bool, given: argparse.Namespace) -> float:
    def seconds(ring: Ring) -> float:
        is_local = ring.ranks * ring.stride <= given.per_host
        bandwidth = given.link_bandwidth if is_local else given.host_bandwidth / ring.stride
        latency = given.units * (ring.ranks - 1) * given.hop_seconds
        return float(2 * given.parameters * ring.sent / bandwidth + latency)

    *overlapped, after_step = map(seconds, rings_of(3, devices, group))
    control = agreement_seconds(devices, group, given) if agrees else 0
    ends = (overlapped[0] + sum(overlapped[2:])) / given.units
    optimizer = 28 * given.parameters / devices / given.memory_bandwidth
    exposed = ends + optimizer + after_step + control
    return float(max(compute_seconds(given), sum(overlapped)) + exposed)


def agreement_seconds(devices: int, group: int, given: argparse.Namespace) -> float:
    """Forward, backward, its end, and two meetings for each exchange of the step."""
    agreements = 5 if group == devices else 7
    servers_us = given.relay_us * min(devices, 32) / 32 + given.board_us * devices / 1024
    hops = 0 if devices <= given.per_host else 2 if devices <= 32 else 4
    one = (given.agreement_us + servers_us) / 1e6 + hops * given.tcp_seconds
    return float(agreements * one + 3 * given.units * given.scheduled_us / 1e6)


def compute_seconds(given: argparse.Namespace) -> float:
    return float(6 * given.parameters * given.tokens / given.flops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ASSUMPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    given = parser.parse_args()
    print(
        f"Seconds for a step at stage 3 in bf16. Compute alone is {compute_seconds(given):.2f}.\n"
    )
    print(
        "| Devices | Defaults | Groups of one host | No agreement | Both |\n|--:|--:|--:|--:|--:|"
    )
    for devices in (8, 16, 64, 256, 1024):
        groups = (devices, min(devices, given.per_host))
        times = (
            step_seconds(devices, k, agrees, given) for agrees in (True, False) for k in groups
        )
        print(f"| {devices:,} | {' | '.join(f'{each:.2f}' for each in times)} |")


if __name__ == "__main__":
    main()
