"""glibc's heap, from which torch's host tensors come. Other C libraries are left as they are."""

import ctypes
import os
import platform
from contextlib import suppress
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 256 << 20
# Setting either limit stops glibc from raising this one by itself, so it gets its highest value.
_MAPPED_FROM_BYTES = 32 << 20


def give_back_free_memory() -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@cache
def keep_free_memory() -> None:
    """Keep more of what a backward frees, which the next step would have to fault in again."""
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ
        for name in ("TRIM_THRESHOLD", "MMAP_THRESHOLD", "MMAP_MAX", "TOP_PAD")
    )
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, _MAPPED_FROM_BYTES):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
