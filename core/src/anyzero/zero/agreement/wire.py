"""Sockets between the ranks' hosts. They carry JSON and raw bytes, and never touch a device."""

import json
import os
import secrets
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyzero.mesh.stopwatch import Stopwatch

_LENGTH = struct.Struct("!I")
_LONGEST_MESSAGE = 1 << 20
_LONGEST_GREETING = 256
_GREETING_SECONDS = 30
_MOST_STRANGERS = 16
_ATTEMPTS = 5
_SLICE_SECONDS = 0.25

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Introduction(NamedTuple):
    """Where a rank listens, and what a caller must say to be let in."""

    host: str
    port: int
    token: str


class Connection:
    """One end of a socket between two ranks.

    Any call raises OSError if the other end has gone, sends nonsense or stalls past the timeout.
    """

    def __init__(self, connected: socket.socket, timeout: float | None = None) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connected
        self._poll = select.poll()
        self._poll.register(connected, select.POLLIN)
        self.set_timeout(timeout)
        _sockets.add(connected)

    @staticmethod
    def to(peer: Introduction, greeting: Any, timeout: float) -> "Connection":
        for _ in range(_ATTEMPTS):  # a listener that strangers crowd may hang up on a rank too
            connected = socket.create_connection(peer[:2], min(timeout, _GREETING_SECONDS))
            with suppress(ConnectionError), ExitStack() as unless_welcome:
                connection = Connection(unless_welcome.enter_context(connected), timeout)
                connection.send([peer.token, greeting])
                connection.receive()
                unless_welcome.pop_all()
                return connection
        raise ConnectionError("the other end has closed")

    def set_timeout(self, seconds: float | None) -> None:
        """It is waited out in slices, so that time for which the job is suspended counts little."""
        self._timeout = seconds
        self._socket.settimeout(None if seconds is None else _SLICE_SECONDS)

    def send(self, message: Any) -> None:
        text = json.dumps(message).encode()
        self.send_bytes(memoryview(_LENGTH.pack(len(text)) + text))

    def has_message(self, within_seconds: float) -> bool:
        return bool(self._poll.poll(1000 * within_seconds))

    def has_room(self) -> bool:
        """Whether a short message can be sent without waiting for the other end to read."""
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT)
        return bool(poll.poll(0))

    def receive(self) -> Any:
        self.receive_bytes(header := bytearray(_LENGTH.size))
        if (length := _LENGTH.unpack(header)[0]) > _LONGEST_MESSAGE:
            raise ConnectionError("the message is too long to be a rank's")
        self.receive_bytes(text := bytearray(length))
        return _decode(text)

    def send_bytes(self, data: memoryview) -> None:
        self._move(self._socket.send, data)

    def receive_bytes(self, into: bytearray | memoryview) -> None:
        self._move(self._socket.recv_into, memoryview(into))

    def close(self) -> None:
        _close(self._socket)

    def _move(self, move_some: Callable[[memoryview], int], rest: memoryview) -> None:
        stalled = 0.0
        while rest:
            try:
                count = move_some(rest)
            except TimeoutError as error:
                stalled += _SLICE_SECONDS
                if error.errno or stalled >= (self._timeout or 0):  # the kernel's own is final
                    raise
                continue
            if not count:
                raise ConnectionError("the other end has closed")
            rest, stalled = rest[count:], 0.0


@dataclass
class _Stranger:
    """A caller that has yet to give the token. It may be no rank, but a port scanner."""

    caller: socket.socket
    since: float
    said: bytes = b""

    def read_greeting(self) -> bytes | None:
        """`None` until all of it has come."""
        try:
            more = self.caller.recv(_LONGEST_GREETING)
        except BlockingIOError:
            return None
        self.said += more
        header, text = self.said[: _LENGTH.size], self.said[_LENGTH.size :]
        length = int.from_bytes(header, "big")
        if not more or length > _LONGEST_GREETING:
            raise ConnectionError("the caller is no rank")
        is_complete = len(self.said) >= _LENGTH.size + length
        return text if is_complete else None


class Listener:
    """A rank's port. It calls `serve(greeting, connection)`, in a new thread, for each rank.

    Until a caller gives the token it has no thread, and only the latest few such are kept.
    """

    def __init__(self, host: str, serve: Callable[[Any, Connection], None]) -> None:
        family, *_ = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        self._socket = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._socket.setblocking(False)
        self._serve = serve
        self._strangers: list[_Stranger] = []
        self._clock = Stopwatch()
        self.introduction = Introduction(host, self._socket.getsockname()[1], secrets.token_hex())
        _sockets.add(self._socket)
        in_background(self._listen)

    def close(self) -> None:
        _close(self._socket)

    def _listen(self) -> None:
        while (descriptor := self._socket.fileno()) >= 0:
            poll = select.poll()
            for each in (descriptor, *(stranger.caller.fileno() for stranger in self._strangers)):
                poll.register(each, select.POLLIN)
            poll.poll(1000 * _SLICE_SECONDS if self._strangers else None)
            self._accept()
            self._strangers = [each for each in self._strangers if self._goes_on_waiting(each)]
            if len(self._strangers) > _MOST_STRANGERS:
                _close(self._strangers.pop(0).caller)
        for stranger in self._strangers:
            _close(stranger.caller)

    def _accept(self) -> None:
        try:
            caller, _ = self._socket.accept()
        except BlockingIOError:
            return
        except OSError:  # it was closed, a caller gave up, or descriptors ran short
            time.sleep(0.1)
            return
        _sockets.add(caller)
        caller.setblocking(False)
        self._strangers.append(_Stranger(caller, self._clock.seconds()))

    def _goes_on_waiting(self, stranger: _Stranger) -> bool:
        """If not, it has been let in or hung up on."""
        with suppress(OSError):
            text = stranger.read_greeting()
            if text is None and self._clock.seconds() - stranger.since < _GREETING_SECONDS:
                return True
            match _decode(text or b""):
                case [str(token), greeting] if self._is_token(token):
                    in_background(self._admit, stranger.caller, greeting)
                    return False
        _close(stranger.caller)
        return False

    def _is_token(self, text: str) -> bool:
        return text.isascii() and secrets.compare_digest(text, self.introduction.token)

    def _admit(self, caller: socket.socket, greeting: Any) -> None:
        with caller, suppress(OSError):
            connection = Connection(caller)
            connection.send("welcome")
            self._serve(greeting, connection)


def _decode(text: bytes | bytearray) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ConnectionError("the message is not a rank's") from None


def in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, name="anyzero-wire", daemon=True).start()


def _close(ours: socket.socket) -> None:
    with suppress(OSError):
        ours.shutdown(socket.SHUT_RDWR)  # which, unlike close, wakes a thread that waits on it
    ours.close()


def _close_in_child() -> None:
    """A data loader's workers would otherwise keep a dead rank's connections open."""
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)
