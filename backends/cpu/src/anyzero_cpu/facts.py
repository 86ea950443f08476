"""What this backend tells `anyzero report`."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from anyzero_cpu import host, native
from anyzero_cpu.collectives import TRANSPORT_VARIABLE, wants_shared_memory


def processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()


def gather() -> dict[str, str]:
    return {
        "cores allowed": f"{host.allowed_cores()} of {os.cpu_count()}",
        "memory allowed": f"{host.total_memory() / 2**30:.1f} GiB",
        "SIMD path": _simd_path(),
        "bf16 instructions": "yes" if host.has_bf16_instructions() else "no",
        "transport": _transport(),
    }


def _simd_path() -> str:
    try:
        return str(native.kernels().name)
    except ImportError:
        return "none, because the kernels are not usable"


def _transport() -> str:
    if not wants_shared_memory():
        return f"gloo, as {TRANSPORT_VARIABLE} asks"
    try:
        if not hasattr(native.load(), "Channel"):
            return "gloo, because shared memory is built for Linux only"
        os.close(native.load().memfd_create("anyzero-report"))
    except ImportError:
        return "gloo, because the kernels are not usable"
    except OSError as error:
        return f"gloo, because memfd_create failed: {error}"
    return "shared memory within a host (not limited by /dev/shm), gloo between hosts"
