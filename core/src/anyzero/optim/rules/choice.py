"""Choose the rule by which an optimizer is stepped on shards."""

from collections.abc import Sequence

from torch.optim import Optimizer

from anyzero.errors import warn
from anyzero.optim.classes import Lamb
from anyzero.optim.kinds import MUONS, is_known, kind_of
from anyzero.optim.probe.needs import Need, judge
from anyzero.optim.rules.base import Rule
from anyzero.optim.rules.formulas import formula_of
from anyzero.optim.rules.fused import FusedRule
from anyzero.optim.rules.guard import Guard
from anyzero.optim.rules.kernels import Kernels
from anyzero.optim.rules.owners import OwnerRule
from anyzero.optim.rules.torch_rule import TorchRule
from anyzero.optim.rules.whole_tensor import LambRule, MuonRule
from anyzero.optim.shards import FlatShard, are_whole
from anyzero.zero.model import ShardedModel


def choose_rule(
    optimizer: Optimizer, shards: Sequence[FlatShard], model: ShardedModel, kernels: Kernels
) -> Rule:
    """It is collective for an optimizer that is not known."""
    if kernels.step and (formula := formula_of(optimizer)):
        return FusedRule(optimizer, shards, formula, kernels.step, model.updates)
    if model.policy.shards_optimizer and kind_of(optimizer) is Lamb:
        return LambRule(optimizer, shards, model.transport)
    if model.policy.shards_optimizer and kind_of(optimizer) in MUONS:
        return MuonRule(optimizer, shards)
    if is_known(optimizer):
        return TorchRule(optimizer, shards)
    # bitsandbytes finds the parameters that it is to treat otherwise by identity, and only once.
    if callable(find_overrides := getattr(optimizer, "check_overrides", None)):
        find_overrides()
    if are_whole(shards):
        return TorchRule(optimizer, shards)
    transport = model.transport
    need, reason = max(transport.coordinator.exchange(list(judge(optimizer, transport.device))))
    if need == Need.EVERYTHING:
        warn(
            f"{type(optimizer).__name__} cannot step on flat shards, nor on one tensor at a time: "
            f"{reason}. So every rank steps the whole model, and keeps all of the optimizer's "
            "state. To save that memory, use an optimizer that treats each tensor by itself."
        )
        return OwnerRule(optimizer, shards, transport, guard=None)
    guard = Guard(optimizer, Need(need), transport.coordinator)
    if need == Need.TENSORS:
        return OwnerRule(optimizer, shards, transport, guard)
    return TorchRule(optimizer, shards, guard)
