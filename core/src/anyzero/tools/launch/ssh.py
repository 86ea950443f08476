"""Start a job on every host through ssh, and see to it that it ends on every host."""

import json
import math
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, run

from anyzero.errors import LaunchError
from anyzero.tools.launch.job import (
    LOOPBACK,
    POLL_SECONDS,
    STOP_SECONDS,
    Hosts,
    JobSpec,
    name_hosts,
)
from anyzero.tools.launch.network import is_loopback
from anyzero.tools.launch.process import Signals, say

SSH_FAILED = 255
LEFT_ON_NOTICE = 254
"""The status of a host's launcher that a signal to that host took out of the job."""

_URGENT_SECONDS = 3
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 60
_RETRY_AFTER_NOTICE_SECONDS = 300  # a host that is being taken away stays up for a while

_DEFAULTS = ["BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=20"]

# Variables come through stdin, where no shell reads them and `ps` does not show them. They are
# set before the real interpreter starts, because they may say where anyzero or a library is.
_BOOTSTRAP = (
    "import json, os, sys; os.environ.update(json.loads(sys.stdin.buffer.raw.readline())); "
    'os.execv(sys.executable, [sys.executable, "-m", "anyzero.tools.launch.remote"])'
)


@dataclass(frozen=True)
class Ssh:
    """The way to reach a job's hosts: ssh's options, and a script to source on each."""

    options: list[str]
    setup_script: str | None = None

    def find_master(self, hosts: Hosts) -> str:
        """The first host's address. Its name may be only an alias in ssh's configuration."""
        first, *others = hosts
        if not is_loopback(address := self._ends_of_connection(first)[1]):
            return address
        # The first host is this one, so its address is the one that the others see us come from.
        unreachable = None
        for host in others:
            try:
                if not is_loopback(address := self._ends_of_connection(host)[0]):
                    return address
            except LaunchError as error:  # an elastic job starts without it
                unreachable = unreachable or error
        if unreachable:
            raise unreachable
        return LOOPBACK

    def run(self, job: JobSpec, variables: dict[str, str]) -> int:
        """The job's status, which is that of its first host's launcher."""
        signals, described = Signals(), asdict(job)
        sessions: list[_Session] = []
        with signals.listening():
            try:
                for node, host in enumerate(job.hosts):
                    opening = [variables, {"job": described, "node": node}]
                    sessions.append(_Session(host, partial(self._connect, job, node), opening))
                return _watch(job, sessions, signals)
            finally:
                _stop(sessions, signals)

    def _connect(self, job: JobSpec, node: int) -> Popen[bytes]:
        options = []
        if job.is_elastic and node:  # a lost host is tried again only once ssh has given it up
            options = [f"ServerAliveInterval={math.ceil(job.host_timeout / 3)}"]
        command = self._command(job.name_of(node), self._remote_command(), *options)
        # In a session of its own ssh outlives Ctrl-C, to tell when the host is clear.
        return Popen(command, stdin=PIPE, start_new_session=True)

    def _command(self, host: str, remote_command: str, *options: str) -> list[str]:
        # Of two values for an option, ssh takes the first.
        defaults = [f"-o{option}" for option in (*options, *_DEFAULTS)]
        return ["ssh", *self.options, *defaults, "-T", "--", host, remote_command]

    def _remote_command(self) -> str:
        steps = [["cd", str(Path.cwd())], ["exec", sys.executable, "-c", _BOOTSTRAP]]
        if self.setup_script:
            steps.insert(1, [".", str(Path(self.setup_script).absolute())])
        return " && ".join(map(shlex.join, steps))

    def _ends_of_connection(self, host: str) -> tuple[str, str]:
        done = run(self._command(host, "echo $SSH_CONNECTION"), stdin=DEVNULL, stdout=PIPE)
        if done.returncode == SSH_FAILED:
            raise _unreachable(host)
        words = done.stdout.decode(errors="replace").split()[-4:]  # a login script may print too
        if len(words) < 4:
            raise LaunchError(f"{host} does not tell its address. Give --master_addr.")
        return words[0], words[2]


