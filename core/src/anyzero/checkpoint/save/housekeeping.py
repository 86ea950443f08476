"""Find and remove what unfinished saves left, and checkpoints that are no longer wanted.

Each save has a *generation*, which is in the names of all its files. It has a lock file from its
start to its end, so a lock file that nobody holds marks a save that was cut off.
"""

import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from anyzero.checkpoint.format import durable, manifest
from anyzero.checkpoint.format.folder import latest_tag, newest_first, subfolders
from anyzero.checkpoint.format.reader import Reader
from anyzero.errors import CheckpointError, warn

_OURS = re.compile(r"anyzero-([0-9a-f]{16})-(?:lock|rank\d+-[\w.-]+\.(?:tmp|safetensors))")


class Garbage(NamedTuple):
    """The files of one generation in one tag's folder, which are to be removed."""

    tag: str
    generation: str
    is_committed: bool = False
    """It is the folder's checkpoint, so only its lock and its temporary files go."""
    is_pruned: bool = False
    """It is a whole checkpoint that `keep_last` drops, so its manifest goes too."""


def file_prefix(generation: str, rank: int) -> str:
    return f"anyzero-{generation}-rank{rank}"


@contextmanager
def lock(folder: Path, generation: str) -> Iterator[None]:
    """Keep other jobs from taking this save's files for leftovers."""
    with _lock_path(folder, generation).open("wb") as file:
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):  # closing is not enough if a data loader has forked meanwhile
                fcntl.flock(file, fcntl.LOCK_UN)


def leftovers(root: Path) -> list[Garbage]:
    found: list[Garbage] = []
    for folder in subfolders(root):
        with suppress(CheckpointError, OSError):  # what cannot be read is left alone
            found += leftovers_in(folder)
    return found


def leftovers_in(folder: Path) -> list[Garbage]:
    """What ended saves have left in a tag's folder, beside the checkpoint that is committed."""
    generations = {generation for generation, _ in _our_files(folder)}
    locked = {g for g in generations if _lock_path(folder, g).exists()}
    if len(generations) < 2 and not locked:
        return []
    running = {g for g in locked if _is_held(_lock_path(folder, g))}
    if not (folder / manifest.NAME).exists():  # without a lock file, a copy may be under way
        return [Garbage(folder.name, g) for g in locked - running]
    committed = manifest.read(folder).generation
    return [Garbage(folder.name, g, g == committed) for g in generations - running]


def surplus(root: Path, newest: manifest.Manifest, keep: int) -> list[Garbage]:
    """This model's checkpoints beyond the newest `keep` whole ones, but never that in `latest`."""
    shapes, latest = newest.shapes(), latest_tag(root)
    kept, unwanted = 1, []
    for folder, found in newest_first(root):
        if found.generation == newest.generation or found.shapes() != shapes:
            continue
        if kept < keep:
            if _looks_whole(folder, found):
                kept += 1
        elif not (latest and folder.resolve() == (root / latest).resolve()):  # it may be a link
            unwanted.append(Garbage(folder.name, found.generation, is_pruned=True))
    return unwanted


def remove(root: Path, garbage: Garbage) -> None:
    folder = root / garbage.tag
    lock_file = _lock_path(folder, garbage.generation)
    with suppress(FileNotFoundError):  # another host, or another job, was quicker
        if garbage.is_pruned:
            (folder / manifest.NAME).replace(lock_file)
        durable.sync_folder(folder)  # no manifest on the disk may name a file that is gone
    for generation, path in [*_our_files(root), *_our_files(folder)]:
        is_garbage = not garbage.is_committed or path.suffix == ".tmp"
        if generation == garbage.generation and is_garbage and path != lock_file:
            path.unlink(missing_ok=True)
    lock_file.unlink(missing_ok=True)
    with suppress(OSError):  # it stays if anything is left in it
        folder.rmdir()


def _looks_whole(folder: Path, found: manifest.Manifest) -> bool:
    try:
        Reader(folder, found).check_files()
    except (CheckpointError, OSError) as error:
        warn(f"keep_last does not count {folder}, so that an older checkpoint stays. {error}")
        return False
    return True


def _our_files(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in folder.glob("anyzero-*"):
        if match := _OURS.fullmatch(path.name):
            yield match[1], path


def _lock_path(folder: Path, generation: str) -> Path:
    return folder / f"anyzero-{generation}-lock"


def _is_held(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
