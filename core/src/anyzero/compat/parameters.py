"""DeepSpeed's helpers that tell parameters apart by their marks, or make split ones whole."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from anyzero.errors import ConfigError
from anyzero.zero import GatheredParameters, ZeroParamStatus


def is_zero_param(parameter: object) -> bool:
    """Whether it is a stage-3 parameter, whole at this moment or not."""
    return isinstance(parameter, torch.Tensor) and hasattr(parameter, "ds_id")


def get_inactive_params(param_list: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that must be gathered before they are read."""
    return [p for p in param_list if getattr(p, "ds_status", None) is ZeroParamStatus.NOT_AVAILABLE]


def is_moe_param(param: torch.Tensor) -> bool:
    """Whether it has the mark that DeepSpeed and Megatron give to one rank's own expert."""
    return not getattr(param, "allreduce", True)


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: dict[str, Any] | Iterable[dict[str, Any]], max_group_size: float = 178956971
) -> list[dict[str, Any]]:
    """The groups as a list. Scripts call it whether or not their model has experts."""
    given = [param_groups] if isinstance(param_groups, dict) else param_groups
    groups = [group | {"params": list(group["params"])} for group in given]
    if any(is_moe_param(parameter) for group in groups for parameter in group["params"]):
        raise ConfigError(
            "A parameter is marked as one rank's own expert, and expert parallelism is not built. "
            "Give every rank all the experts, as ordinary modules."
        )
    return groups


class GatherReplacedLayerParams(GatheredParameters):
    """Make split parameters whole inside a `with` block, and keep what rank 0 writes to them."""

    def __init__(
        self, params: torch.Tensor | Iterable[torch.Tensor], module: nn.Module, enabled: bool = True
    ) -> None:
        super().__init__(params, modifier_rank=0, enabled=enabled)
