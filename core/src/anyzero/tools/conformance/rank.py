"""The life of one rank. It imports torch only once its environment is in place."""

import faulthandler
import os
import signal
import traceback
from multiprocessing import parent_process
from multiprocessing.connection import Connection, wait
from typing import Any

from anyzero.hal.plugins.failures import explain_error
from anyzero.hal.plugins.selection import VARIABLE
from anyzero.tools.conformance.expectations import Failure, Skip
from anyzero.tools.conformance.plan import LOAD, Offer, RankSetup
from anyzero.tools.conformance.results import Result, Status, Timing


class Focus:
    """The member that a rank is in. It is kept in shared memory, to be read after a crash."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared
        self.move("anyzero_backend")

    def move(self, member: str, case: str = "") -> None:
        self._shared.value = f"{member}\t{case}".encode()[: len(self._shared) - 1]

    def failure(
        self, name: str, setup: RankSetup, problem: str, trace: str = "", member: str | None = None
    ) -> Result:
        current, _, case = self._shared.value.decode(errors="replace").partition("\t")
        where = [case] if case and member in (None, current) else []
        where += [f"rank {setup.rank} of {setup.ranks}"] if setup.ranks > 1 else []
        detail = f"{problem} ({'; '.join(where)})" if where else problem
        return Result(name, Status.FAILED, detail, member or current, trace)


def serve(setup: RankSetup, supervisor: Connection, focus: Focus) -> None:
    _prepare_process(setup)
    examiner = _Examiner(setup, focus)
    signs: list[Any] = [supervisor, getattr(parent_process(), "sentinel", supervisor)]
    while supervisor in wait(signs) and (question := supervisor.recv()):
        supervisor.send(examiner.answer(*question))
    examiner.leave()


def _prepare_process(setup: RankSetup) -> None:
    with setup.log.open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2, all_threads=False)
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(setup.rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(setup.ranks)))
    if setup.backend:
        os.environ[VARIABLE] = setup.backend


class _Examiner:
    """What runs each check inside a rank, and turns its ending into a result."""

    def __init__(self, setup: RankSetup, focus: Focus) -> None:
        self._setup, self._focus = setup, focus
        self._subject: Any = None

    def answer(self, name: str, failed: set[str]) -> Result | Offer:
        try:
            return self._examine(name, failed)
        except Skip as skip:
            return Result(name, Status.SKIPPED, str(skip))
        except Failure as failure:
            return self._focus.failure(name, self._setup, failure.problem, member=failure.member)
        except (Exception, SystemExit) as error:
            problem = f"raised {explain_error(error)}"
            return self._focus.failure(name, self._setup, problem, traceback.format_exc())

    def leave(self) -> None:
        if self._subject:
            self._subject.leave()

    def _examine(self, name: str, failed: set[str]) -> Result | Offer:
        from anyzero.tools.conformance.checks import CHECKS
        from anyzero.tools.conformance.subject import Subject

        subject = self._subject = self._subject or Subject(self._setup, self._focus.move)
        if name == LOAD:
            offer: Offer = subject.offer(check.entry for check in CHECKS.values())
            return offer
        outcome = subject.undergo(CHECKS[name].entry, CHECKS[name].body, failed)
        timing = outcome if isinstance(outcome, Timing) else None
        return Result(name, Status.PASSED, str(outcome or ""), timing=timing)
