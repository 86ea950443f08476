"""Choose the rule by which an optimizer is stepped on shards."""

from collections.abc import Sequence

from torch.optim import Optimizer

from anyzero.optim.classes import Lamb
from anyzero.optim.formulas import formula_of
from anyzero.optim.fused_rule import FusedRule
from anyzero.optim.kernels import Kernels
from anyzero.optim.kinds import MUONS, kind_of
from anyzero.optim.rule import Rule
from anyzero.optim.shards import Shard
from anyzero.optim.torch_rule import TorchRule
from anyzero.optim.whole_rules import LambRule, MuonRule
from anyzero.zero.sharded_model import ShardedModel


def choose_rule(
    optimizer: Optimizer, shards: Sequence[Shard], model: ShardedModel, kernels: Kernels
) -> Rule:
    if kernels.step and (formula := formula_of(optimizer)):
        return FusedRule(optimizer, shards, formula, kernels.step)
    if model.policy.shards_optimizer and kind_of(optimizer) is Lamb:
        return LambRule(optimizer, shards, model.transport)
    if model.policy.shards_optimizer and kind_of(optimizer) in MUONS:
        return MuonRule(optimizer, shards)
    return TorchRule(optimizer, shards)
