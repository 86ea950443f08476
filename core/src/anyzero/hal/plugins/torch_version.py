"""What torch was built for. A probe can ask this without the seconds that importing torch takes."""

import runpy
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from anyzero.hal.plugins.spec import NoDevice


def torch_build() -> dict[str, Any]:
    """The members of `torch.version`."""
    imported = sys.modules.get("torch.version")
    return vars(imported) if imported else _read_version_file()


@cache
def _read_version_file() -> dict[str, Any]:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise NoDevice("torch is not installed")
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))
