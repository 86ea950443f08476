"""DeepSpeed's learning-rate schedules, with its arguments and its values, as torch schedulers."""

from anyzero.optim.schedules._cycles import LRRangeTest, OneCycle
from anyzero.optim.schedules._warmup import WarmupCosineLR, WarmupDecayLR, WarmupLR

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]

__all__ = [
    "VALID_LR_SCHEDULES",
    "LRRangeTest",
    "OneCycle",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
]
