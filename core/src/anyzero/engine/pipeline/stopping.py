"""End a batch on every rank when it fails on any, and say on each what happened.

A rank that fails tells its neighbours that nothing more will come, and they tell theirs. Then all
compare notes, and raise. The job may go on after that. If some rank cannot get that far, because it
has died or waits in a collective that will never complete, the job is given up.
"""

import os
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from anyzero._text import log_line
from anyzero.comm.exiting import unfinished_work
from anyzero.engine.pipeline.links import Links, PeerStoppedError
from anyzero.errors import CommunicationError
from anyzero.mesh.mesh import Mesh
from anyzero.zero.agreement.interface import describe_error

PATIENCE_SECONDS = 5.0
"""How long a rank that has raised waits for all the others to stop."""
GRACE_SECONDS = 10.0
"""How long a rank may stay in a batch that has been given up, before its process is ended."""
_POLL_SECONDS = 0.5


class Watch:
    """What follows one batch on one rank. Its thread learns of failures while the rank is busy."""

    def __init__(self, mesh: Mesh) -> None:
        self.place = "the start of the batch"
        """What this rank is doing."""
        self.has_stopped_cleanly = False
        """Whether the batch has failed, and the ranks can go on to another."""
        self._mesh, self._coordinator = mesh, mesh.coordinator
        self._own_failure: tuple[str, float] | None = None
        self._cause: str | None = None
        self._is_over, self._is_given_up = threading.Event(), threading.Event()

    def __enter__(self) -> "Watch":
        if self._mesh.size > 1:
            threading.Thread(target=self._run, name="anyzero pipeline", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over.set()

    def check(self) -> None:
        if self._cause:
            raise CommunicationError(self._cause)

    @contextmanager
    def stopping_together(self, links: Links, lockstep_axes: Collection[str]) -> Iterator[None]:
        """If the body raises on any rank, all raise. Along those axes, it makes collectives."""
        own: BaseException | None = None
        try:
            with suppress(PeerStoppedError):
                yield
        except BaseException as error:
            own = error
        try:
            cause = self._compare_notes(links, lockstep_axes, own)
        except CommunicationError as error:
            # A library seldom knows which rank has failed, and that one's word may be on its way.
            self._is_given_up.wait(4 * _POLL_SECONDS if self._mesh.size > 1 else 0)
            cause = self._cause or (self._own_failure[0] if self._own_failure else str(error))
            self._coordinator.give_up(cause)
            if own is None or isinstance(own, CommunicationError):
                raise CommunicationError(cause) from error
        if own is not None:
            raise own
        if cause:
            raise CommunicationError(cause)

    def _compare_notes(
        self, links: Links, lockstep_axes: Collection[str], own: BaseException | None
    ) -> str | None:
        """The first failure of any rank, if there was one. Collective."""
        if isinstance(own, CommunicationError):
            raise own
        failure = None
        if own is not None:
            failure = f"Rank {self._mesh.rank} {describe_error(own, self.place)}"
            self._own_failure = failure, time.monotonic()
            if links.is_torn:
                self._coordinator.give_up(failure)
                return failure
        links.finish()
        notes = self._coordinator.exchange([failure, self.place])
        self._own_failure = None
        cause: str | None = next((failure for failure, _ in notes if failure), None)
        if cause:
            stops = [(bool(failure), place) for failure, place in notes]
            groups = self._mesh.shape.groups_along(lockstep_axes)
            self.has_stopped_cleanly = all(len({stops[r] for r in group}) == 1 for group in groups)
            if not self.has_stopped_cleanly:  # so some collective has not been joined
                self._coordinator.give_up(cause)
        return cause

    def _run(self) -> None:
        while not self._cause:
            if self._is_over.wait(_POLL_SECONDS):
                return
            if (failure := self._own_failure) and time.monotonic() > failure[1] + PATIENCE_SECONDS:
                self._coordinator.give_up(failure[0])
            try:
                self._coordinator.raise_if_broken()
            except CommunicationError as error:
                self._cause = str(error)
        self._is_given_up.set()
        is_interactive = hasattr(sys, "ps1")
        if not (self._is_over.wait(GRACE_SECONDS) or is_interactive):
            self._stop_process()

    def _stop_process(self) -> None:
        """Nothing can interrupt a library's wait."""
        try:
            for wait in unfinished_work:
                wait()
            log_line(f"Error: rank {self._mesh.rank} is stopping. {self._cause}")
            sys.stdout.flush()
        finally:
            os._exit(1)
