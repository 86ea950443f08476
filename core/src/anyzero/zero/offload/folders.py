"""Refuse an `nvme_path` that cannot hold what it would be given."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anyzero.errors import ConfigError


def disk_of(folder: Path) -> int:
    return _nearest(folder).stat().st_dev


def _nearest(folder: Path) -> Path:
    """`Path.exists` would raise inside a folder that may not be entered."""
    return next(filter(os.path.exists, (folder.absolute(), *folder.absolute().parents)))


def check_folder(key: str, folder: Path, needed_bytes: int) -> None:
    """It is made if it is missing."""
    free_bytes = shutil.disk_usage(_nearest(folder)).free
    with refusing_folder(key, folder, f"{needed_bytes:,} bytes, and {free_bytes:,} are free"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if needed_bytes > free_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def refusing_folder(key: str, folder: Path, need: str) -> Iterator[None]:
    """Turn the body's failure to take space in the folder into a `ConfigError`."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        problem = "is too small" if is_full else f"cannot be written to ({error.strerror})"
        raise ConfigError(
            f"{key}.nvme_path is {str(folder)!r}, which {problem}: the ranks of this host need "
            f"{need}. Give it another folder."
        ) from None
