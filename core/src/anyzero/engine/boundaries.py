"""Check that the ranks of a split model end each accumulation with the same micro-batch.

Such ranks run in lockstep. If one stepped while another ran its next forward, each would wait in a
collective that the other never makes. So they compare first, on the host, and no device waits.
"""

from collections.abc import Iterable

from anyzero.parallel.calls import Call, require_same_call
from anyzero.parallel.splitting import Splitting
from anyzero.zero.model import ShardedModel


class BoundaryCheck:
    """One engine's comparison of its ranks' places in an accumulation. Its calls are collective."""

    def __init__(self, sharded: ShardedModel, kinds: Iterable[Splitting]) -> None:
        self._accumulation, self._coordinator = sharded.accumulation, sharded.transport.coordinator
        self._compares_job = sharded.policy.config.ranks_may_diverge
        self._roll_calls = [kind.roll_call for kind in kinds if kind.roll_call]
        """Those of groups that also meet before each forward, and so notice a skipped call."""

    def before_backward(self) -> None:
        """The step would be too late: below stage 2, only the last backward sends gradients."""
        call = Call.LAST_BACKWARD if self._accumulation.at_boundary else Call.BACKWARD
        for roll_call in self._roll_calls:
            roll_call(call)
        if self._compares_job and self._accumulation.accumulation_steps > 1:
            names = self._coordinator.exchange(call.name)
            require_same_call({rank: Call[name] for rank, name in enumerate(names)})

    def before_update(self) -> None:
        for roll_call in self._roll_calls:
            roll_call(Call.STEP)
