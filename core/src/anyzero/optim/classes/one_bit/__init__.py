"""1-bit Adam (Tang et al., 2021), 0/1 Adam (Lu et al., 2022) and 1-bit LAMB (Li et al., 2021).

While Adam's variance stands still, its step is linear in the gradient. Each rank can then add its
own gradient to the momentum, and the ranks average that instead, at one bit for each element.

What travels is the momentum over the root of the variance, which is the step itself. All elements
of a block then have about one size, so rounding harms none more than another.
"""

from anyzero.optim.classes.one_bit.adam import OneBitAdam
from anyzero.optim.classes.one_bit.base import OneBitOptimizer, is_apart
from anyzero.optim.classes.one_bit.lamb import OneBitLamb
from anyzero.optim.classes.one_bit.ranks import Ranks
from anyzero.optim.classes.one_bit.zero_one import ZeroOneAdam

__all__ = ["OneBitAdam", "OneBitLamb", "OneBitOptimizer", "Ranks", "ZeroOneAdam", "is_apart"]
