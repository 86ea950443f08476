"""The file I/O op: the files that it opens, its contract, and its reference in plain Python."""

from __future__ import annotations

import ctypes
import errno
import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import torch

from anyzero.hal.ops.checks import check_tensor
from anyzero.hal.ops.interface import Op

END_OF_FILE = -1
_LARGEST_FILE = 2**63 - 1

StrPath = str | os.PathLike[str]


class Descriptors:
    """A file's descriptors. They close when nothing refers to them, so never under a request."""

    def __init__(self, buffered: int, direct: int | None) -> None:
        self.buffered = buffered
        self.direct = direct
        """The same file, opened for direct I/O, unless that was refused."""
        for descriptor in (buffered, direct):
            if descriptor is not None:
                weakref.finalize(self, os.close, descriptor).atexit = False


class OpenFile:
    """A file that an `AsyncIOOp` has opened. It is a context manager."""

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


@dataclass(frozen=True)
class IORequest:
    """One checked read or write. While it is referenced, its memory and descriptors stay valid."""

    is_write: bool
    descriptors: Descriptors
    offset: int
    address: int
    nbytes: int
    owners: tuple[torch.Tensor, torch.UntypedStorage]
    """Both, since a tensor can be given another storage."""


class IOHandle:
    """A read or write in flight. Dropping it, or exiting, waits for it and raises nothing."""

    def __init__(self, finish: Callable[[], int], action: str, file_name: str) -> None:
        self._finish, self._action, self._file_name = finish, action, file_name
        weakref.finalize(self, finish)

    def wait(self) -> None:
        """Return when it is done, or raise OSError. It may be called again."""
        if not (code := self._finish()):
            return
        if code == END_OF_FILE:
            code, cause = errno.EIO, "Short read, because the file ends too soon"
        elif code == errno.ECANCELED:
            cause = "Cancelled, because the process forked"
        else:
            cause = os.strerror(code)
        raise OSError(code, f"{cause}, while {self._action}", self._file_name)


class AsyncIOOp(Op, ABC):
    """The op that moves bytes between a contiguous host tensor and a file, with any alignment.

    Requests in flight have no order. Until its `wait` returns, leave a request's tensor, the size
    of its storage and its part of the file alone.
    """

    device_type = "cpu"
    uses_direct_io: ClassVar[bool] = False

    def open(self, path: StrPath, *, writable: bool = False) -> OpenFile:
        """A writable file is made if it is missing, and is never truncated."""
        return _open_path(path, writable=writable, direct=self.uses_direct_io)

    def open_temporary(self, folder: StrPath) -> OpenFile:
        """An empty file that has no name, so that it goes with the process, however that ends."""
        return _open_unnamed(folder, direct=self.uses_direct_io)

    def read(self, tensor: torch.Tensor, file: OpenFile, offset: int = 0) -> IOHandle:
        """Start to fill the whole tensor from `offset` bytes into the file."""
        return self._submit(tensor, file, offset, is_write=False)

    def write(self, tensor: torch.Tensor, file: OpenFile, offset: int = 0) -> IOHandle:
        """Start to write the tensor's bytes at `offset`. The file grows if it must."""
        return self._submit(tensor, file, offset, is_write=True)

    @abstractmethod
    def start(self, request: IORequest) -> Callable[[], int]:
        """Start it, and keep `request` referenced until it ends.

        Return a function that waits, and then gives 0, an errno, or -1 if the file ended too soon.
        """

    def _submit(
        self, tensor: torch.Tensor, file: OpenFile, offset: int, *, is_write: bool
    ) -> IOHandle:
        device = self._device_of("tensor", tensor)
        check_tensor("tensor", tensor, device=device, dtypes=[tensor.dtype])
        if not isinstance(file, OpenFile):
            raise TypeError(f"file must come from open or open_temporary, and it is {file!r}.")
        if not isinstance(offset, int):
            raise TypeError(f"offset must be an int, not {type(offset).__name__}.")
        nbytes, owners = tensor.nbytes, (tensor, tensor.untyped_storage())
        if not 0 <= offset <= _LARGEST_FILE - nbytes:
            raise ValueError(f"offset must be from 0 to {_LARGEST_FILE - nbytes}, not {offset}.")
        request = IORequest(is_write, file.descriptors, offset, tensor.data_ptr(), nbytes, owners)
        action = f"{'writing' if is_write else 'reading'} {nbytes} bytes at offset {offset}"
        return IOHandle(self.start(request), action, file.name)


class ReferenceAsyncIO(AsyncIOOp):
    """File I/O in plain Python. It does the work before it returns, through the page cache."""

    def start(self, request: IORequest) -> Callable[[], int]:
        outcome = _move(request)
        return lambda: outcome


def _move(request: IORequest) -> int:
    memory = memoryview((ctypes.c_char * request.nbytes).from_address(request.address))
    call = os.pwritev if request.is_write else os.preadv
    done = 0
    while done < request.nbytes:
        piece = memory[done : done + (1 << 30)]  # macOS refuses 2 GiB at once
        try:
            moved = call(request.descriptors.buffered, [piece], request.offset + done)
        except OSError as error:
            return error.errno or errno.EIO
        if not moved:
            return errno.ENOSPC if request.is_write else END_OF_FILE
        done += moved
    return 0


def _open_path(path: StrPath, *, writable: bool, direct: bool) -> OpenFile:
    access = os.O_RDWR if writable else os.O_RDONLY
    descriptor = os.open(path, access | (os.O_CREAT if writable else 0), 0o666)
    return _adopt(descriptor, path, access, direct)


def _open_unnamed(folder: StrPath, *, direct: bool) -> OpenFile:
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
