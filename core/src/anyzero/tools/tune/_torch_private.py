"""The private torch names that the tuner relies on."""

import sys
from collections.abc import Callable
from typing import Any


def replace_archive_opener(opener: Callable[[Any], Any]) -> Any:
    """Have `torch.save` open its path or file with another function, and return the old one."""
    names = vars(sys.modules["torch.serialization"])
    original, names["_open_zipfile_writer"] = names["_open_zipfile_writer"], opener
    return original
