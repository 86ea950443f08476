"""Give a transport the agreement of its process group, starting one if there is none."""

import weakref
from typing import Any

from anyzero.errors import CommunicationError
from anyzero.zero.agreement.address import INTERFACE_VARIABLE, address_among, network_identity
from anyzero.zero.agreement.client import Member
from anyzero.zero.agreement.lockstep import Lockstep
from anyzero.zero.agreement.wire import Introduction
from anyzero.zero.consensus import failing_together
from anyzero.zero.transport import Transport

_members = weakref.WeakKeyDictionary[Any, Member]()


def meet_earlier_engines(transport: Transport, call: str) -> None:
    """Before a new transport's first collective: other ranks may still be running a model."""
    if member := _members.get(transport.process_group):
        transport.agreement = member
        transport.meet(call)


def settle_agreement(transport: Transport, ranks_may_diverge: bool) -> None:
    """Collective."""
    group = transport.process_group
    _ = transport.overlaps
    if not ranks_may_diverge or transport.ranks == 1:
        transport.agreement = Lockstep()
        return
    if group not in _members:
        _members[group] = _new_member(transport, group)
    transport.agreement = _members[group]


def _new_member(transport: Transport, group: Any) -> Member:
    identities = transport.exchange(network_identity())
    with failing_together(transport):
        member = Member(transport.rank, transport.ranks, address_among(identities), group)
    everyone = [Introduction(*fields) for fields in transport.exchange(member.introduction)]
    with failing_together(transport):
        try:
            member.join(everyone)
        except OSError as error:
            raise CommunicationError(
                f"Rank 0 is out of reach at {everyone[0].host}, port {everyone[0].port}: {error}. "
                f"Set {INTERFACE_VARIABLE} to the network interface that joins the hosts."
            ) from error
    return member
