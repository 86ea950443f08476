"""Carry tensors between the ranks of a pipeline.

Their shapes go ahead over a socket between the hosts, so they may differ each time, and no device
is waited for to learn them. Their values go by the backend's library, beside compute.
"""

import ctypes
import math
import queue
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from anyzero.errors import CommunicationError
from anyzero.hal.collectives import Handle
from anyzero.hal.collectives.interface import collective_timeout
from anyzero.hal.host import this_host
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.mesh import RankGroup
from anyzero.mesh.stopwatch import Stopwatch
from anyzero.parallel.communication import Communicator
from anyzero.parallel.pipeline.stage import Tensors
from anyzero.zero.agreement.joining import own_address
from anyzero.zero.agreement.wire import Connection, Introduction, Listener
from anyzero.zero.streams import CommStream
from anyzero.zero.transport import Transport

_SENDS_IN_FLIGHT = 2  # to each rank; a send keeps its tensors until it has been waited for
_CHECK_SECONDS = 0.1
_CONNECT_SECONDS = 30.0


class Message(NamedTuple):
    """Tensors that this rank is to send to another rank of its pipeline, or to receive from it."""

    key: Hashable
    peer: int
    is_incoming: bool


class PeerStoppedError(Exception):
    """Another rank has said that it will send nothing more in this batch."""


@dataclass
class _Parcel:
    """A message whose description has come. It has an entry for each tensor."""

    header: list[Any]
    tensors: list[torch.Tensor | None]
    handle: Handle | None = None


class Links:
    """This rank's connections to the others of its pipeline. Making them is collective."""

    def __init__(self, transport: Transport, ranks: RankGroup, peers: Collection[int]) -> None:
        """`peers` are those that it both sends to and receives from."""
        self._transport, self._ranks = transport, ranks
        self._carrier = _Carrier(transport, ranks)
        self._inboxes = {peer: queue.SimpleQueue[Any]() for peer in peers}
        listen = partial(_listen, self._inboxes, self._carrier)
        self._connections = _connect(transport.coordinator, ranks, peers, listen)
        self.close = weakref.finalize(self, _close, list(self._connections.values()))
        self.close.atexit = False
        self.is_torn = False
        """Whether a send was cut short, so that later messages might be taken for its rest."""

    def begin(self, messages: Iterable[Message], check: Callable[[], None]) -> None:
        """Expect a batch's messages, in an order that all ranks share. Long waits `check`."""
        self._due, self._check = {message.key: message for message in messages}, check
        self._accepted: dict[Hashable, _Parcel] = {}
        self._sends = defaultdict[int, deque[tuple[Handle, Tensors]]](deque)

    def send(self, key: Hashable, tensors: Tensors) -> None:
        """It returns at once. Leave the tensors as they are."""
        message = self._due[key]
        self._accept_those_before(message)
        header = [None if t is None else self._carrier.describe(t) for t in tensors]
        values = [_bytes_of(tensor) for tensor in tensors if tensor is not None]
        is_apart = [entry[-1] for entry in header if entry]
        by_library = [v for v, apart in zip(values, is_apart, strict=True) if apart]
        self.is_torn = True
        sends = self._sends[message.peer]
        sends.append((self._carrier.send(by_library, message.peer), by_library))
        with suppress(OSError):  # the next wait for that rank says that it has gone
            self._connections[message.peer].send(header)
            for data in (v for v, apart in zip(values, is_apart, strict=True) if not apart):
                raw = ctypes.string_at(data.data_ptr(), data.nbytes)
                self._connections[message.peer].send_bytes(memoryview(raw))
        del self._due[key]
        self.is_torn = False
        if len(sends) > _SENDS_IN_FLIGHT:
            with self._transport.waiting("wait for a send between stages"):
                sends[0][0].wait()
            sends.popleft()

    def receive(self, key: Hashable) -> Tensors:
        """Each is a new leaf, which requires a gradient if the sender's did."""
        with self._transport.waiting("wait for another stage"):
            if message := self._due.get(key):
                self._accept_those_before(message)
                self._accept(message)
            parcel = self._accepted[key]
            assert parcel.handle is not None
            parcel.handle.wait()
        del self._accepted[key]
        pairs = zip(parcel.tensors, parcel.header, strict=True)
        return [None if t is None else t.requires_grad_(entry[2]) for t, entry in pairs]

    def look_ahead(self) -> None:
        """Start the receives that are next, if their shapes are known, to overlap what follows."""
        for message in list(self._due.values())[: len(self._inboxes) + 1]:
            if not message.is_incoming or self._inboxes[message.peer].empty():
                return
            self._accept(message)

    def finish(self) -> None:
        """End the batch. If it was cut short, tell the peers, and take in what they have sent."""
        unsent = [message for message in self._due.values() if not message.is_incoming]
        for peer in {message.peer for message in unsent}:
            with suppress(OSError):
                self._connections[peer].send(None)
        for message in unsent:
            del self._due[message.key]
        while self._due:
            with suppress(PeerStoppedError):
                self._accept(next(iter(self._due.values())))
        with self._transport.waiting("wait for a send between stages"):
            handles = [parcel.handle for parcel in self._accepted.values()]
            for handle in (*handles, *(sent[0] for own in self._sends.values() for sent in own)):
                assert handle is not None
                handle.wait()
        self._accepted.clear()
        self._sends.clear()

    def _accept_those_before(self, message: Message) -> None:
        """A device's library may do one message at a time, so there all keep to the one order."""
        earlier = []
        for other in self._due.values():
            if other is message:
                break
            is_same_way = message.is_incoming and other.peer == message.peer
            if other.is_incoming and (is_same_way or not self._carrier.is_on_host):
                earlier.append(other)
        for other in earlier:
            self._accept(other)

    def _accept(self, message: Message) -> None:
        """Wait for the sender's description, and have the values be on their way."""
        if (parcel := self._next_from(message.peer)) is None:
            due = self._due.items()
            self._due = {k: m for k, m in due if not (m.is_incoming and m.peer == message.peer)}
            raise PeerStoppedError
        if parcel.handle is None:
            self._carrier.receive(parcel, message.peer)
        self._accepted[message.key] = parcel
        del self._due[message.key]

    def _next_from(self, peer: int) -> _Parcel | None:
        inbox, rank, waited = self._inboxes[peer], self._ranks.members[peer], Stopwatch()
        while waited.seconds() < (timeout := collective_timeout().total_seconds()):
            try:
                item: _Parcel | Exception | None = inbox.get(timeout=_CHECK_SECONDS)
            except queue.Empty:
                self._check()
                continue
            if not isinstance(item, Exception):
                return item
            inbox.put(item)
            raise CommunicationError(
                f"Rank {rank} died or left while rank {self._transport.mesh.rank} waited for its "
                f"stage ({item}). Its output has the cause."
            ) from item
        raise CommunicationError(f"The stage of rank {rank} has sent nothing for {timeout:g} s.")


