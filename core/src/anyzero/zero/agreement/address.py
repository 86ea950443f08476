"""The address at which the other ranks can reach this one."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from anyzero.errors import ConfigError

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def network_identity() -> str:
    """The same for processes that share a loopback interface."""
    identity = socket.gethostname()
    with suppress(OSError):  # only Linux has containers that share a name
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()
        identity += str(Path("/proc/self/ns/net").readlink())
    return identity


def address_among(identities: Sequence[str]) -> str:
    if len(set(identities)) == 1:
        return "127.0.0.1"
    if interface := os.environ.get(INTERFACE_VARIABLE, "").split(",")[0]:
        return _address_of(interface)
    source = _source_towards(os.environ.get("MASTER_ADDR") or socket.gethostname())
    if not ipaddress.ip_address(source).is_loopback:
        return source
    # Debian maps a host's own name to loopback, which says nothing of how others reach it.
    raise ConfigError(
        "This job spans hosts, but this host knows itself only by a loopback address. "
        f"Set {INTERFACE_VARIABLE} to the network interface that reaches the others."
    )


def _address_of(interface: str) -> str:
    addresses = psutil.net_if_addrs().get(interface, [])
    for family in (socket.AF_INET, socket.AF_INET6):
        for address in addresses:
            if address.family == family:
                return address.address
    raise ConfigError(f"{INTERFACE_VARIABLE} names {interface!r}, which has no address here.")


def _source_towards(host: str) -> str:
    family, kind, _, _, destination = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # which only looks up the route: nothing is sent
        return str(probe.getsockname()[0])
