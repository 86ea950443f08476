"""Send a snapshot's files to another host, and read those that only other hosts have."""

import mmap
import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from anyzero.checkpoint.auto.snapshots.folder import SnapshotFolder
from anyzero.checkpoint.format.manifest import Manifest
from anyzero.checkpoint.format.reader import Reader
from anyzero.errors import CheckpointError
from anyzero.mesh.store_channel import SILENCE_SECONDS
from anyzero.zero.agreement.wire import Connection, Introduction

_BLOCK_BYTES = 1 << 20


def serve(folder: SnapshotFolder, greeting: Any, caller: Connection) -> None:
    """Answer a rank of another host, until it hangs up."""
    while True:
        match caller.receive():
            case ["keep", generation, name, recycled, size]:
                caller.send(_receive_file(caller, folder, generation, name, recycled, size))
            case ["read", generation, name, offset, size]:
                data = _read(folder.path / generation / name, offset, size)
                caller.send(len(data))
                caller.send_bytes(memoryview(data))
            case _:
                return


def send_copies(peer: Introduction, paths: list[Path], recycled: str) -> None:
    """Have the peer's host keep these files too, in the pages of the `recycled` snapshot."""
    with closing(Connection.to(peer, "snapshots", SILENCE_SECONDS)) as line:
        for path in paths:
            with path.open("rb") as file:
                memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            line.send(["keep", path.parent.name, path.name, recycled, len(memory)])
            if not (failure := line.receive()):
                line.send_bytes(memory)
                failure = line.receive()
            if failure:
                raise CheckpointError(f"The host at {peer.host} could not keep a copy. {failure}")


class SnapshotReader(Reader):
    """A reader that asks other hosts for the files that this one lacks."""

    def __init__(
        self, folder: Path, manifest: Manifest, holders: Mapping[str, Introduction]
    ) -> None:
        """`holders` has a rank to ask for each of those files."""
        super().__init__(folder, manifest)
        self._holders = holders
        self._lines: dict[Introduction, Connection] = {}

    def close(self) -> None:
        while self._lines:
            self._lines.popitem()[1].close()

    def _check_file(self, name: str) -> None:
        if name not in self._holders:  # whatever is read of the others is verified all the same
            super()._check_file(name)

    def _fill(self, memory: memoryview, name: str, offset: int) -> bool:
        if (holder := self._holders.get(name)) is None:
            return super()._fill(memory, name, offset)
        if holder not in self._lines:
            self._lines[holder] = Connection.to(holder, "snapshots", SILENCE_SECONDS)
        line = self._lines[holder]
        line.send(["read", self.folder.name, name, offset, len(memory)])
        size: int = line.receive()
        line.receive_bytes(memory[:size])
        return size == len(memory)


def _receive_file(
    caller: Connection,
    folder: SnapshotFolder,
    generation: str,
    name: str,
    recycled: str,
    size: int,
) -> str | None:
    """Returns what went wrong, if there is no room for it. The caller then sends nothing."""
    try:
        path = folder.place_for(generation, name, recycled)
        path.touch()
        with path.open("r+b") as file:
            file.truncate(size)
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        return f"{folder.path.parent}: {error}"
    caller.send(None)
    block = memoryview(bytearray(min(size, _BLOCK_BYTES)))
    with path.open("r+b") as file:
        for start in range(0, size, _BLOCK_BYTES):
            caller.receive_bytes(part := block[: size - start])
            file.write(part)
    return None


def _read(path: Path, offset: int, size: int) -> bytes:
    """Too few bytes tell the reader that the file is damaged."""
    try:
        with path.open("rb") as file:
            return os.pread(file.fileno(), size, offset)
    except OSError:
        return b""
