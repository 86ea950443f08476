"""Serve torch's TCP store, and keep callers that are no part of the job from costing it anything.

torch's server keeps a connection for as long as the caller does, and all that a stranger sends.
"""

import errno
import os
import resource
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anyzero.mesh.stopwatch import Stopwatch

_GREETING_SECONDS = 5.0
_LONGEST_GREETING = 256  # bytes; torch's has ten
_QUEUED_SECONDS = 600
_TRAFFIC = struct.Struct("=120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received, in Linux's tcp_info


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def serve_at(listener: socket.socket, address: str, **settings: Any) -> Any:
    """A store that takes over the socket. torch's own would listen on every interface."""
    return dist.TCPStore(  # type: ignore[attr-defined]
        address,
        listener.getsockname()[1],
        is_master=True,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.8",  # before that, only the older server takes a socket
        **settings,
    )


@contextmanager
def serving_briefly(address: str) -> Iterator[Any]:
    """A store on a new port, which closes at the end. Clients that have connected stay so."""
    listener = listen(address, 0)
    descriptor = listener.fileno()
    store = serve_at(listener, address)
    turn_away_strays(store.port, every_seconds=0.1)
    try:
        yield store
    finally:
        # The server will close that descriptor, so it gets another on which nothing ever arrives.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as idle:
            os.dup2(idle.fileno(), descriptor, inheritable=False)


def turn_away_strays(port: int, every_seconds: float) -> None:
    """While this process serves a store there, hang up on callers that do not greet it."""
    if sys.platform != "linux":
        return
    guard = _PortGuard(port)

    def keep_looking() -> None:
        time.sleep(every_seconds)
        while guard.look():
            time.sleep(every_seconds)

    if guard.look():
        threading.Thread(target=keep_looking, name="anyzero port", daemon=True).start()


class _PortGuard:
    """What finds the stray callers at a store's port, among the sockets of this process.

    The server answers a real client's greeting at once, so a stray is one that it never answers.
    Sockets are remembered by their inodes, since descriptors are used again.
    """

    def __init__(self, port: int) -> None:
        self._port, self._clock = port, Stopwatch()
        self._listener: int | None = None
        self._harmless: set[int] = set()
        self._suspects: dict[int, float] = {}
        """When each caller that has had no answer was first seen."""
        self._kernel_counts_bytes = False
        """Some sandboxes report no traffic at all, and there every client would seem a stray."""

    def look(self) -> bool:
        """Hang up on the strays, and say whether there may be more."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        sockets, now = _open_sockets(limit), self._clock.seconds()
        self._harmless.intersection_update(sockets)
        earlier, self._suspects = self._suspects, {}
        for inode in sockets.keys() - self._harmless:
            with suppress(OSError), _borrowed(sockets[inode]) as caller:
                if self._is_harmless(caller, inode):
                    self._harmless.add(inode)
                    continue
                self._suspects[inode] = earlier.get(inode, now)
                is_stray = (
                    now - self._suspects[inode] > _GREETING_SECONDS
                    or len(self._suspects) > limit // 4
                    or _traffic_of(caller).received > _LONGEST_GREETING
                )
                is_same_socket = os.fstat(caller.fileno()).st_ino == inode
                if is_stray and is_same_socket and self._kernel_counts_bytes:
                    caller.shutdown(socket.SHUT_RDWR)  # and the server then closes it
        return self._listener in sockets or bool(self._suspects and self._kernel_counts_bytes)

    def _is_harmless(self, candidate: socket.socket, inode: int) -> bool:
        is_internet = candidate.family in (socket.AF_INET, socket.AF_INET6)
        if not is_internet or candidate.getsockname()[1] != self._port:
            return True
        if candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            self._listener = inode
            # The kernel then keeps a caller to itself, with no descriptor, until it says something.
            candidate.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, _QUEUED_SECONDS)
            return True
        is_answered = _traffic_of(candidate).sent > 0
        self._kernel_counts_bytes |= is_answered
        return is_answered


class _Traffic(NamedTuple):
    """The bytes that a connection has carried."""

    sent: int
    received: int


def _traffic_of(connection: socket.socket) -> _Traffic:
    report = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TRAFFIC.size)
    return _Traffic(*_TRAFFIC.unpack(report.ljust(_TRAFFIC.size, b"\0")))


def _open_sockets(limit: int) -> dict[int, int]:
    """The descriptor of each of this process's sockets, by its inode."""
    descriptors: Iterable[int]
    try:
        descriptors = map(int, os.listdir("/proc/self/fd"))  # noqa: PTH208
    except OSError as error:  # listing takes a descriptor, and strays may have them all
        descriptors = range(limit if error.errno == errno.EMFILE else 0)
    sockets = {}
    for descriptor in descriptors:
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                sockets[status.st_ino] = descriptor
    return sockets


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Another's socket. Told that it does not block, Python leaves its mode as it is."""
    borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()
