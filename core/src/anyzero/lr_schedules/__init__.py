"""DeepSpeed's learning-rate schedules, with its arguments and its values, as torch schedulers."""

from anyzero.lr_schedules._cycles import LRRangeTest, OneCycle
from anyzero.lr_schedules._warmup import WarmupCosineLR, WarmupDecayLR, WarmupLR

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]

__all__ = [
    "VALID_LR_SCHEDULES",
    "LRRangeTest",
    "OneCycle",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
]
