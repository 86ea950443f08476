"""The environment variables that matter, and keeping the secret ones out of the report."""

import os
import re
from collections.abc import Iterable
from typing import Any

from anyzero.hal.plugins.hints import KNOWN_BACKENDS

HIDDEN = "<hidden>"

_HARMLESS = """
    DS_ACCELERATOR ANYZERO_CPU_COLLECTIVES ANYZERO_CPU_SIMD
    RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT GLOO_SOCKET_IFNAME
    OMP_NUM_THREADS MKL_NUM_THREADS CXX CMAKE_GENERATOR LD_LIBRARY_PATH LD_PRELOAD PYTHONPATH
""".split()
_PREFIXES = ("ANYZERO_", "GLOO_", "OMP_", "KMP_", "TORCH_", "PYTORCH_")

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASS|_PWD|KEY|CRED|AUTH(?!OR_)|COOKIE|PRIVATE|LICEN[CS]E"
    r"|(_|^)(PAT|PIN|DSN)$",
    re.IGNORECASE,
)
_SETTING = re.compile(r"[\d.,-]{0,8}|true|false|on|off|auto|info|warn|trace|detail", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_SHORTEST_SECRET = 6  # hiding every "1" or "true" would leave the report unreadable
_OUR_WORDS = ("available", "no-device", "failed", "native", "reference")


def variables_that_matter(names: Iterable[str], prefixes: Iterable[str]) -> dict[str, str]:
    """A name cannot prove a value harmless, so one known only by prefix shows just a setting."""
    harmless, families = {*_HARMLESS, *names}, {*_PREFIXES, *filter(None, prefixes)}
    for known in KNOWN_BACKENDS.values():
        harmless.update(known.visible_devices)
        families.update(known.variable_prefixes)
    shown = {}
    for name, value in sorted(os.environ.items()):
        if name in harmless or name.startswith(tuple(families)):
            safe = name in harmless or _SETTING.fullmatch(value)
            shown[name] = value if safe and not _SECRET_NAME.search(name) else HIDDEN
    return shown


def without_secrets(data: Any) -> Any:
    """A copy of JSON-like data with the environment's secrets hidden, for errors may quote them."""
    spellings = {
        spelling
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name)
        for spelling in (repr(value)[1:-1], *value.splitlines())
        if len(spelling) >= _SHORTEST_SECRET and spelling not in _OUR_WORDS
    }
    return _hide(data, sorted(spellings, key=len, reverse=True))


def _hide(data: Any, secrets: list[str]) -> Any:
    if isinstance(data, dict):
        return {key: _hide(value, secrets) for key, value in data.items()}
    if isinstance(data, list):
        return [_hide(item, secrets) for item in data]
    if isinstance(data, str):
        for secret in secrets:
            data = data.replace(secret, HIDDEN)
        return _URL_CREDENTIALS.sub(HIDDEN, data)
    return data
