"""ZeRO's one mechanism. Only the names here are public."""

from anyzero.zero.access import GatheredParameters

__all__ = ["GatheredParameters"]
