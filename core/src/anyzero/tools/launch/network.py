"""Where a job listens, and through which interface its ranks talk."""

import ipaddress
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from anyzero.errors import LaunchError
from anyzero.hal.host import address_towards, this_host
from anyzero.mesh.store_server import listen, serve_at, turn_away_strays
from anyzero.tools.launch.job import LOOPBACK, POLL_SECONDS

STORE_TIMEOUT = timedelta(minutes=2)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def is_this_host(host: str) -> bool:
    """By its name, with or without a user and a domain."""
    name = host.rpartition("@")[2].lower()
    own = this_host().name.lower()
    return is_loopback(name) or name.partition(".")[0] == own.partition(".")[0]


def serve_store(address: str, port: int) -> Any:
    """On loopback alone if that is the address, and otherwise on every interface."""
    settings: dict[str, Any] = {"timeout": STORE_TIMEOUT, "wait_for_workers": False}
    try:
        listener = listen(address if is_loopback(address) else "", port)
    except OSError as error:
        raise LaunchError(
            f"Cannot listen on port {port} of {this_host().name}: {error.strerror}. "
            "If another job has it, choose a different one with --master_port."
        ) from None
    if is_loopback(address):
        store = serve_at(listener, address, **settings)
    else:
        listener.close()  # it was for a clearer error than torch's, whose own also serves IPv6
        store = dist.TCPStore(LOOPBACK, port, is_master=True, **settings)  # type: ignore[attr-defined]
    turn_away_strays(store.port, POLL_SECONDS)
    return store


def accepts_connections(address: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((address, port), timeout=5):
        return True
    return False


def interface_variables(master_addr: str) -> dict[str, str]:
    """Left alone, gloo listens at whatever the host's name resolves to, which is often wrong."""
    with suppress(OSError):
        own = address_towards(master_addr)
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == own for address in addresses):
                if is_loopback(master_addr):
                    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
                # Debian resolves a host's own name to loopback, where no other host can reach it.
                return {} if is_loopback(own) else {"GLOO_SOCKET_IFNAME": name}
    return {}
