"""Rows of integers in a `.bin` file with an `.idx` beside it, as DeepSpeed's analyzer writes them.

The `.idx` has a header, then each row's length as int32, each row's byte offset as int64, and the
first row of each document as int64. The `.bin` has the rows end to end.
"""

import os
import struct
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyzero.errors import ConfigError

Integers = NDArray[Any]
Prefix = str | os.PathLike[str]

_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the dtype, rows and documents
_MAGIC = b"MMIDIDX\x00\x00"
_DTYPES = dict(enumerate(map(np.dtype, ("u1", "i1", "i2", "i4", "i8", "u2", "u4", "u8")), start=1))


class IndexedRows:
    """The rows of one pair of files. `path` is their name without its ending."""

    def __init__(self, path: Prefix, skip_warmup: bool = False) -> None:
        try:
            with Path(f"{path}.idx").open("rb") as file:
                magic, version, code, rows, _ = _HEADER.unpack(file.read(_HEADER.size))
                if (magic, version) != (_MAGIC, 1) or code not in _DTYPES:
                    raise ValueError("it is of another format")
                if _HEADER.size + 12 * rows > os.fstat(file.fileno()).st_size:
                    raise ValueError("it is cut short")
                self.sizes: Integers = np.fromfile(file, "<i4", rows)
            self.dtype = _DTYPES[code]
            self._starts = np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])
            count = int(self._starts[-1])
            self.values: Integers = (
                np.memmap(f"{path}.bin", self.dtype, "r", shape=count)
                if count
                else np.empty(0, self.dtype)
            )
            """All the rows, end to end."""
        except (OSError, ValueError, struct.error) as error:
            raise ConfigError(
                f"{path}.idx and {path}.bin cannot be read as an index: {error}. Give the path "
                "without its ending, or run the DataAnalyzer again."
            ) from None

    @staticmethod
    def exists(path: Prefix) -> bool:
        return Path(f"{path}.idx").exists() and Path(f"{path}.bin").exists()

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        row = range(len(self))[row]
        return self.values[self._starts[row] : self._starts[row + 1]]


def write_rows(path: Prefix, values: Integers, sizes: Integers | None = None) -> None:
    """Write values as rows of those sizes, by default of one each, in the narrowest dtype."""
    sizes = np.ones(len(values), np.int32) if sizes is None else np.asarray(sizes, np.int32)
    least, most = int(values.min(initial=0)), int(values.max(initial=0))
    dtype = np.min_scalar_type(min(least, -most - 1) if least < 0 else most)
    code = next(code for code, each in _DTYPES.items() if each == dtype)
    offsets = (np.cumsum(sizes, dtype=np.int64) - sizes) * dtype.itemsize
    header = _HEADER.pack(_MAGIC, 1, code, len(sizes), 2)
    documents = np.array([0, len(sizes)], np.int64)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    _replace(f"{path}.bin", values.astype(dtype).tobytes())
    _replace(f"{path}.idx", header + sizes.tobytes() + offsets.tobytes() + documents.tobytes())


def _replace(path: str, content: bytes) -> None:
    """A reader never sees a part of it."""
    draft = Path(f"{path}.{uuid.uuid4().hex}.tmp")
    draft.write_bytes(content)
    draft.replace(path)
