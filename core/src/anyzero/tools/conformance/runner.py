"""`run`: hand the work to a new interpreter, so that the caller needs no `__main__` guard."""

import math
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from anyzero._text import printable
from anyzero.errors import AnyzeroError, ConfigError
from anyzero.hal.plugins.failures import python_command
from anyzero.tools.conformance.plan import Request
from anyzero.tools.conformance.results import Result, Results

DEFAULT_TIMEOUT = 120.0

_PROGRAM = "from anyzero.tools.conformance.supervisor import serve; serve({}, {!a})"


def run(
    backend: str | None = None,
    *,
    ranks: int | None = None,
    only: str | Iterable[str] = (),
    bench: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    on_result: Callable[[Result], object] | None = None,
) -> Results:
    """Check a backend: the one named, or else the one that training would select.

    Whatever the backend does, crashing and hanging included, comes back as a failed `Result`.
    `only` takes names of checks, groups or members, and `timeout` is in seconds for each check.
    """
    if ranks is not None and (not isinstance(ranks, int) or ranks < 1):
        raise ConfigError(f"ranks must be a whole number, at least 1, and not {ranks!r}.")
    if not 0 < timeout < math.inf:
        raise ConfigError(f"timeout must be a positive number of seconds, and not {timeout!r}.")
    if backend is not None and not backend.strip():
        raise ConfigError("The backend's name is empty. Give one, or leave it out.")
    words = (only,) if isinstance(only, str) else tuple(only)
    request = Request(backend=backend, ranks=ranks, only=words, bench=bench, timeout=timeout)

    ours, theirs = Pipe()
    with ours, theirs, tempfile.TemporaryDirectory(prefix="anyzero-conformance-") as folder:
        log = Path(folder, "supervisor.log")
        supervisor = _start_supervisor(theirs.fileno(), log)
        try:
            ours.send(request)
            while True:
                has_ended = supervisor.poll() is not None
                if not ours.poll(0.2):
                    if has_ended:
                        output = printable(log.read_text(errors="replace"))
                        raise AnyzeroError(f"The conformance run stopped. It said:\n{output}")
                    continue
                match ours.recv():
                    case Results() as results:
                        return results
                    case ConfigError() as refusal:
                        raise refusal
                    case Result() as result if on_result:
                        on_result(result)
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS's word for an ended group
                os.killpg(supervisor.pid, signal.SIGKILL)
            supervisor.wait()


def _start_supervisor(descriptor: int, log: Path) -> "subprocess.Popen[bytes]":
    with log.open("wb") as output:
        return subprocess.Popen(
            python_command(_PROGRAM.format(descriptor, str(log.parent))),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[descriptor],
            start_new_session=True,  # one signal then reaches every rank, and whatever it started
        )
