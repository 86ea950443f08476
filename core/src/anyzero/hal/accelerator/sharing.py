"""Which device a local rank gets, when there may be too few to go round."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from anyzero.errors import AcceleratorError

if TYPE_CHECKING:
    from anyzero.hal.accelerator import Accelerator

VARIABLE = "ANYZERO_SHARE_DEVICES"


def sharing_was_asked_for() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


def device_for(accelerator: Accelerator, local_rank: int, local_ranks: int) -> int:
    devices = accelerator.device_count()
    if local_ranks > devices and not (
        accelerator.ranks_can_share_device() or sharing_was_asked_for()
    ):
        raise AcceleratorError(
            f"This host runs {local_ranks} ranks, and they see {devices} {accelerator.device_type} "
            f"device(s). Start at most {devices}, make more devices visible, or set {VARIABLE}=1 "
            "to share them, with collectives through host memory."
        )
    return local_rank % devices
