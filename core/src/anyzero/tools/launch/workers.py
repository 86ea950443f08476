"""One host's workers in one attempt: how they are doing, and the ways to stop them."""

import ctypes
import math
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import Popen
from typing import Any

import psutil

from anyzero import _launcher_link
from anyzero._launcher_link import SAVED_STATUS, STACK_FILE, STACK_SIGNAL, Topic
from anyzero.mesh.stopwatch import Stopwatch
from anyzero.tools.launch.job import GRACE_SECONDS, POLL_SECONDS, JobSpec
from anyzero.tools.launch.messages import Blame, Failure, Pulse, WorkersState
from anyzero.tools.launch.process import say

HUNG_STATUS = 124  # as `timeout` has it

_EXIT_SECONDS = 2  # for the worker whose error is the cause, which SIGTERM no longer ends
_STACK_SECONDS = 5
_IDLE_THREAD = re.compile(r'\s*File ".*(threading|queue|queues|selectors|anyzero/.*)\.py"')


class WorkerProcess:
    """A worker, and the program within it that uses anyzero. A shell script may lie between."""

    def __init__(self, rank: int, process: Popen[bytes], folder: Path) -> None:
        self.rank, self.process, self._folder = rank, process, folder
        self.sent: set[int] = set()
        """The signals with which it has been told to end."""
        self._last_seen: dict[str, tuple[object, float]] = {}

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def told(self, topic: Topic) -> Any:
        return _launcher_link.read(self._folder, topic)

    def ask_to_save(self, number: int, is_python: bool) -> None:
        """Its children are spared, or the loss of a data loader's would end it too soon."""
        if self.told("saves") and (pid := self._program_id()):
            # A scheduler may have sent it SIGTERM too, and a second would make it exit at once.
            number = signal.SIGUSR1
        else:
            pid = self.process.pid if is_python else -self.process.pid
        self.sent.add(number)
        _send(pid, number)

    def signal_all(self, number: int) -> None:
        self.sent.add(number)
        _send(-self.process.pid, number)

    def pulse(self, now: float) -> Pulse | None:
        """`None` once its program has ended.

        Before that has begun, and while it is excused, it hangs only if it is stopped.
        """
        told = self.told("pulse")
        if not self.is_running or told == "ended":
            return None
        is_stopped = self._is_stopped()
        if told is None or self.told("excused"):
            unknown = None if is_stopped else now
            told = {"beat": unknown, "progress": unknown}
        return Pulse(
            rank=self.rank,
            still_seconds=self._unchanged_for("progress", told["progress"], now),
            frozen_seconds=self._unchanged_for("beat", told["beat"], now),
            is_stopped=is_stopped,
            is_in_call=told.get("is_in_call", False),
            collectives=told.get("collectives", {}),
            work=self.told("work") or {},
        )

    def ask_for_stack(self) -> bool:
        """The signal's handler needs no GIL. One that is stopped runs it first as it wakes."""
        if (pid := self._program_id()) and self.told("pulse"):
            # Unless it is stopped, its main thread may be stuck in a driver, and take no signal.
            send = _send_to_main_thread if self._is_stopped() else _send
            send(pid, STACK_SIGNAL)
            _send(pid, signal.SIGCONT)
            return True
        return False

    def stack(self) -> str:
        """The main thread's, and those of any others that seem to be at work."""
        with suppress(OSError):
            dump = (self._folder / STACK_FILE).read_text(errors="replace")
            *others, main = [each.partition("\n")[2] for each in dump.strip().split("\n\n")]
            busy = [each for each in others if "File" in each and not _IDLE_THREAD.match(each)]
            parts = [f"Its stack, most recent call first:\n{main}"] if main else []
            return "\n".join(parts + [f"Another of its threads:\n{each}" for each in busy[:4]])
        return ""

    def _unchanged_for(self, name: str, value: object, now: float) -> float:
        if name not in self._last_seen or self._last_seen[name][0] != value:
            self._last_seen[name] = value, now
        return now - self._last_seen[name][1]

    def _program_id(self) -> int | None:
        """Only if it is in the worker's session: in a container, it has ids of its own."""
        with suppress(OSError):
            if (pid := self.told("pid")) and os.getsid(pid) == self.process.pid:
                return int(pid)
        return None

    def _is_stopped(self) -> bool:
        with suppress(psutil.Error):
            status = psutil.Process(self._program_id() or self.process.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False


class Workers:
    """The workers of one host. But for `kill_hung` and `close`, no method waits for them."""

    def __init__(
        self, job: JobSpec, node: int, workers: list[WorkerProcess], log_stem: str
    ) -> None:
        self._job, self._host, self._workers = job, job.name_of(node), workers
        self._log_stem, self._clock = log_stem, Stopwatch()
        self._statuses: dict[int, int] = {}
        self._failures: dict[int, Failure] = {}
        self._is_stopping = False
        self._deadline, self._given_seconds = math.inf, math.inf
        self._killed_at = math.inf

    def look(self) -> None:
        """Explain each new failure, and kill the workers if their time is up."""
        for worker in self._workers:
            if worker.rank not in self._statuses and (code := worker.process.poll()) is not None:
                self._statuses[worker.rank] = _status_of(code)
                if self._is_failure(worker, code):
                    self._note_exit(worker, code)
                if code or worker.sent:  # even a worker that is dead may have left children
                    _send(-worker.process.pid, signal.SIGKILL)
        if self._clock.seconds() > self._deadline:
            for worker in [] if self._is_stopping else self._running():
                late = f"did not stop within {self._given_seconds:g} seconds, and is killed."
                self._fail(worker, late, 128 + signal.SIGKILL, Blame.KILLED)
            self.kill()

    def state(self) -> WorkersState:
        now, workers = self._clock.seconds(), self._workers
        pulses = [worker.pulse(now) for worker in workers] if self._job.hang_timeout else []
        return WorkersState(
            is_running=self._may_be_running(),
            statuses=list(self._statuses.values()),
            failures=list(self._failures.values()),
            can_save=all(worker.told("saves") is not None for worker in workers),
            step=max(worker.told("step") or 0 for worker in workers),
            pulses=[pulse for pulse in pulses if pulse],
            rank_counts=max((worker.told("rank_counts") or [] for worker in workers), key=len),
        )

    def ask_to_save(self, number: int, seconds: float = math.inf) -> None:
        """They are asked once. A later call can only shorten their time."""
        for worker in self._running():
            # One that has stopped listening is past its training, and no newcomer is worth its end.
            may_finish = seconds == math.inf and worker.told("saves") is False
            if not (worker.sent or may_finish):
                worker.ask_to_save(number, self._job.runs_python)
        self._allow(seconds)

    def stop(self) -> None:
        """The attempt has failed, here or elsewhere."""
        if self._is_stopping:
            return
        self._is_stopping, running = True, self._running()
        for worker in running:
            # The rank that raised first may be the last to exit, as after a logger's upload.
            error = worker.told("error")
            if is_cause := error and not error["is_effect"]:
                self._fail(worker, "raised an error.", 1, Blame.RAISED, error["text"])
            if worker.told("saves") and not is_cause:
                worker.signal_all(signal.SIGKILL)  # it would try to save, which needs every rank
            elif signal.SIGTERM not in worker.sent:
                worker.signal_all(signal.SIGTERM)
            _send(-worker.process.pid, signal.SIGCONT)
        all_save = all(worker.told("saves") for worker in running)
        self._allow(_EXIT_SECONDS if all_save else GRACE_SECONDS)

    def kill(self) -> None:
        self._is_stopping, self._killed_at = True, min(self._killed_at, self._clock.seconds())
        for worker in self._running():
            worker.signal_all(signal.SIGKILL)

    def kill_hung(self, reasons: dict[int, str]) -> None:
        """Name those of the ranks that are ours, each with its stack, and kill them."""
        ours = [w for w in self._workers if w.rank in reasons and w.rank not in self._failures]
        asked = [worker for worker in ours if worker.is_running and worker.ask_for_stack()]
        began, stacks = self._clock.seconds(), [""]
        while asked and self._clock.seconds() - began < _STACK_SECONDS:
            time.sleep(POLL_SECONDS)
            earlier, stacks = stacks, [worker.stack() for worker in asked]
            if all(stacks) and stacks == earlier:
                break
        for worker in ours:
            why, stack = f"hangs: {reasons[worker.rank]}.", worker.stack()
            self._fail(worker, why, HUNG_STATUS, Blame.KILLED, stack, shows_details=True)
            if worker.is_running:
                worker.signal_all(signal.SIGKILL)

    def close(self, is_urgent: Callable[[], bool]) -> None:
        """Return once none is left, whatever they were doing."""
        while self._may_be_running():
            self.kill() if is_urgent() else self.stop()
            time.sleep(POLL_SECONDS)
            self.look()

    def _running(self) -> list[WorkerProcess]:
        return [worker for worker in self._workers if worker.rank not in self._statuses]

    def _may_be_running(self) -> bool:
        """One that is stuck in a device's driver may never die, and is left behind."""
        return bool(self._running()) and self._clock.seconds() < self._killed_at + GRACE_SECONDS

    def _allow(self, seconds: float) -> None:
        if (deadline := self._clock.seconds() + seconds) < self._deadline:
            self._deadline, self._given_seconds = deadline, seconds

    def _is_failure(self, worker: WorkerProcess, code: int) -> bool:
        if code == 0 or self._is_stopping:
            return False
        if code == SAVED_STATUS:
            return not worker.sent and worker.told("saves") is None
        return _status_of(code) - 128 not in worker.sent

    def _note_exit(self, worker: WorkerProcess, code: int) -> None:
        error = worker.told("error")
        if error:
            blame = Blame.EFFECT if error["is_effect"] else Blame.RAISED
        else:  # a library aborts when a peer has gone
            blame = Blame.KILLED if code < 0 and code != -signal.SIGABRT else Blame.EXITED
        self._fail(worker, _ending(code), _status_of(code), blame, error["text"] if error else "")

    def _fail(
        self,
        worker: WorkerProcess,
        what: str,
        status: int,
        blame: Blame,
        details: str = "",
        shows_details: bool = False,
    ) -> None:
        if worker.rank in self._failures:
            return
        log = f" Its output is in {self._log_stem}{worker.rank}.log." if self._log_stem else ""
        summary = f"Rank {worker.rank} on {self._host} {what}{log}"
        say(f"{summary}\n{details}".rstrip() if shows_details else summary)
        self._failures[worker.rank] = Failure(
            status=status, blame=blame, summary=_encodable(summary), details=_encodable(details)
        )


def _send(target: int, number: int) -> None:
    """To a process, or to the group of that id if it is negative."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(target, number)


def _send_to_main_thread(pid: int, number: int) -> None:
    """If another thread took it, the main one could move on before its stack was written."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):  # glibc has it
        tgkill(pid, pid, number)
    else:
        _send(pid, number)


def _status_of(code: int) -> int:
    return code if code >= 0 else 128 - code


def _ending(code: int) -> str:
    if code > 0:
        return f"exited with status {code}."
    if code == -signal.SIGKILL:
        return (
            "was ended by signal 9 (SIGKILL). Most often the host ran out of memory: look for "
            "'oom' in dmesg, and check the job's memory limit."
        )
    return f"was ended by signal {-code} ({signal.strsignal(-code)})."


def _encodable(text: str) -> str:
    """A path may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
