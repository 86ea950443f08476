"""Ports for a program that a test starts, which binds one some seconds later."""

import os
import random
import socket
from contextlib import suppress
from itertools import cycle

# Meanwhile the system may give any port of its own range, from 32768, to another test's socket.
# So these lie below that range, and each of pytest's workers has its own.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = cycle(random.Random(os.getpid()).sample(range(20_000 + _WORKER, 29_000, 64), 128))


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as probe:
            return probe.getsockname()[1]
