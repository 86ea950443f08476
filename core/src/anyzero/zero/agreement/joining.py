"""Choose a job's agreement, and connect its ranks to a board if it needs one."""

import ipaddress
import os
import socket
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import torch.distributed as dist

from anyzero.errors import CommunicationError, ConfigError
from anyzero.hal.accelerator import get_accelerator
from anyzero.hal.collectives import Group
from anyzero.hal.host import address_towards, this_host
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.mesh import can_make_groups, private_copy
from anyzero.zero.agreement.client import BoardClient
from anyzero.zero.agreement.interface import Agreement, Lockstep, Request, RequestKind
from anyzero.zero.agreement.lifeline import watch_next_rank
from anyzero.zero.agreement.wire import Introduction

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"

# All the engines of a job share one, since a rank that waits on one board cannot serve another.
_clients = weakref.WeakKeyDictionary[Any, BoardClient]()
_watched = weakref.WeakSet[Any]()
"""The groups whose ranks, with no board to tell them, would notice a death."""


def meet_earlier_engines(process_group: Group, call: str) -> None:
    """Wait for ranks that are still running an earlier engine's model, and serve them meanwhile."""
    if client := _clients.get(process_group or dist.group.WORLD):
        client.meet(Request(RequestKind.CALL, call))


def agreement_of(process_group: Group, ranks_may_diverge: bool) -> Agreement:
    """The agreement that a new engine on these ranks is to use. Collective."""
    coordinator, group = Coordinator.of(process_group), process_group or dist.group.WORLD
    if coordinator.size == 1:
        return Lockstep()
    if not ranks_may_diverge:
        if group not in _clients and group not in _watched:
            _watch_other_hosts(coordinator)
            _watched.add(group)
        return Lockstep()
    if group not in _clients:
        # A schedule may have to be served from a second thread.
        has_schedules = get_accelerator().is_thread_safe() and can_make_groups(process_group)
        private_group = private_copy(process_group) if has_schedules else None
        _clients[group] = _connect(coordinator, group, private_group)
    return _clients[group]


def _watch_other_hosts(coordinator: Coordinator) -> None:
    """On its own host, the coordinator sees a death by itself."""
    here = this_host()
    networks, processes = zip(*coordinator.exchange([here.network, here.processes]), strict=True)
    if len(set(processes)) > 1:
        address = None
        with suppress(ConfigError, OSError):
            address = own_address(networks)
        watch_next_rank(coordinator, address)


def _connect(coordinator: Coordinator, group: Any, private_group: Group) -> BoardClient:
    networks = coordinator.exchange(this_host().network)
    with coordinator.failing_together():
        host = own_address(networks)
        client = BoardClient(coordinator.rank, coordinator.size, host, group, private_group)
    everyone = [Introduction(*fields) for fields in coordinator.exchange(client.introduction)]
    with coordinator.failing_together():
        try:
            client.join(everyone)
        except OSError as error:
            raise CommunicationError(
                f"Another rank is out of reach at {error}. "
                f"Set {_INTERFACE_VARIABLE} to the network interface that joins the hosts."
            ) from error
    # The board hears at once of a rank that fails, on any host, and knows what it raised.
    coordinator.set_alarm(partial(client.raise_if_broken, "a wait for the other ranks", 0))
    return client


def own_address(networks: Sequence[str]) -> str:
    """The address at which the other ranks can reach this one."""
    if len(set(networks)) == 1:
        return "127.0.0.1"
    if interface := os.environ.get(_INTERFACE_VARIABLE, "").split(",")[0]:
        return _address_of(interface)
    address = address_towards(os.environ.get("MASTER_ADDR") or this_host().name)
    if not ipaddress.ip_address(address).is_loopback:
        return address
    # Debian maps a host's own name to loopback, which says nothing of how others reach it.
    raise ConfigError(
        "This job spans hosts, but this host knows itself only by a loopback address. "
        f"Set {_INTERFACE_VARIABLE} to the network interface that reaches the others."
    )


def _address_of(interface: str) -> str:
    addresses = psutil.net_if_addrs().get(interface, [])
    for family in (socket.AF_INET, socket.AF_INET6):
        for address in addresses:
            if address.family == family:
                return address.address
    raise ConfigError(f"{_INTERFACE_VARIABLE} names {interface!r}, which has no address here.")
