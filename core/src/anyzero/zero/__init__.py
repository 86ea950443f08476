"""ZeRO's one mechanism. Only the names here are public."""

from anyzero.zero.gathered_parameters import GatheredParameters
from anyzero.zero.init.context import Init
from anyzero.zero.params.marks import ZeroParamStatus
from anyzero.zero.plan.external import register_external_parameter, unregister_external_parameter

__all__ = [
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "register_external_parameter",
    "unregister_external_parameter",
]
