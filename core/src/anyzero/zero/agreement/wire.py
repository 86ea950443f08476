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
from contextlib import suppress
from typing import Any, NamedTuple

_LENGTH = struct.Struct("!I")
_LONGEST_MESSAGE = 1 << 20
_GREETING_SECONDS = 30

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Introduction(NamedTuple):
    """Where a rank listens, and what a caller must say to be let in."""

    host: str
    port: int
    token: str


class Connection:
    """One end of a socket between two ranks. Any call raises OSError once the other has gone."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connected
        self._poll = select.poll()
        self._poll.register(connected, select.POLLIN)
        _sockets.add(connected)

    @staticmethod
    def to(peer: Introduction, greeting: Any, timeout: float) -> "Connection":
        connection = Connection(socket.create_connection(peer[:2], _GREETING_SECONDS))
        connection.send([peer.token, greeting])
        connection.receive()
        connection.set_timeout(timeout)
        return connection

    def set_timeout(self, seconds: float | None) -> None:
        self._socket.settimeout(seconds)

    def send(self, message: Any) -> None:
        text = json.dumps(message).encode()
        self._socket.sendall(_LENGTH.pack(len(text)) + text)

    def has_message(self, within_seconds: float) -> bool:
        return bool(self._poll.poll(1000 * within_seconds))

    def receive(self) -> Any:
        self.receive_bytes(header := bytearray(_LENGTH.size))
        if (length := _LENGTH.unpack(header)[0]) > _LONGEST_MESSAGE:
            raise ConnectionError("the message is too long to be a rank's")
        self.receive_bytes(text := bytearray(length))
        return json.loads(text)

    def send_bytes(self, data: memoryview) -> None:
        self._socket.sendall(data)

    def receive_bytes(self, into: bytearray | memoryview) -> None:
        rest = memoryview(into)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionError("the other end has closed")
            rest = rest[count:]

    def close(self) -> None:
        _close(self._socket)


class Listener:
    """A rank's port. It calls `serve(greeting, connection)`, in a new thread, for each caller."""

    def __init__(self, host: str, serve: Callable[[Any, Connection], None]) -> None:
        family, *_ = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        self._socket = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self._serve = serve
        self.introduction = Introduction(host, self._socket.getsockname()[1], secrets.token_hex())
        _sockets.add(self._socket)
        _in_background(self._accept)

    def close(self) -> None:
        _close(self._socket)

    def _accept(self) -> None:
        while self._socket.fileno() >= 0:
            try:
                _in_background(self._admit, self._socket.accept()[0])
            except OSError:  # it was closed, a caller gave up, or descriptors ran short
                time.sleep(0.1)

    def _admit(self, caller: socket.socket) -> None:
        # A caller that is no rank, such as a port scanner, may send anything.
        with caller, suppress(OSError, TypeError, ValueError):
            connection = Connection(caller)
            connection.set_timeout(_GREETING_SECONDS)
            token, greeting = connection.receive()
            if secrets.compare_digest(token, self.introduction.token):
                connection.set_timeout(None)
                connection.send("welcome")
                self._serve(greeting, connection)


def _in_background(function: Callable[..., None], *arguments: object) -> None:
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
