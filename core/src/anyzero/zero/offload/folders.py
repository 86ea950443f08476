"""Refuse an `nvme_path` that cannot hold what it would be given."""

import os
import shutil
import tempfile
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
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        problem = "is too small" if needed_bytes > free_bytes else None
    except OSError as error:
        problem = f"cannot be written to ({error.strerror})"
    if problem:
        raise ConfigError(
            f"{key}.nvme_path is {str(folder)!r}, which {problem}: the ranks of this host need "
            f"{needed_bytes:,} bytes, and {free_bytes:,} are free. Give it another folder."
        )
