"""A step's time on 8 to 1,024 devices, on paper, with and without the ranks' agreement.

The cluster and ZeRO's collectives are modelled as in `anyzero plan`, and traffic.py checks their
bytes. All of the agreement comes on top, as if the host never ran ahead of the device.
"""

import argparse
from dataclasses import asdict

from anyzero.tools.plan.cluster import Cluster, Group
from anyzero.tools.plan.traffic import Payload, Traffic, rings_of

FIGURES = asdict(Cluster(ranks=1))
del FIGURES["ranks"], FIGURES["launch_latency"]
ASSUMPTIONS = {
    "parameters": 7e9,
    "units": 34,
    "tokens": 8192,  # on each device
    **FIGURES,
    "tcp_seconds": 100e-6,  # a control message between hosts
    # As agreement.py measures them.
    "scheduled_us": 8.0,
    "agreement_us": 251.0,
    "relay_us": 1407.0,
    "board_us": 3284.0,
}


def step_seconds(devices: int, group: int, agrees: bool, given: argparse.Namespace) -> float:
    cluster = Cluster(ranks=devices, **{name: getattr(given, name) for name in FIGURES})
    nbytes, compute = 2 * given.parameters, compute_seconds(given)
    payload = Payload(nbytes, nbytes, nbytes, calls=given.units)
    traffic = Traffic.of(cluster, rings_of(3, Group(devices), group), payload)
    waits = sum(traffic.waits(forward=compute / 3, backward=2 * compute / 3)) + traffic.after_step
    optimizer = 28 * given.parameters / devices / cluster.memory_bandwidth
    control = agreement_seconds(devices, group, given) if agrees else 0
    return float(compute + waits + optimizer + control)


def agreement_seconds(devices: int, group: int, given: argparse.Namespace) -> float:
    """Forward, backward, its end, and two meetings for each exchange of the step."""
    agreements = 5 if group == devices else 7
    servers_us = given.relay_us * min(devices, 32) / 32 + given.board_us * devices / 1024
    hops = 0 if devices <= given.ranks_per_host else 2 if devices <= 32 else 4
    one = (given.agreement_us + servers_us) / 1e6 + hops * given.tcp_seconds
    return float(agreements * one + 3 * given.units * given.scheduled_us / 1e6)


def compute_seconds(given: argparse.Namespace) -> float:
    return float(6 * given.parameters * given.tokens / given.device_speed)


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
        groups = (devices, min(devices, given.ranks_per_host))
        times = (
            step_seconds(devices, k, agrees, given) for agrees in (True, False) for k in groups
        )
        print(f"| {devices:,} | {' | '.join(f'{each:.2f}' for each in times)} |")


if __name__ == "__main__":
    main()
