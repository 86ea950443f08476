"""Find and remove what unfinished saves left, and checkpoints that are no longer wanted.

Other jobs may be saving to the same folders. No step here waits for one, or harms one however long
it pauses: files are removed by their generation, which never comes back to life once it has ended.
"""

import shutil
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from anyzero.checkpoint.format import durable, locks, manifest
from anyzero.checkpoint.format.folder import latest_tag, newest_first, subfolders
from anyzero.checkpoint.format.reader import Reader
from anyzero.errors import CheckpointError, warn


class Garbage(NamedTuple):
    """The files of one generation in one tag's folder, which are to be removed."""

    tag: str
    generation: str
    is_committed: bool = False
    """It is the folder's checkpoint, so only its lock and its temporary files go."""
    is_pruned: bool = False
    """It is a whole checkpoint that `keep_last` drops, so other hosts' manifests go too."""


def leftovers(root: Path) -> list[Garbage]:
    found: list[Garbage] = []
    for folder in subfolders(root):
        with suppress(CheckpointError, OSError):  # what cannot be read is left alone
            found += leftovers_in(folder)
    return found


def leftovers_in(folder: Path, own: str | None = None) -> list[Garbage]:
    """What ended saves have left in a tag's folder. `own` is a generation known to have ended."""
    files = locks.files_by_generation(folder)
    marked = {generation for generation, paths in files.items() if any(map(_is_mark, paths))}
    if len(files) < 2 and not marked:
        return []
    # The manifest is read after the locks, since a save may commit at any time until it ends.
    ended = {g for g, paths in files.items() if g == own or not locks.is_running(folder, g, paths)}
    try:
        committed = manifest.generation_in(folder)
    except FileNotFoundError:  # it has none yet, or another job has just pruned it
        return [Garbage(folder.name, g) for g in ended & marked]  # a copy under way has no mark
    return [Garbage(folder.name, g, g == committed) for g in ended]


def prune(root: Path, newest: manifest.Manifest, keep: int, prefix: str = "") -> list[Garbage]:
    """Take the manifests from this model's checkpoints beyond the newest `keep` whole ones."""
    shapes, kept, pruned = newest.shapes(), 1, []
    for folder, found in newest_first(root, but_not=newest.generation):
        if found.shapes() != shapes or not folder.name.startswith(prefix):
            continue
        if newest.saved_at < found.saved_at <= datetime.now(timezone.utc):
            continue  # another job has saved it meanwhile
        if kept < keep:
            kept += _looks_whole(folder, found)
        elif _take_manifest(folder, found.generation):
            pruned.append(Garbage(folder.name, found.generation, is_pruned=True))
    return pruned


def _take_manifest(folder: Path, generation: str) -> bool:
    """Uncommit that generation, unless `latest` names it or a save is replacing it.

    The manifest is moved into a folder that is made before the checks. A save that begins after
    them removes that folder, in `call_off_pruning`, and so the move cannot take its new manifest.
    """
    destination = folder / f"anyzero-{generation}-pruned-{manifest.new_generation()}"
    with suppress(FileNotFoundError, manifest.DamageError):  # another job was quicker
        destination.mkdir()
        files = locks.files_by_generation(folder)
        is_busy = any(locks.is_running(folder, g, paths) for g, paths in files.items())
        if not (is_busy or _is_latest(folder)) and manifest.generation_in(folder) == generation:
            (folder / manifest.NAME).replace(destination / manifest.NAME)
            return True
    with suppress(OSError):
        destination.rmdir()
    return False


def call_off_pruning(folder: Path) -> None:
    """For a save that has just taken its lock in this folder."""
    for path in folder.glob("anyzero-*-pruned-*"):
        with suppress(OSError):  # if the old manifest is in it already, no harm is left to do
            path.rmdir()


def drop_copy_of_manifest(root: Path, pruned: Garbage) -> None:
    """On a host that has its own disk, and follows what rank 0 has pruned."""
    folder = root / pruned.tag
    with suppress(FileNotFoundError):
        (folder / manifest.NAME).replace(locks.lock_path(folder, pruned.generation))


def remove(root: Path, garbage: Garbage) -> None:
    folder, generation = root / garbage.tag, garbage.generation
    with suppress(FileNotFoundError):  # another host, or another job, was quicker
        durable.sync_folder(folder)  # no manifest on the disk may name a file that is gone
    paths = [p for at in (root, folder) for p in locks.files_by_generation(at).get(generation, [])]
    for path in sorted(paths, key=_is_mark):  # the marks last, in case this too is cut off
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif not (garbage.is_committed and path.suffix == ".safetensors"):
            path.unlink(missing_ok=True)
    with suppress(OSError):  # it stays if anything is left in it
        folder.rmdir()


def _is_mark(path: Path) -> bool:
    """Whether it is a lock file, or the place of a pruned manifest. Either shows unended work."""
    return not path.suffix


def _is_latest(folder: Path) -> bool:
    latest = latest_tag(folder.parent)
    return bool(latest and folder.resolve() == (folder.parent / latest).resolve())  # even by a link


def _looks_whole(folder: Path, found: manifest.Manifest) -> bool:
    try:
        Reader(folder, found).check_files()
    except (CheckpointError, OSError) as error:
        warn(f"keep_last does not count {folder}, so that an older checkpoint stays. {error}")
        return False
    return True
