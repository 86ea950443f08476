"""Check each real step of an unknown optimizer against what its trial showed."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from torch.optim import Optimizer

from anyzero.errors import AnyzeroError, warn
from anyzero.mesh.coordinator import Coordinator, Failure
from anyzero.optim.probe.needs import Need
from anyzero.optim.probe.trace import Trace


class Guard:
    """What stops an optimizer that comes to need more of the model than this rank gives it.

    A trial cannot show what a step does only on some data. The guard also keeps the groups'
    settings the same on every rank.
    """

    def __init__(self, optimizer: Optimizer, need: Need, coordinator: Coordinator) -> None:
        self._optimizer, self._need, self._coordinator = optimizer, need, coordinator
        self._name = type(optimizer).__name__
        self._has_warned = False

    def step(self, step: Callable[[], None], trace: Trace, own_groups: Collection[int]) -> None:
        """Run the step. `own_groups` have a parameter on this rank. Collective."""
        groups = self._optimizer.param_groups

        def changes() -> list[dict[str, Any] | None]:
            before = [_numbers_of(group) for group in groups]
            with trace:
                step()
            self.check(trace, "step")
            return [
                {k: v for k, v in _numbers_of(group).items() if before[index].get(k) != v}
                if index in own_groups
                else None
                for index, group in enumerate(groups)
            ]

        everyone = self._coordinator.run(changes, self._explain)
        for group, reports in zip(groups, zip(*everyone, strict=True), strict=True):
            changed = [report for report in reports if report is not None]
            if len({str(sorted(report.items())) for report in changed}) > 1:
                self._refuse("step", "leaves each rank with other settings in its groups")
            group.update(changed[0] if changed else {})

    def check(self, trace: Trace, method: str) -> None:
        """Raise if what the trace saw has made the weights or the state wrong."""
        if trace.has_coupled:
            self._refuse(method, "combines several parameters")
        # An owner has whole tensors, but what another method reads of them stays on that rank.
        if self._need is Need.TENSORS and (method == "step" or not trace.has_read):
            return
        if self._need is Need.ELEMENTS and (operator := trace.mixed_into_tensors_by):
            self._refuse(method, f"runs {operator} on whole tensors")
        if self._need is Need.ELEMENTS and trace.has_written_since:
            self._refuse(method, f"updates by the result of {trace.mixed_by} on whole tensors")
        if trace.mixed_by and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._name}.{method} has run {trace.mixed_by} on only this rank's part of the "
                "parameters or their state. For whole values, use stage 0, or "
                "safe_get_full_optimizer_state from anyzero.utils."
            )

    def _refuse(self, method: str, deed: str) -> NoReturn:
        raise AnyzeroError(
            f"{self._name} cannot step on flat shards: its {method} {deed}, which its trial "
            "steps gave no sign of. Use stage 0."
        )

    def _explain(self, failures: list[Failure], own: Exception | None) -> Exception:
        first = failures[0]
        return own or AnyzeroError(f"{self._name}.step failed on rank {first.rank}. {first}")


def _numbers_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if type(value) in (bool, int, float)}
