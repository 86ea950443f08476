"""DeepSpeed's helpers that tell experts from other parameters. The engine needs none of them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from anyzero.compat.moe.layer import MoE
from anyzero.errors import ConfigError

__all__ = [
    "configure_moe_param_groups",
    "has_moe_layers",
    "is_moe_param",
    "is_moe_param_group",
    "split_params_grads_into_shared_and_expert_params",
    "split_params_into_different_moe_groups_for_optimizer",
    "split_params_into_shared_and_expert_params",
]


def has_moe_layers(m: nn.Module) -> tuple[bool, int]:
    """Whether the model has an `MoE`, and how many experts the first one has."""
    count = next((each.num_experts for each in m.modules() if isinstance(each, MoE)), 0)
    return count > 0, count


def is_moe_param(param: torch.Tensor) -> bool:
    """Whether it has the mark that DeepSpeed and Megatron give to an expert's parameters."""
    return not getattr(param, "allreduce", True)


def is_moe_param_group(param_group: dict[str, Any]) -> bool:
    return bool(param_group.get("moe"))


def split_params_into_shared_and_expert_params(
    params: Iterable[nn.Parameter],
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    given = list(params)
    return [p for p in given if not is_moe_param(p)], [p for p in given if is_moe_param(p)]


def split_params_grads_into_shared_and_expert_params(
    group: Iterable[nn.Parameter],
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The gradients that are in `.grad`, in their parameters' dtypes."""
    shared, of_experts = (
        [p.grad.to(p.dtype) for p in parameters if p.grad is not None]
        for parameters in split_params_into_shared_and_expert_params(group)
    )
    return shared, of_experts


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: dict[str, Any] | Iterable[dict[str, Any]], max_group_size: float = 178956971
) -> list[dict[str, Any]]:
    """The groups without their experts, and then groups of those, which are marked `moe`.

    `max_group_size` changes nothing, since a group's size takes no memory here.
    """
    shared_groups, expert_groups = [], []
    for group in [param_groups] if isinstance(param_groups, dict) else param_groups:
        shared, of_experts = split_params_into_shared_and_expert_params(group["params"])
        shared_groups.append(group | {"params": shared})
        for name in dict.fromkeys(map(_group_name, of_experts)):
            members = [p for p in of_experts if _group_name(p) == name]
            expert_groups.append(group | {"name": name, "moe": True, "params": members})
    return shared_groups + expert_groups


def configure_moe_param_groups(model_parameters: Iterable[Any]) -> list[dict[str, Any]]:
    """Parameters or groups, as groups in which the experts are apart."""
    given = list(model_parameters)
    if all(isinstance(each, torch.Tensor) for each in given):
        given = [{"params": given, "name": "dense-params"}]
    if not all(isinstance(each, dict) for each in given):
        raise TypeError("model_parameters must be all tensors, or all dicts that are groups.")
    if any("moe" in group for group in given):
        return given
    return split_params_into_different_moe_groups_for_optimizer(given)


def _group_name(parameter: torch.Tensor) -> str:
    name: str | None = getattr(parameter, "group_name", None)
    if name is None:
        raise ConfigError(
            "A parameter is marked as one rank's own expert, but is not of an MoE layer. Build "
            "the experts with MoE, or give every rank all of them and use expert parallelism."
        )
    return name
