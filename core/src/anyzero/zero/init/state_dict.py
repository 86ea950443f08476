"""The state dict of a model that `zero.Init` has sharded, until `initialize` takes the model.

Its entries are empty. But libraries copy them to the host on every rank, as TRL does to hash a
model, and would then take all models of one architecture for the same. So `.cpu()` gathers.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from anyzero.errors import warn
from anyzero.mesh.coordinator import all_come
from anyzero.zero.early_shard import early_shard_of
from anyzero.zero.params.placeholder import is_placeholder
from anyzero.zero.quantised.bitsandbytes import state_dict_key

_CALL = ".cpu() of a state dict's entry"


def gather_when_copied(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """A `state_dict` hook."""
    for name, parameter in module.named_parameters(recurse=False):
        entry, shard = state.get(prefix + state_dict_key(name)), early_shard_of(parameter)
        if entry is not None and entry is not parameter and shard and is_placeholder(entry):
            vars(entry)["cpu"] = partial(_whole_on_host, parameter)


def _whole_on_host(parameter: nn.Parameter, **options: Any) -> torch.Tensor:
    if (shard := early_shard_of(parameter)) and all_come(_CALL, shard.transport.coordinator):
        with shard.transport.together(f"{_CALL}, {shard.name}"):
            return shard.exact_values().cpu(**options)
    if is_placeholder(parameter):
        warn(
            "A sharded parameter was copied to the host from a state dict, and the copy is empty. "
            "Make that copy on every rank and before initialize, or take the state dict inside "
            "`with anyzero.zero.GatheredParameters(model.parameters()):`."
        )
    return parameter.detach().cpu(**options)
