"""The cores, memory and instructions that this process may use."""

import math
import os
import platform
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _limit("cpu.max") or _limit("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores or 1, math.ceil(quota[0] / quota[1])) if quota else cores or 1


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)


def threads_per_rank() -> int:
    return max(1, allowed_cores() // local_ranks())


def total_memory() -> int:
    limit = _limit("memory.max") or _limit("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limit])


def available_memory() -> int:
    # Page cache is given back on demand, so only anonymous memory counts against a limit.
    held = 0
    with suppress(OSError):
        rows = (line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        held = sum(int(amount) for name, amount in rows if name in ("anon", "shmem"))
    return max(0, min(psutil.virtual_memory().available, total_memory() - held))


def has_bf16_instructions() -> bool:
    if platform.system() != "Linux":
        return False
    features = Path("/proc/cpuinfo").read_text().split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(features)


def _limit(*files: str) -> list[int]:
    """The numbers in a container's control files. None, if they are absent or set no limit."""
    try:
        numbers = [int(word) for file in files for word in (_CGROUP / file).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if min(numbers, default=0) > 0 else []
