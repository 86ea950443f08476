"""The files that the file I/O op reads and writes."""

from __future__ import annotations

import os
import tempfile
import weakref
from contextlib import suppress

StrPath = str | os.PathLike[str]


class Descriptors:
    """They close when nothing refers to them, so never under a request that is in flight."""

    def __init__(self, buffered: int, direct: int | None) -> None:
        self.buffered = buffered
        self.direct = direct
        """The same file, opened for direct I/O, unless that was refused."""
        for descriptor in (buffered,) if direct is None else (buffered, direct):
            weakref.finalize(self, os.close, descriptor).atexit = False


class OpenFile:
    """What an `AsyncIOOp`'s `open` and `open_temporary` return. It is a context manager."""

    def __init__(self, name: str, descriptors: Descriptors) -> None:
        self.name = name
        """What errors call it: its path, or the folder of a temporary file."""
        self.is_direct = descriptors.direct is not None
        """Whether whole pages go past the page cache."""
        self._descriptors: Descriptors | None = descriptors

    @property
    def descriptors(self) -> Descriptors:
        if self._descriptors is None:
            raise ValueError(f"The file ({self.name}) has been closed.")
        return self._descriptors

    def fileno(self) -> int:
        """The buffered descriptor, for calls such as `os.fsync`."""
        return self.descriptors.buffered

    def reserve(self, nbytes: int) -> None:
        """Make the file at least this long. Except on macOS, the disk's space is claimed now."""
        try:
            if nbytes and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.fileno(), 0, nbytes)
            elif nbytes > os.fstat(self.fileno()).st_size:
                os.ftruncate(self.fileno(), nbytes)
        except OSError as error:
            problem = f"{error.strerror}, while reserving {nbytes} bytes"
            raise OSError(error.errno, problem, self.name) from None

    def close(self) -> None:
        """Requests in flight go on, and hold the file open until they are waited for."""
        self._descriptors = None

    def __enter__(self) -> OpenFile:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_path(path: StrPath, *, writable: bool, direct: bool) -> OpenFile:
    access = os.O_RDWR if writable else os.O_RDONLY
    descriptor = os.open(path, access | (os.O_CREAT if writable else 0), 0o666)
    return _adopt(descriptor, path, access, direct)


def open_unnamed(folder: StrPath, *, direct: bool) -> OpenFile:
    with tempfile.TemporaryFile(dir=folder, prefix="anyzero-") as file:
        return _adopt(os.dup(file.fileno()), folder, os.O_RDWR, direct)


def _adopt(buffered: int, name: StrPath, access: int, try_direct: bool) -> OpenFile:
    direct = None
    if try_direct and hasattr(os, "O_DIRECT"):
        with suppress(OSError):
            direct = os.open(f"/proc/self/fd/{buffered}", access | os.O_DIRECT)
            # Reading ahead of a head or tail would cache pages that direct writes are changing.
            os.posix_fadvise(buffered, 0, 0, os.POSIX_FADV_RANDOM)
    return OpenFile(os.fspath(name), Descriptors(buffered, direct))
