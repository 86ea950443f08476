"""DeepSpeed's helpers that tell parameters apart by their marks, or make split ones whole."""

from collections.abc import Iterable

import torch
from torch import nn

from anyzero.zero import GatheredParameters, ZeroParamStatus


def is_zero_param(parameter: object) -> bool:
    """Whether it is a stage-3 parameter, whole at this moment or not."""
    return isinstance(parameter, torch.Tensor) and hasattr(parameter, "ds_id")


def get_inactive_params(param_list: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that must be gathered before they are read."""
    return [p for p in param_list if getattr(p, "ds_status", None) is ZeroParamStatus.NOT_AVAILABLE]


class GatherReplacedLayerParams(GatheredParameters):
    """Make split parameters whole inside a `with` block, and keep what rank 0 writes to them."""

    def __init__(
        self, params: torch.Tensor | Iterable[torch.Tensor], module: nn.Module, enabled: bool = True
    ) -> None:
        super().__init__(params, modifier_rank=0, enabled=enabled)
