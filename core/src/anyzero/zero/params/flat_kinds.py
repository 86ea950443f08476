"""The choice between the three ways in which a flat's weights become whole."""

from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.offload.places import Place
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.flat import Flat, FlatContext
from anyzero.zero.params.gathered import GatheredFlat
from anyzero.zero.params.mapped import MappedFlat
from anyzero.zero.params.resident import ResidentFlat
from anyzero.zero.plan.blueprint import FlatPlan


def make_flat(plan: FlatPlan, group: ShardGroup, context: FlatContext) -> Flat:
    """Take over the plan's parameters, in the kind of flat that suits them. Collective."""
    transport, is_resident = context.transport, plan.unit is None
    if not is_resident and plan.places.weights is Place.DEVICE:
        partition_bytes = plan.layout.size // group.within.size * plan.dtype.itemsize
        if shared := transport.allocate_shared(partition_bytes, group.within):
            return MappedFlat(plan, group, context, shared)
    whole = WholeBuffer(plan.layout, plan.dtype, transport.device, context.pool)
    return (ResidentFlat if is_resident else GatheredFlat)(plan, group, context, whole)
