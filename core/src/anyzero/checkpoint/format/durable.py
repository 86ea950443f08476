"""Writing files that outlast a crash."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which is synced to the disk when the block ends."""
    try:
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def replace_file(path: Path, content: bytes, temporary_prefix: str) -> None:
    """Write it under a temporary name, and then rename it."""
    temporary = path.with_name(f"{temporary_prefix}-{path.name}.tmp")
    try:
        with new_file(temporary) as file:
            file.write(content)
        rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def rename(temporary: Path, path: Path) -> None:
    try:
        temporary.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP):
            raise
        raise OSError(
            error.errno,
            f"The file system at {path.parent} cannot rename a file, which is how a save becomes "
            "whole at one stroke. Mounts of object stores, such as Mountpoint for S3, often "
            "cannot. Save to a disk, and copy the folder from there.",
        ) from error


def make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


def start_writeback(file: BinaryIO, offset: int, length: int) -> None:
    """Set the disk to work on a range now, while the next is hashed, and not only at the sync."""
    if advise := getattr(os, "posix_fadvise", None):
        advise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)
