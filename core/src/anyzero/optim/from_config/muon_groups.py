"""Split the config's parameters between Muon and its Adam, as DeepSpeed does."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from anyzero.errors import ConfigError
from anyzero.optim.classes.base import PlainOptimizer
from anyzero.optim.classes.muon import ADAM_DEFAULTS, MUON_DEFAULTS
from anyzero.optim.from_config.params import MuonParams

_NOT_HIDDEN = ("embed", "lm_head")


def muon_groups(
    params: MuonParams, parameters: Iterable[Any], model: nn.Module
) -> list[dict[str, Any]]:
    """Up to two groups for each one given. A group's own `use_muon` overrules the names."""
    if params.per_head_muon:
        raise ConfigError("optimizer.params.per_head_muon asks for what anyzero has not built.")
    names = {parameter: name.lower() for name, parameter in model.named_parameters()}
    given = params.given() | {"decoupled_weight_decay": params.adam_w_mode}

    def takes_muon(parameter: nn.Parameter, group: dict[str, Any]) -> bool:
        is_hidden = not any(word in names.get(parameter, "") for word in _NOT_HIDDEN)
        is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) >= 2
        return is_matrix and bool(group.get("use_muon", is_hidden))

    groups = []
    for group in PlainOptimizer(parameters, {}).param_groups:  # torch takes several forms
        for half, defaults in (("muon", MUON_DEFAULTS), ("adam", ADAM_DEFAULTS)):
            use_muon = half == "muon"
            members = [p for p in group["params"] if takes_muon(p, group) == use_muon]
            if members := [parameter for parameter in members if parameter.requires_grad]:
                rate = {"lr": given[f"{half}_lr"]} if f"{half}_lr" in given else {}
                settings = {k: v for k, v in (given | rate | group).items() if k in defaults}
                groups.append({"params": members, "use_muon": use_muon, **settings})
    return groups