class _Carrier:
    """What moves the values of tensors, on a stream of its own."""

    def __init__(self, transport: Transport, ranks: RankGroup) -> None:
        communicator, self._device = Communicator(ranks), transport.device
        self._start = partial(
            communicator.collectives.send_and_receive, group=communicator.process_group
        )
        self._stream = CommStream(transport.accelerator, self._device, "stages", _unwatched)
        self.is_on_host = self._device.type == "cpu"

    def describe(self, tensor: torch.Tensor) -> list[Any]:
        """Its dtype, its shape, whether it requires a gradient, and whether it goes this way."""
        name, is_apart = (
            str(tensor.dtype).removeprefix("torch."),
            self.is_on_host or not tensor.is_cpu,
        )
        return [name, list(tensor.shape), tensor.requires_grad, is_apart]

    def send(self, values: list[torch.Tensor], peer: int) -> Handle:
        return self._stream.start("send", partial(self._start, [(v, peer) for v in values], []))

    def receive(self, parcel: _Parcel, peer: int) -> None:
        places = []
        for index, entry in enumerate(parcel.header):
            if entry and entry[-1]:
                tensor = torch.empty(entry[1], dtype=getattr(torch, entry[0]), device=self._device)
                parcel.tensors[index] = tensor
                places.append((_bytes_of(tensor), peer))
        parcel.handle = self._stream.start("receive", partial(self._start, [], places))


def _connect(
    coordinator: Coordinator,
    ranks: RankGroup,
    peers: Collection[int],
    listen: Callable[[int, Connection], None],
) -> dict[int, Connection]:
    """A connection to each peer, for sending. The port closes again before it returns."""
    if ranks.size == 1:
        return {}
    networks = coordinator.exchange(this_host().network)
    with ExitStack() as open_port:
        with coordinator.failing_together():
            listener = Listener(own_address(networks), listen)
            open_port.callback(listener.close)
        everyone, connections = coordinator.exchange(listener.introduction), {}
        with coordinator.failing_together():
            for peer in peers:
                where = Introduction(*everyone[ranks.members[peer]])
                try:
                    connections[peer] = Connection.to(where, ranks.rank, _CONNECT_SECONDS)
                except OSError as error:
                    raise CommunicationError(
                        f"Rank {ranks.members[peer]} is out of reach at {where.host}: {error}. "
                        "Set GLOO_SOCKET_IFNAME to the network interface that joins the hosts."
                    ) from error
    return connections


def _listen(
    inboxes: dict[int, "queue.SimpleQueue[Any]"], carrier: _Carrier, peer: int, line: Connection
) -> None:
    """Read a peer's descriptions as they come, in a thread, until that peer hangs up."""
    try:
        while True:
            inboxes[peer].put(_read_parcel(line, carrier, peer))
    except Exception as error:
        inboxes[peer].put(error)


def _read_parcel(line: Connection, carrier: _Carrier, peer: int) -> _Parcel | None:
    if (header := line.receive()) is None:
        return None
    parcel = _Parcel(header, [None] * len(header))
    for index, entry in enumerate(header):
        if entry and not entry[-1]:
            dtype, shape = getattr(torch, entry[0]), entry[1]
            line.receive_bytes(raw := bytearray(math.prod(shape) * dtype.itemsize))
            values = torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)
            parcel.tensors[index] = values.view(shape).clone()
    if carrier.is_on_host:  # gloo sends only once the receive is there, and compute may be long
        carrier.receive(parcel, peer)
    return parcel


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    return values.as_strided([values.numel()], [1]).view(torch.uint8)


def _unwatched(name: str) -> nullcontext[None]:
    return nullcontext()


def _close(connections: Iterable[Connection]) -> None:
    for connection in connections:
        connection.close()
