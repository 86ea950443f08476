"""The file I/O op's contract, and its reference in plain Python."""

import ctypes
import errno
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from anyzero.hal.ops.checks import check_tensor
from anyzero.hal.ops.contracts import Op
from anyzero.hal.ops.open_file import Descriptors, OpenFile, StrPath, open_path, open_unnamed

END_OF_FILE = -1
_LARGEST_FILE = 2**63 - 1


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
    """Moves bytes between a contiguous host tensor and a file, at any offset, address and length.

    Requests in flight have no order. Until its `wait` returns, leave a request's tensor, the size
    of its storage and its part of the file alone.
    """

    device_type = "cpu"
    uses_direct_io: ClassVar[bool] = False

    def open(self, path: StrPath, *, writable: bool = False) -> OpenFile:
        """A writable file is made if it is missing, and is never truncated."""
        return open_path(path, writable=writable, direct=self.uses_direct_io)

    def open_temporary(self, folder: StrPath) -> OpenFile:
        """An empty file that has no name, so that it goes with the process, however that ends."""
        return open_unnamed(folder, direct=self.uses_direct_io)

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
    """Does the work before it returns, through the page cache."""

    def start(self, request: IORequest) -> Callable[[], int]:
        outcome = _move(request)
        return lambda: outcome


def _move(request: IORequest) -> int:
    memory = memoryview((ctypes.c_char * request.nbytes).from_address(request.address))
    call, done = os.pwritev if request.is_write else os.preadv, 0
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
