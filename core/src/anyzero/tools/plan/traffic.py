"""What ZeRO sends in a step, and how long a rank waits for it."""

from typing import NamedTuple

from anyzero.tools.plan.cluster import Cluster, Group


class Ring(NamedTuple):
    """One all-gather or reduce-scatter, of that share of a rank's parameters."""

    group: Group
    share: float = 1


class Rings(NamedTuple):
    """The collectives of one ZeRO stage."""

    gather: list[Ring]
    """Of weights, in each forward and in each backward."""
    reduction: list[Ring]
    """Of gradients. From stage 2 it is in each backward, and otherwise once in a step."""
    after_step: list[Ring]
    """Of the new weights."""

    @property
    def sent(self) -> float:
        """By each rank in a step of one micro-batch, as a multiple of its parameters' bytes."""
        rings = 2 * self.gather + self.reduction + self.after_step
        return sum(ring.share * (1 - 1 / ring.group.size) for ring in rings)


def rings_of(stage: int, shards: Group, hpz: int | None = None) -> Rings:
    """`hpz` is the size of the groups that each keep all the weights, at stage 3."""
    if stage == 0:
        return Rings([], [Ring(shards)] * 2, [])  # an all-reduce's two halves
    if stage < 3:
        return Rings([], [Ring(shards)], [Ring(shards)])
    size = hpz or shards.size
    within = Ring(Group(size, shards.stride))
    across = Ring(Group(shards.size // size, shards.stride * size), share=1 / size)
    return Rings([within], [within, across], [across])


class Payload(NamedTuple):
    """The whole bytes of the parameters that one group of ranks shards."""

    weights: float
    trained_weights: float
    gradients: float
    calls: float
    """The units, or the buckets, in which they travel."""


class Traffic(NamedTuple):
    """The seconds that each of the `Rings` takes with nothing beside it."""

    gather: float = 0
    reduction: float = 0
    after_step: float = 0
    ends: float = 0
    """Of those, the first gather and the last reduction, which have nothing to overlap."""

    @staticmethod
    def of(cluster: Cluster, rings: Rings, payload: Payload) -> "Traffic":
        def seconds(each: list[Ring], nbytes: float) -> float:
            if not nbytes:
                return 0
            return sum(cluster.ring_seconds(r.group, r.share * nbytes, payload.calls) for r in each)

        gather = seconds(rings.gather, payload.weights)
        reduction = seconds(rings.reduction, payload.gradients)
        after_step = seconds(rings.after_step, payload.trained_weights)
        return Traffic(gather, reduction, after_step, (gather + reduction) / max(payload.calls, 1))

    def waits(self, forward: float, backward: float) -> tuple[float, float]:
        """What it adds to a forward and to a backward that take so long, and run beside it."""
        in_forward = max(0, self.gather - forward)
        in_backward = max(0, self.gather + self.reduction - backward)
        return in_forward, max(in_backward, self.ends - in_forward)
