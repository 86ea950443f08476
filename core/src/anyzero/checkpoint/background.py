"""Save from a copy of the state, on a thread, while training goes on."""

import atexit
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from anyzero.checkpoint.publication import Publication
from anyzero.checkpoint.spans import Span
from anyzero.checkpoint.store_channel import StoreChannel
from anyzero.comm import Group
from anyzero.errors import CheckpointError
from anyzero.zero.offload.staging import fresh_pages

_ALIGNMENT, _COPY_BYTES = 64, 64 << 20
_unreported: set["BackgroundSaver"] = set()


class BackgroundSaver:
    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def _snapshot(self, spans: Sequence[Span]) -> list[Span]:
        """The buffer is kept for the next save, since fresh pages cost more than the copy does."""
        sizes = [span.byte_count + -span.byte_count % _ALIGNMENT for span in spans]
        if sum(sizes) > len(self._buffer):
            self._buffer = fresh_pages(sum(sizes) * 9 // 8)  # room to grow is free until written
        copies = []
        for span, room in zip(spans, self._buffer[: sum(sizes)].split(sizes), strict=True):
            copy = span._replace(read=partial(_read, room.view(span.dtype), span.start))
            for part in span.parts(_COPY_BYTES):
                copy.read(part).copy_(span.read(part))
            copies.append(copy)
        return copies

    def start(self, publication: Publication, group: Group) -> None:
        """Collective."""
        team, opened = publication.team, ExitStack()
        spans = team.own(lambda: self._snapshot(publication.spans))
        channel = StoreChannel(publication.draft.generation, group)
        team = replace(team, exchange=opened.enter_context(channel).exchange)
        publication = replace(publication, spans=spans, team=team)

        def save() -> None:
            try:
                with opened:
                    publication.run()
            except Exception as error:
                self._failure = error
            else:
                _unreported.discard(self)

        _unreported.add(self)
        self._thread = threading.Thread(target=save, name="anyzero save", daemon=False)
        self._thread.start()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = None
            _unreported.discard(self)
            raise CheckpointError(f"A save in the background failed. {failure}") from failure


def _read(values: torch.Tensor, start: int, span: slice) -> torch.Tensor:
    return values[span.start - start : span.stop - start]


def join_all() -> None:
    """Another engine of this process may be writing to the folder that is about to be used."""
    for saver in list(_unreported):
        saver.join()


@atexit.register
def _report_at_exit() -> None:
    """Python has waited for the threads by now. A job that lost its last save must not succeed."""
    try:
        for saver in list(_unreported):
            saver.raise_failure()
    except CheckpointError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)
