"""Write a checkpoint so that a crash at any point leaves the old one or the new one whole.

New files go beside the old. Replacing rank 0's manifest commits them; then `latest` moves; and only
then is anything old removed.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyzero.checkpoint.failures import failing_together, on_every_rank, on_rank_zero
from anyzero.checkpoint.format import durable, locks, manifest
from anyzero.checkpoint.format.folder import LATEST, SCRIPT
from anyzero.checkpoint.format.ranges import TensorRange, write_files
from anyzero.checkpoint.progress import Progress
from anyzero.checkpoint.save import housekeeping
from anyzero.checkpoint.save.housekeeping import Garbage
from anyzero.errors import CheckpointError, warn
from anyzero.hal.host import this_host
from anyzero.mesh.coordinator import Coordinator

Written = list[dict[str, Any]]
"""For each rank, the manifest's entries for its files."""

_SCRIPT_TEXT = b'''#!/usr/bin/env python3
"""Write this checkpoint's weights as a plain fp32 state dict. Run it with --help."""

from anyzero.utils.zero_to_fp32 import main

if __name__ == "__main__":
    main()
'''


@dataclass(frozen=True)
class SaveFolder:
    """The `save_dir` as this rank sees it, and the ranks that see the same one."""

    root: Path
    ranks: Sequence[int]
    """The first of them writes the manifest there, and removes old files."""

    @staticmethod
    def shared(root: Path, coordinator: Coordinator) -> "SaveFolder":
        """One folder for all the ranks."""
        return SaveFolder(root, range(coordinator.size))

    @staticmethod
    def on_each_host(root: Path, coordinator: Coordinator) -> "SaveFolder":
        """A folder on each host's own disk. Collective."""
        here = [this_host().machine, os.environ.get("GROUP_RANK"), str(root)]
        everyone = coordinator.exchange(here)
        return SaveFolder(root, [rank for rank, there in enumerate(everyone) if there == here])


@dataclass(frozen=True)
class Writer:
    """One rank's part in writing a checkpoint, and in committing it once all have written."""

    destination: SaveFolder
    tag: str
    draft: manifest.Manifest
    """The same on every rank, and without its files."""
    ranges: Sequence[TensorRange]
    coordinator: Coordinator
    save_latest: bool = True
    keep_last: int | None = None
    pruned_prefix: str = ""
    """`keep_last` counts and removes only checkpoints whose tags begin with it."""

    @property
    def root(self) -> Path:
        return self.destination.root

    @property
    def folder(self) -> Path:
        return self.root / self.tag

    def run(self) -> None:
        """Write the checkpoint, commit it, and remove what it replaces. Collective."""
        self._tidy(lambda: housekeeping.leftovers(self.root))
        try:
            with ExitStack() as held:
                on_rank_zero(self.coordinator, lambda: self._lock(held))
                written = on_every_rank(self.coordinator, self._write)
                self._once_per_folder(lambda: self._require_visible(written))
                on_rank_zero(self.coordinator, lambda: self._commit(written))
                self._once_per_folder(lambda: self._announce(written))
        except CheckpointError as error:
            self._tidy(self._own_failure)
            raise CheckpointError(f"{self.folder} could not be saved. {error}") from error
        self._tidy(self._superseded)
        if keep := self.keep_last:
            self._tidy(lambda: housekeeping.prune(self.root, self.draft, keep, self.pruned_prefix))

    def _once_per_folder(self, action: Callable[[], None]) -> None:
        with failing_together(self.coordinator):
            if self.coordinator.rank == self.destination.ranks[0]:
                action()

    def _lock(self, held: ExitStack) -> None:
        held.enter_context(locks.lock(self.folder, self.draft.generation))
        housekeeping.call_off_pruning(self.folder)

    def _write(self) -> dict[str, Any]:
        durable.make_folder(self.folder)
        total = sum(each.byte_count for each in self.ranges)
        progress = Progress(f"Saving {self.folder}", total, shown=self.coordinator.rank == 0)
        return write_files(self.folder, self._prefix, self.ranges, progress)

    def _require_visible(self, written: Written) -> None:
        for rank in self.destination.ranks:
            if absent := [name for name in written[rank] if not (self.folder / name).exists()]:
                raise CheckpointError(
                    f"Rank {self.coordinator.rank} cannot see {absent[0]}, which rank {rank} "
                    "wrote. Give every rank the same folder on a shared file system, or set "
                    "checkpoint.use_node_local_storage in the config."
                )

    def _commit(self, written: Written) -> None:
        files = {name: manifest.File(**file) for own in written for name, file in own.items()}
        text = manifest.dump(self.draft.model_copy(update={"files": files}))
        self._replace(self.folder / manifest.NAME, text)

    def _announce(self, written: Written) -> None:
        """Point `latest` at the committed checkpoint, and put the conversion script beside it."""
        if self.coordinator.rank != 0:  # a host with its own disk gets a copy of the manifest
            self._commit(written)
        if self.save_latest:
            self._replace(self.root / LATEST, self.tag.encode())
        script = self.root / SCRIPT
        if not script.is_file() or script.read_bytes() != _SCRIPT_TEXT:
            self._replace(script, _SCRIPT_TEXT)
            with suppress(OSError):  # not every file system has modes
                script.chmod(script.stat().st_mode | 0o111)

    def _replace(self, path: Path, content: bytes) -> None:
        durable.replace_file(path, content, self._prefix)

    @property
    def _prefix(self) -> str:
        return locks.file_prefix(self.draft.generation, self.coordinator.rank)

    def _own_failure(self) -> list[Garbage]:
        found = housekeeping.leftovers_in(self.folder, self.draft.generation)
        return [g for g in found if g.generation == self.draft.generation and not g.is_committed]

    def _superseded(self) -> list[Garbage]:
        return housekeeping.leftovers_in(self.folder, self.draft.generation)

    def _tidy(self, survey: Callable[[], list[Garbage]]) -> None:
        """Remove the files that `survey` finds. A failure is only a warning.

        Rank 0 surveys for every host, because its manifests are the ones that count.
        """

        def remove() -> None:
            for garbage in map(Garbage._make, found):
                if garbage.is_pruned and self.coordinator.rank != 0:
                    housekeeping.drop_copy_of_manifest(self.root, garbage)
                housekeeping.remove(self.root, garbage)

        try:
            if found := on_rank_zero(self.coordinator, survey):
                self._once_per_folder(remove)
        except CheckpointError as error:
            warn(f"Old files in {self.root} could not be removed. {error}")
