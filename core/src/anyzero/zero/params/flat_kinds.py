"""The choice between the ways in which a flat's weights become whole."""

from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.offload.places import Place
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.encoded import EncodedFlat
from anyzero.zero.params.flat import Flat, FlatContext
from anyzero.zero.params.gathered import GatheredFlat
from anyzero.zero.params.mapped import MappedFlat
from anyzero.zero.params.resident import ResidentFlat
from anyzero.zero.params.rounded import RoundedGatheredFlat, RoundedResidentFlat
from anyzero.zero.plan.blueprint import FlatPlan

_WORTH_A_PAGE = 1 << 20  # elements


def make_flat(plan: FlatPlan, group: ShardGroup, context: FlatContext) -> Flat:
    """Take over the plan's parameters, in the kind of flat that suits them. Collective."""
    if plan.format:
        return EncodedFlat(plan, group, context, make_flat)
    transport, is_resident = context.transport, plan.unit is None
    if not is_resident and plan.places.weights is Place.DEVICE and not plan.rounds.weights:
        partition_bytes = plan.layout.size // group.within.size * plan.dtype.itemsize
        if shared := transport.allocate_shared(partition_bytes, group.within):
            return MappedFlat(plan, group, context, shared)
    starts_page = None
    is_read_ahead = context.tiers.reads_ahead and plan.places.weights is Place.DISK
    if is_read_ahead and context.policy.device_is_host and plan.layout.size >= _WORTH_A_PAGE:
        starts_page = group.partition_of(plan.layout.size).start  # so the disk can fill it directly
    whole = WholeBuffer(plan.layout, plan.dtype, transport.device, context.pool, starts_page)
    if plan.rounds.weights:
        kind = RoundedResidentFlat if is_resident else RoundedGatheredFlat
        return kind(plan, group, context, whole)
    return (ResidentFlat if is_resident else GatheredFlat)(plan, group, context, whole)
