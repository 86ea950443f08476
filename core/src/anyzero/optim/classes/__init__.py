"""Optimizers that torch lacks, as plain torch optimizers. They work without an engine too."""

from anyzero.optim.classes.adam import Adam
from anyzero.optim.classes.lamb import Lamb
from anyzero.optim.classes.lion import Lion
from anyzero.optim.classes.muon import Muon
from anyzero.optim.classes.one_bit import OneBitAdam, OneBitLamb, ZeroOneAdam

__all__ = ["Adam", "Lamb", "Lion", "Muon", "OneBitAdam", "OneBitLamb", "ZeroOneAdam"]
