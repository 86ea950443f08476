"""Divide a host's cores among its ranks."""

import os
import re
from pathlib import Path

from anyzero.errors import LaunchError

_TOPOLOGY = Path("/sys/devices/system/cpu")

Core = list[int]
"""The logical CPUs of one physical core."""


def divide_cores(ranks: int, core_list: str | None) -> list[list[Core]]:
    """Equal shares of whole cores, so that no two ranks share one and few span two sockets."""
    if not hasattr(os, "sched_getaffinity"):
        raise LaunchError("This system cannot bind a process. Leave out --bind_cores_to_rank.")
    allowed = os.sched_getaffinity(0)
    cpus = _chosen(core_list, allowed) if core_list else allowed
    cores: dict[tuple[int, int], Core] = {}
    for cpu in sorted(cpus):
        cores.setdefault(_place_of(cpu), []).append(cpu)
    if not (share := len(cores) // ranks):
        raise LaunchError(
            f"{ranks} ranks cannot each be bound to one of {len(cores)} core(s). "
            "Start fewer, or leave out --bind_cores_to_rank."
        )
    ordered = [cores[place] for place in sorted(cores)]
    return [ordered[rank * share : (rank + 1) * share] for rank in range(ranks)]


def _chosen(core_list: str, allowed: set[int]) -> set[int]:
    cpus: set[int] = set()
    for part in core_list.split(","):
        ends = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part.strip())
        if not ends or not (span := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise LaunchError(f"--bind_core_list takes the likes of 1,3-5, not {core_list!r}.")
        cpus.update(span)
    if barred := cpus - allowed:
        raise LaunchError(f"--bind_core_list has CPU {min(barred)}, which this job may not use.")
    return cpus


def _place_of(cpu: int) -> tuple[int, int]:
    folder = _TOPOLOGY / f"cpu{cpu}" / "topology"
    try:
        socket = int((folder / "physical_package_id").read_text())
        first_sibling = re.split("[,-]", (folder / "thread_siblings_list").read_text())[0]
    except OSError:  # some containers hide the topology
        return 0, cpu
    return socket, int(first_sibling)
