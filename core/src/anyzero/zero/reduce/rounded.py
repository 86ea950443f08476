"""The reduction that `zero_quantized_gradients` gives a flat."""

from anyzero.zero.encoded.feedback import Feedback
from anyzero.zero.encoded.reduction import EncodedReduction
from anyzero.zero.params.flat import Flat
from anyzero.zero.plan.encodings import ERRORS, GRADIENTS


def rounded_reduction(flat: Flat) -> EncodedReduction | None:
    """`None` if its gradients travel exactly."""
    if not flat.plan.rounds.gradients:
        return None
    loco = flat.context.policy.config.zero_optimization.zeropp_loco_param
    own = range(flat.layout.size)[flat.shard_range]
    return EncodedReduction(
        flat.context.transport,
        flat.group,
        flat.layout.size,
        GRADIENTS,
        to_all=flat.owns_all,
        feedback=None if loco is None else Feedback(ERRORS, loco.err_beta, loco.reset_T),
        padding=[position - own.start for position in flat.layout.padding() if position in own],
    )