def ssh_options(port: int | None, launcher_args: str) -> list[str]:
    try:
        words = shlex.split(f"{launcher_args} {os.environ.get('PDSH_SSH_ARGS_APPEND', '')}")
    except ValueError as error:
        raise LaunchError(f"Cannot read ssh's options in --launcher_args: {error}.") from None
    return [f"-p{port}", *words] if port else words


class _Session:
    """The launcher on one host, to which we write its job, and then our signals, as JSON."""

    def __init__(
        self, host: str, connect: Callable[[], Popen[bytes]], opening: list[object]
    ) -> None:
        self.host, self._connect, self._opening = host, connect, opening
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._open()

    def _open(self) -> None:
        self.process, self._opened_at = self._connect(), time.monotonic()
        self._unsent, self._signals_sent = _lines(self._opening), 0
        self._retry_at: float | None = None
        assert self.process.stdin
        os.set_blocking(self.process.stdin.fileno(), False)

    def pass_on(self, signals: Signals) -> None:
        """Write what it has not heard yet, as far as that takes no wait for a slow host."""
        numbers = signals.received[self._signals_sent :]
        self._signals_sent += len(numbers)
        self._unsent += _lines(numbers)
        assert self.process.stdin
        if self._unsent:
            with suppress(BlockingIOError, BrokenPipeError):  # if ssh has failed, its status shows
                self._unsent = self._unsent[os.write(self.process.stdin.fileno(), self._unsent) :]

    def retry_if_due(self) -> None:
        """After it has ended. A host that keeps failing is tried less and less often."""
        now = time.monotonic()
        if self._retry_at is None:
            if now - self._opened_at > _LONGEST_RETRY_SECONDS:
                self._retry_seconds = _FIRST_RETRY_SECONDS
            had_notice = self.process.returncode == LEFT_ON_NOTICE
            self._retry_at = now + (
                _RETRY_AFTER_NOTICE_SECONDS if had_notice else self._retry_seconds
            )
            self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
        elif now >= self._retry_at:
            self.hang_up()
            self._open()

    def hang_up(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()


def _lines(values: Sequence[object]) -> bytes:
    return "".join(f"{json.dumps(value)}\n" for value in values).encode()


def _watch(job: JobSpec, sessions: list[_Session], signals: Signals) -> int:
    first, *others = sessions
    while True:
        is_urgent = signals.are_urgent
        for session in sessions:
            session.pass_on(signals)
        if is_urgent:
            return signals.status
        if (status := first.process.poll()) is not None:
            if not 0 <= status < SSH_FAILED:
                raise _unreachable(first.host)
            return status
        for session in others:
            if not (status := session.process.poll()) or signals.first:
                continue  # it runs, or has seen the job end
            if job.is_elastic:
                session.retry_if_due()
            elif not 0 < status < SSH_FAILED:
                raise _unreachable(session.host)
            elif status != LEFT_ON_NOTICE:
                say(f"{session.host} has failed, so the job is stopped on every host.")
                return status
        time.sleep(POLL_SECONDS)


def _stop(sessions: list[_Session], signals: Signals) -> None:
    began = time.monotonic()
    try:
        for session in sessions:
            session.hang_up()
        while left := [session.host for session in sessions if session.process.poll() is None]:
            if time.monotonic() - began > (_URGENT_SECONDS if signals.are_urgent else STOP_SECONDS):
                say(f"{name_hosts(left)} did not confirm that the workers have stopped.")
                return
            time.sleep(POLL_SECONDS)
    finally:
        for session in sessions:
            session.process.kill()


def _unreachable(host: str) -> LaunchError:
    return LaunchError(
        f"Cannot reach {host} by ssh, or the connection was lost. `ssh {host} true` must work with "
        "no prompt. Without ssh, run this command on each host with --no_ssh and --node_rank."
    )
