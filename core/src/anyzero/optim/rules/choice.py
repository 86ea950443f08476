"""Choose the rule by which an optimizer is stepped on shards."""

from collections.abc import Sequence

from torch.optim import Optimizer

from anyzero.errors import warn
from anyzero.optim.classes import Lamb
from anyzero.optim.classes.one_bit import OneBitOptimizer
from anyzero.optim.kinds import MUONS, is_known, kind_of
from anyzero.optim.probe.needs import Need, judge
from anyzero.optim.rules.base import Rule
from anyzero.optim.rules.formulas import formula_of
from anyzero.optim.rules.fused import FusedRule
from anyzero.optim.rules.guard import Guard
from anyzero.optim.rules.kernels import Kernels
from anyzero.optim.rules.one_bit import OneBitRule
from anyzero.optim.rules.owners import OwnerRule
from anyzero.optim.rules.routes import routes_to_unsplit, routes_within_shard_groups
from anyzero.optim.rules.torch_rule import TorchRule
from anyzero.optim.rules.whole_tensor import LambRule, MuonRule, cuts_a_matrix
from anyzero.optim.shards import FlatShard, are_whole
from anyzero.zero.model import ShardedModel


def choose_rule(
    optimizer: Optimizer, shards: Sequence[FlatShard], model: ShardedModel, kernels: Kernels
) -> Rule:
    """It is collective for an optimizer that is not known."""
    if kernels.step and (formula := formula_of(optimizer)):
        return FusedRule(optimizer, shards, formula, kernels.step, model.updates)
    if isinstance(optimizer, OneBitOptimizer):
        return OneBitRule(optimizer, shards, model.reducer)
    transport, splits = model.transport, model.specs.splits
    params = [param for shard in shards for param in shard.params]
    has_parts = model.policy.shards_optimizer or bool(splits)
    if has_parts and kind_of(optimizer) is Lamb:
        return LambRule(optimizer, shards, transport)
    if has_parts and kind_of(optimizer) in MUONS:
        cut = [p for p in params if p.parameter in splits and cuts_a_matrix(splits[p.parameter])]
        return MuonRule(optimizer, shards, routes_to_unsplit(cut, splits, transport) if cut else {})
    if is_known(optimizer):
        return TorchRule(optimizer, shards)
    # bitsandbytes finds the parameters that it is to treat otherwise by identity, and only once.
    if callable(find_overrides := getattr(optimizer, "check_overrides", None)):
        find_overrides()
    if are_whole(shards) and not splits:
        return TorchRule(optimizer, shards)
    need, reason = max(transport.coordinator.exchange(list(judge(optimizer, transport.device))))
    if need == Need.EVERYTHING:
        warn(
            f"{type(optimizer).__name__} cannot step on flat shards, nor on one tensor at a time: "
            f"{reason}. So every rank steps the whole model, and keeps all of the optimizer's "
            "state. To save that memory, use an optimizer that treats each tensor by itself."
        )
        return OwnerRule(optimizer, shards, routes_within_shard_groups(params, transport), None)
    guard = Guard(optimizer, Need(need), transport.coordinator)
    if need == Need.TENSORS and splits:
        routes = routes_to_unsplit(params, splits, transport)
        return OwnerRule(optimizer, shards, routes, guard, keeps_unsplit_state=True)
    if need == Need.TENSORS:
        return OwnerRule(optimizer, shards, routes_within_shard_groups(params, transport), guard)
    return TorchRule(optimizer, shards, guard)
