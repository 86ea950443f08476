"""Run the command once, as a trial. However that ends, none of its processes is left."""

import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from subprocess import DEVNULL, STDOUT, Popen

import psutil

from anyzero.errors import LaunchError
from anyzero.tools.launch.job import STOP_SECONDS
from anyzero.tools.tune import leftovers
from anyzero.tools.tune.candidates import Candidate
from anyzero.tools.tune.messages import MARK, Inbox, Measurement, Message, Order, Survey

LOG = "output.log"

_POLL_SECONDS = 0.05
_CENSUS_SECONDS = 1.0
_EXIT_SECONDS = 10.0  # for a command to end by itself, once its ranks have said how they ended
_LOG_TAIL = 1 << 20
_HOST_SHORTAGE = re.compile(r"\bMemoryError|can't allocate memory|Cannot allocate memory")
_DEVICE_SHORTAGE = re.compile(r"OutOfMemoryError|out of memory|ALLOC_FAILED", re.IGNORECASE)
_KILLED = re.compile(r"SIGKILL|oom[-_]kill|return code = -9", re.IGNORECASE)
_EXCEPTION = re.compile(r"\b\w*(Error|Exception): .*|\berror: .*")


class Ending(Enum):
    """How a trial ended."""

    MEASURED = "measured"
    OUT_OF_MEMORY = "out of memory"
    OUT_OF_HOST_MEMORY = "out of host memory"
    HUNG = "hung"
    FAILED = "failed"
    IGNORED = "ignored"
    """It ran, but not with the settings that it was given."""


@dataclass
class Outcome:
    """All that one trial has told."""

    ending: Ending = Ending.FAILED
    cause: str = ""
    number: int = 0
    """Its place among the trials, from 1."""
    survey: Survey | None = None
    running: Candidate | None = None
    input_shape: list[int] | None = None
    steps: int = 0
    measurement: Measurement | None = None
    errors: list[str] = field(default_factory=list)
    longest_silence: float = 0
    """In seconds, between two of its messages."""

    def note(self, message: Message) -> None:
        self.survey = self.survey or message.survey
        self.running = self.running or message.running
        self.input_shape = self.input_shape or message.input_shape
        self.measurement = self.measurement or message.measurement
        self.steps = max(self.steps, message.steps)
        if message.error:
            self.errors.append(message.error)


def run_trial(
    command: Sequence[str], order: Order, patience: float, on_news: Callable[[Outcome], None]
) -> Outcome:
    """It has hung if it tells nothing for `patience` seconds. Its output goes in its folder."""
    assert order.folder is not None
    folder, outcome = Path(order.folder), Outcome()
    inbox = Inbox(folder)
    with (folder / LOG).open("ab") as log:
        processes = _Processes(command, order, log.fileno())
    try:
        has_hung = _follow(processes, inbox, outcome, patience, on_news)
        status, output = processes.status(), _tail(folder / LOG)  # before our own signals show
    finally:
        processes.stop()
        leftovers.remove_listed(leftovers.list_in(folder))
    for message in inbox.take():
        outcome.note(message)
    if outcome.measurement:
        outcome.ending = Ending.MEASURED
    elif has_hung:
        outcome.ending, outcome.cause = Ending.HUNG, f"no progress for {patience:,.0f} s"
    else:
        outcome.ending, outcome.cause = _diagnose(outcome.errors, status, output)
    return outcome


def last_lines(log: Path, count: int = 15) -> str:
    lines = (line for line in _tail(log).splitlines() if line.strip() and MARK not in line)
    return "\n".join(f"  {line}" for line in list(lines)[-count:])


def _follow(
    processes: "_Processes",
    inbox: Inbox,
    outcome: Outcome,
    patience: float,
    on_news: Callable[[Outcome], None],
) -> bool:
    """Take messages until the trial is over, and say whether it has hung."""
    last_news = time.monotonic()
    while True:
        has_exited = processes.status() is not None
        for message in inbox.take():
            outcome.note(message)
            outcome.longest_silence = max(outcome.longest_silence, time.monotonic() - last_news)
            last_news = time.monotonic()
            on_news(outcome)
        is_ending = bool(outcome.measurement or outcome.errors)
        if has_exited or time.monotonic() - last_news > (_EXIT_SECONDS if is_ending else patience):
            return not (has_exited or is_ending)
        time.sleep(_POLL_SECONDS)


def _diagnose(errors: list[str], status: int | None, output: str) -> tuple[Ending, str]:
    """One rank's failure makes the others fail too, so a shortage anywhere is the cause."""
    was_killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL) or _KILLED.search(output)
    in_output = [match[0] for match in _EXCEPTION.finditer(output)]
    said = "\n".join([*errors, *in_output])
    if _DEVICE_SHORTAGE.search(said):
        return Ending.OUT_OF_MEMORY, ""
    if was_killed or _HOST_SHORTAGE.search(said):
        return Ending.OUT_OF_HOST_MEMORY, "a rank was killed" if was_killed else ""
    raised = [error for error in errors if _EXCEPTION.match(error)]
    causes = sorted(raised, key=lambda error: error.startswith("CommunicationError"))
    if status:  # a script may have caught its error, and printed it
        causes += [*in_output[:1], f"The command exited with status {status}."]
    return Ending.FAILED, [*causes, *errors, "The command ended before it had trained."][0]


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL))
        return file.read().decode(errors="replace")


class _Processes:
    """A command, and all that it starts on this host. Launchers give each rank its own session."""

    def __init__(self, command: Sequence[str], order: Order, log: int) -> None:
        try:
            # Ctrl-C does not reach a new session, so no script takes it as the cue to save.
            self._first = Popen(
                command,
                env=os.environ | order.variables(),
                stdin=DEVNULL,
                stdout=log,
                stderr=STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            hint = " Put `anyzero launch` or `python` before a script." * command[0].endswith(".py")
            cause = getattr(error, "strerror", error)
            raise LaunchError(f"Cannot run {command[0]!r}: {cause}.{hint}") from None
        self._known, self._counted_at = {psutil.Process(self._first.pid)}, 0.0

    def status(self) -> int | None:
        if time.monotonic() - self._counted_at > _CENSUS_SECONDS:
            self._alive()
        return self._first.poll()

    def stop(self) -> None:
        """A launcher gets time to stop its other hosts. A second Ctrl-C cuts that short."""
        try:
            self._send(signal.SIGTERM)
            self._send(signal.SIGCONT)
            deadline = time.monotonic() + STOP_SECONDS
            while self._first.poll() is None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        finally:
            self._send(signal.SIGKILL)
            self._first.wait()
            deadline = time.monotonic() + STOP_SECONDS
            while self._alive() and time.monotonic() < deadline:  # until their memory is free
                time.sleep(_POLL_SECONDS)

    def _send(self, number: int) -> None:
        for process in self._alive():
            with suppress(psutil.Error):
                process.send_signal(number)

    def _alive(self) -> set[psutil.Process]:
        """Those that have been seen are remembered, since an orphan is nobody's child."""
        parents, self._counted_at = {}, time.monotonic()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.status() != psutil.STATUS_ZOMBIE:
                    parents[process] = process.ppid()
                    if os.getsid(process.pid) == self._first.pid:
                        self._known.add(process)
        alive = self._known & parents.keys()
        while children := {
            child
            for child in parents.keys() - alive
            if any(parents[child] == parent.pid for parent in alive)
        }:
            alive |= children
        self._known = alive
        return alive
