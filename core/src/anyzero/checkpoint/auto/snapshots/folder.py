"""A host's folder of one run's snapshots, in a file system that is kept in memory.

Each snapshot is a subfolder, named after its generation, with a checkpoint's manifest and those of
its files that this host has. After a restart, the subfolder `spare` has files of which only the
pages matter: fresh ones cost several times what a snapshot does.
"""

import json
import os
import secrets
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rich.filesize import decimal

from anyzero._launcher_link import job_folder
from anyzero.checkpoint.format import durable, manifest
from anyzero.errors import CheckpointError

SHARED_MEMORY = Path("/dev/shm")
SPARE = "spare"

_SUMMARY, _HOST = "summary.json", "host"


class Summary(NamedTuple):
    """What a restart must know of a snapshot to choose it. It is written last."""

    step: int
    saved_at: float
    follows: int
    """The step of the run's newest checkpoint at the time."""
    files: list[str]


class SnapshotFolder:
    """The folder, which the host's ranks share."""

    def __init__(self, auto_dir: Path, run_id: str) -> None:
        self._prefix = f"anyzero-snapshots-{manifest.checksum(os.fsencode(auto_dir))}"
        self.path = (job_folder() or SHARED_MEMORY) / f"{self._prefix}-{run_id}"

    def make(self) -> str:
        """Returns a name that is the same for just those ranks that see this very folder."""
        try:
            self.path.mkdir(mode=0o700, exist_ok=True)
            if self.path.lstat().st_uid != os.getuid():
                raise PermissionError(f"{self.path} belongs to another user.")
            with suppress(FileExistsError):  # a link is made whole at one stroke
                (self.path / _HOST).symlink_to(secrets.token_hex(8))
            return str((self.path / _HOST).readlink())
        except OSError as error:
            raise CheckpointError(
                f"checkpoint.snapshots needs a folder in {self.path.parent}. {error}"
            ) from error

    def survey(self) -> dict[str, Any]:
        """For each snapshot, the files that are here, and its summary if that is."""
        found = {}
        for folder in self._snapshots():
            summary = None
            with suppress(OSError, ValueError, TypeError):
                summary = Summary(**json.loads((folder / _SUMMARY).read_text()))
            found[folder.name] = [path.name for path in folder.iterdir()], summary
        return found

    def place_for(self, generation: str, name: str, recycled: str | None = None) -> Path:
        """A file's path. It takes over the file of that name in the `recycled` subfolder."""
        path = self.path / generation / name
        path.parent.mkdir(exist_ok=True)
        if recycled:
            with suppress(FileNotFoundError):
                (self.path / recycled / name).rename(path)
        return path

    def commit(self, generation: str, text: bytes, summary: Summary) -> None:
        """Call it once every host has all of its files."""
        self.place_for(generation, manifest.NAME).write_bytes(text)
        content = json.dumps(summary._asdict()).encode()
        durable.replace_file(self.path / generation / _SUMMARY, content, "new")

    def keep_only(self, generations: Collection[str], spares: Collection[str]) -> None:
        """Remove the other snapshots. Of their files, one of each name in `spares` is set aside."""
        for folder in self._snapshots():
            if folder.name in generations:
                continue
            (folder / _SUMMARY).unlink(missing_ok=True)
            for path in list(folder.iterdir()):
                if path.name in spares:
                    self.place_for(SPARE, path.name, recycled=folder.name)
                else:
                    path.unlink()
            with suppress(OSError):  # it holds the spares
                folder.rmdir()

    def remove_earlier_runs(self) -> None:
        """Those that had the same `auto_dir`, and were killed."""
        for folder in self.path.parent.glob(f"{self._prefix}-*"):
            if folder != self.path:
                shutil.rmtree(folder, ignore_errors=True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):  # another rank was quicker
            if not self._snapshots():
                self.remove()

    def room(self) -> int:
        """The bytes that this run's snapshots may take, with those that they have."""
        taken = sum(path.stat().st_size for f in self._snapshots() for path in f.iterdir())
        return shutil.disk_usage(self.path).free + taken

    def _snapshots(self) -> list[Path]:
        return [path for path in self.path.iterdir() if path.is_dir()]


def too_little_room(place: object, needed: int, room: int) -> str:
    return (
        f"checkpoint.snapshots needs {decimal(needed)} in {place}, which has room for "
        f"{decimal(room)}. Make it larger, as with Docker's --shm-size or with "
        "`mount -o remount,size=...`, or turn snapshots off."
    )
