"""ZeRO's one mechanism. Only the names here are public."""

from anyzero.zero.access import GatheredParameters
from anyzero.zero.external import register_external_parameter, unregister_external_parameter
from anyzero.zero.init import Init
from anyzero.zero.marks import ZeroParamStatus

__all__ = [
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "register_external_parameter",
    "unregister_external_parameter",
]
