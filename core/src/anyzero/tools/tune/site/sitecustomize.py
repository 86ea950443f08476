"""Begin a trial before the script's first line. The tuner puts this folder on PYTHONPATH.

A script for the Trainer makes its arguments, and so reads its config, before it imports anyzero.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

# The module of this name that Python would otherwise have run.
_others = [folder for folder in sys.path if Path(folder).parts[-2:] != ("tune", "site")]
if (_spec := PathFinder.find_spec("sitecustomize", _others)) and _spec.loader:
    _spec.loader.exec_module(module_from_spec(_spec))

if "ANYZERO_TRIAL" in os.environ:
    with suppress(ImportError):  # the command may use another Python too
        import_module("anyzero")
