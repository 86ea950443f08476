"""A model, on paper, of a step's time on 8 to 1,024 devices. traffic.py checks its bytes.

Collectives are rings. They overlap compute and the board's work, so the slowest of the three
sets the time, and the first gather, the last reduction and the optimizer come on top.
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
    "post_seconds": 150e-6,  # the board's, for each rank: half of what agreement.py times on two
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
    board = agrees * 3 * given.units * devices * given.post_seconds
    ends = (overlapped[0] + sum(overlapped[2:])) / given.units
    optimizer = 28 * given.parameters / devices / given.memory_bandwidth
    return float(
        max(compute_seconds(given), sum(overlapped), board) + ends + optimizer + after_step
    )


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
