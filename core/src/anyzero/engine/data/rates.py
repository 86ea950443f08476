"""Keep a restarted script's empty passes from changing the learning rates."""

import torch
from torch.optim import Optimizer


class ResumedRates:
    """The learning rates that a checkpoint has restored.

    A script that steps a scheduler of its own after each epoch also steps it after each empty pass.
    That decays the rates a second time, so they are put back when the script has caught up.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._restored = self._present()
        self._at_first_pass: list[float | None] | None = None

    def note_pass(self) -> None:
        if self._at_first_pass is None:
            self._at_first_pass = self._present()

    def restore(self) -> None:
        """Unless no pass has changed them: rates that the script set before its loop stay."""
        if self._present() == self._at_first_pass:
            return
        for group, rate in zip(self._optimizer.param_groups, self._restored, strict=False):
            if rate is None:
                continue
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _present(self) -> list[float | None]:
        rates = (group.get("lr") for group in self._optimizer.param_groups)
        return [None if rate is None else float(rate) for rate in rates]
