"""The host that this process runs on: its names, its address, its programs and its variables."""

import os
import shutil
import socket
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

__all__ = ["Host", "env_flag", "this_host"]


class Host(NamedTuple):
    """Names for a host. Containers on one machine may share some of them and not others."""

    name: str
    """What it calls itself, and what other hosts may know it by."""
    machine: str
    """The same for processes that have the same disks."""
    network: str
    """The same for processes that share a loopback interface."""
    processes: str
    """The same for processes that can see each other, by process id."""


def this_host() -> Host:
    name, boot, network, processes = socket.gethostname(), "", "", ""
    with suppress(OSError):  # only Linux has these, and only Linux has containers
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = str(Path("/proc/self/ns/net").readlink())
        processes = str(Path("/proc/self/ns/pid").readlink())
    return Host(name, f"{name} {boot}", f"{name} {boot} {network}", f"{boot or name} {processes}")


def address_towards(other: str) -> str:
    """The address of this host's interface that has the route to `other`."""
    family, kind, _, _, destination = socket.getaddrinfo(other, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # which only looks up the route: nothing is sent
        return str(probe.getsockname()[0])


def find_tool(name: str) -> str | None:
    """On the PATH, or where pip puts programs, since an environment need not be activated."""
    return shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))


def env_flag(variable: str) -> bool:
    """Whether an environment variable is switched on, as 1, true, yes or on, in any case."""
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")
