"""Choose the rule by which an optimizer is stepped on shards."""

from collections.abc import Sequence

from torch.optim import Optimizer

from anyzero.optim.classes import Lamb
from anyzero.optim.kinds import MUONS, kind_of
from anyzero.optim.rules.base import Rule
from anyzero.optim.rules.formulas import formula_of
from anyzero.optim.rules.fused import FusedRule
from anyzero.optim.rules.kernels import Kernels
from anyzero.optim.rules.torch_rule import TorchRule
from anyzero.optim.rules.whole_tensor import LambRule, MuonRule
from anyzero.optim.shards import FlatShard
from anyzero.zero.model import ShardedModel


def choose_rule(
    optimizer: Optimizer, shards: Sequence[FlatShard], model: ShardedModel, kernels: Kernels
) -> Rule:
    if kernels.step and (formula := formula_of(optimizer)):
        return FusedRule(optimizer, shards, formula, kernels.step)
    if model.policy.shards_optimizer and kind_of(optimizer) is Lamb:
        return LambRule(optimizer, shards, model.transport)
    if model.policy.shards_optimizer and kind_of(optimizer) in MUONS:
        return MuonRule(optimizer, shards)
    return TorchRule(optimizer, shards)
