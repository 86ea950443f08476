"""anyzero, under DeepSpeed's name."""

import sys as _sys

from anyzero.compat import importer as _importer

_importer.become_deepspeed(_sys.modules[__name__])
