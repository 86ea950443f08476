"""Start a job on every host through ssh, and see to it that it ends on every host."""

import json
import os
import shlex
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired, run

from anyzero.errors import LaunchError
from anyzero.tools.launch.job import LOOPBACK, POLL_SECONDS, STOP_SECONDS, Hosts, JobSpec
from anyzero.tools.launch.network import is_loopback
from anyzero.tools.launch.process import interruptible, say

SSH_FAILED = 255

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
        seen_as = (self._ends_of_connection(host)[0] for host in others)
        return next((address for address in seen_as if not is_loopback(address)), LOOPBACK)

    def run(self, job: JobSpec, variables: dict[str, str]) -> int:
        sessions: dict[str, Popen[bytes]] = {}
        with interruptible():
            try:
                for host in job.hosts:
                    # In a session of its own ssh outlives Ctrl-C, to tell when the host is clear.
                    command = self._command(host, self._remote_command())
                    sessions[host] = Popen(command, stdin=PIPE, start_new_session=True)
                for node, session in enumerate(sessions.values()):
                    _send(session, variables, {"job": asdict(job), "node": node})
                return _watch(sessions)
            finally:
                _stop(sessions)

    def _command(self, host: str, remote_command: str) -> list[str]:
        # Of two values for an option, ssh takes the first.
        defaults = [f"-o{option}" for option in _DEFAULTS]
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


def _send(session: Popen[bytes], *values: object) -> None:
    assert session.stdin
    with suppress(BrokenPipeError):  # ssh has failed, as its status will show
        session.stdin.write("".join(f"{json.dumps(value)}\n" for value in values).encode())
        session.stdin.flush()


def _watch(sessions: dict[str, Popen[bytes]]) -> int:
    while True:
        statuses = {host: session.poll() for host, session in sessions.items()}
        for host, status in statuses.items():
            if status and not 0 < status < SSH_FAILED:
                raise _unreachable(host)
        for host, status in statuses.items():
            if status:
                say(f"The job ended on {host} with status {status}, and is stopped on every host.")
                return status
        if None not in statuses.values():
            return 0
        time.sleep(POLL_SECONDS)


def _stop(sessions: dict[str, Popen[bytes]]) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    try:
        for session in sessions.values():
            assert session.stdin
            with suppress(BrokenPipeError):
                session.stdin.close()
        for host, session in sessions.items():
            try:
                session.wait(max(0, deadline - time.monotonic()))
            except TimeoutExpired:
                say(f"{host} did not confirm that its workers have stopped.")
    finally:
        for session in sessions.values():
            session.kill()


def _unreachable(host: str) -> LaunchError:
    return LaunchError(
        f"Cannot reach {host} by ssh, or the connection was lost. `ssh {host} true` must work with "
        "no prompt. Without ssh, run this command on each host with --no_ssh and --node_rank."
    )
