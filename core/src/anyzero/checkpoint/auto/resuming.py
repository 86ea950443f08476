"""Find the newest state of a run that is intact, and load it."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from anyzero._text import log_line, printable
from anyzero.checkpoint.failures import on_rank_zero
from anyzero.checkpoint.format import folder, manifest
from anyzero.checkpoint.format.manifest import DamageError
from anyzero.checkpoint.format.reader import Reader
from anyzero.errors import CheckpointError
from anyzero.mesh.coordinator import Coordinator

TAG_PREFIX = "auto_step"

# `initialize` has no such arguments to pass.
_ADVICE_FOR_LOAD_CHECKPOINT = re.compile(r"\nTo load the rest, pass .*|,? or pass load_\w+=False")


class Candidate(NamedTuple):
    """A checkpoint or a snapshot from which a run might go on."""

    name: str
    saved_at: float
    open: Callable[[], Reader]
    """Collective."""
    is_snapshot: bool = False


class Resumed(NamedTuple):
    """What a run has gone on from."""

    name: str
    folder: Path
    client_state: dict[str, Any]
    is_snapshot: bool


def checkpoints_in(root: Path, coordinator: Coordinator) -> list[Candidate]:
    """Those that rank 0 sees, damaged or not. Collective."""

    def candidate(tag: str, saved_at: float) -> Candidate:
        def open_it() -> Reader:
            text = on_rank_zero(coordinator, lambda: manifest.read_text(root / tag))
            return Reader(root / tag, manifest.parse(text, root / tag))

        return Candidate(str(root / tag), saved_at, open_it)

    found = on_rank_zero(coordinator, lambda: _times_of_saves(root))
    return [candidate(*each) for each in found.items()]


def resume(
    root: Path,
    candidates: Iterable[Candidate],
    restore: Callable[[Reader], dict[str, Any]],
    coordinator: Coordinator,
) -> Resumed | None:
    """Restore the newest that is intact, or nothing if there are none at all. Collective."""
    damages = []
    for candidate in sorted(candidates, key=lambda each: each.saved_at, reverse=True):
        try:
            reader = candidate.open()
            return Resumed(candidate.name, reader.folder, restore(reader), candidate.is_snapshot)
        except DamageError as error:
            if not candidate.is_snapshot:  # to lose those is to be expected
                damages.append(str(error))
            if coordinator.rank == 0:  # not a warning, which a filter could hide
                log_line(printable(f"WARNING: cannot resume from {candidate.name}. {error}"))
        except CheckpointError as error:
            raise CheckpointError(
                f"This job cannot resume from {candidate.name}, and has changed nothing there. "
                "For a new run, give checkpoint.auto_dir another folder. "
                + _ADVICE_FOR_LOAD_CHECKPOINT.sub("", str(error))
            ) from None
    if damages:
        raise CheckpointError(
            f"No checkpoint in {root} is intact, so this job cannot resume. To start again from "
            f"the beginning, move that folder away. {damages[0]}"
        )
    return None


def newest_step(root: Path) -> int:
    """That of the run's own checkpoints, or 0."""
    tags = (path.parent.name for path in root.glob(f"{TAG_PREFIX}*/{manifest.NAME}"))
    steps = (tag.removeprefix(TAG_PREFIX) for tag in tags)
    return max((int(step) for step in steps if step.isdecimal()), default=0)


def _times_of_saves(root: Path) -> dict[str, float]:
    """By tag. A folder with no manifest is a save that never ended, unless `latest` names it."""
    times = {}
    for path in (path for path in root.glob("*") if (path / manifest.NAME).exists()):
        try:
            saved_at: datetime = manifest.read(path).saved_at
            times[path.name] = saved_at.timestamp()
        except DamageError:
            times[path.name] = (path / manifest.NAME).stat().st_mtime
    if not times:
        for path in folder.subfolders(root):
            folder.refuse_deepspeeds(path)
    try:
        latest = folder.latest_tag(root)
    except CheckpointError:  # the next save writes it again
        latest = None
    if latest and latest not in times:
        times[latest] = (root / folder.LATEST).stat().st_mtime
    return times
