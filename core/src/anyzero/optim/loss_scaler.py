"""The factor that keeps small gradients from vanishing in fp16."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from anyzero.config import Config
from anyzero.errors import AnyzeroError

_logger = logging.getLogger("anyzero")


class LossScaler:
    """The loss scale, which falls after overflows and rises again after a run of good steps."""

    def __init__(self, config: Config, device: torch.device) -> None:
        fp16 = self._settings = config.fp16
        is_needed = fp16.enabled or _autocasts_to_fp16(config, device)
        self.is_dynamic = is_needed and not fp16.loss_scale
        self.scale = (fp16.loss_scale or 2.0**fp16.initial_scale_power) if is_needed else 1.0
        self._good_steps = 0
        """Since the last overflow."""
        self._hysteresis = fp16.hysteresis
        """How many more overflows it takes to lower the scale."""

    @property
    def is_exhausted(self) -> bool:
        """Whether an overflow would have to lower the scale, which is at its floor."""
        at_floor = self.scale <= self._settings.min_loss_scale
        return self.is_dynamic and self._hysteresis <= 1 and at_floor

    def update(self, overflow: bool) -> None:
        if not self.is_dynamic:
            return
        settings = self._settings
        if overflow:
            if self._hysteresis > 1:
                self._hysteresis -= 1
            elif not self.is_exhausted:
                self.scale = max(self.scale / 2, settings.min_loss_scale)
            self._good_steps = 0
            return
        window_has_passed = self._good_steps and not self._good_steps % settings.loss_scale_window
        if window_has_passed:
            self.scale *= 2
        if window_has_passed or settings.consecutive_hysteresis:
            self._hysteresis = settings.hysteresis
        self._good_steps += 1

    def note_overflow(self, culprit: str) -> None:
        """Update the scale and say why the step was skipped, or raise if it can go no lower."""
        cause, tried = f"The gradient of {culprit} was infinite or NaN", self.scale
        if self.is_exhausted:
            raise AnyzeroError(
                f"{cause} with the loss scale at its floor, {tried:g}, so the step was skipped. "
                "Look for a diverging loss or an activation that overflows fp16, or train in bf16."
            )
        self.update(overflow=True)
        change = f" The loss scale was {tried:g}, and is now {self.scale:g}."
        _logger.warning("%s, so the step was skipped.%s", cause, change if self.is_dynamic else "")

    def state(self) -> dict[str, Any] | None:
        """`None` if the scale never changes, since it then follows from the config."""
        if not self.is_dynamic:
            return None
        return {"scale": self.scale, "good_steps": self._good_steps, "hysteresis": self._hysteresis}

    def load(self, state: Mapping[str, Any] | None) -> None:
        if state and self.is_dynamic:
            self.scale = float(state["scale"])
            self._good_steps, self._hysteresis = state["good_steps"], state["hysteresis"]


def _autocasts_to_fp16(config: Config, device: torch.device) -> bool:
    autocast = config.torch_autocast
    if autocast.enabled and autocast.dtype is None:
        return torch.get_autocast_dtype(device.type) == torch.float16
    return autocast.enabled and autocast.dtype == "fp16"
