"""Get a model's quantised layers ready for an engine, or refuse them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import calling_frame, has_own_dispatch
from anyzero.config import Config
from anyzero.errors import ConfigError, warn
from anyzero.zero.params.packed import Scales
from anyzero.zero.quantised import bitsandbytes


def prepare_quantised(model: nn.Module, config: Config, device: torch.device) -> None:
    """The model computes as before, even if no engine is made after all. It is not collective."""
    _refuse_unshardable(model)
    shards_weights = config.zero_optimization.stage == 3
    for layer in model.modules():
        if (weight := bitsandbytes.quantised_weight(layer)) is not None:
            bitsandbytes.take_over(layer, weight, shards_scales=shards_weights)
            if not weight.is_packed:
                weight.quantise(device)
                bitsandbytes.take_over(layer, weight, shards_scales=shards_weights)
            bitsandbytes.register_the_rest(layer, weight)
    if shards_weights:
        _warn_of_buffers(model)
        if any(isinstance(parameter, Scales) for parameter in model.parameters()):
            vars(model)["named_parameters"] = partial(_named_parameters, model)


def _named_parameters(
    model: nn.Module, *args: Any, **kwargs: Any
) -> Iterator[tuple[str, nn.Parameter]]:
    """Only anyzero is shown the scales. Trainers send each name to a server, which has none."""
    named = type(model).named_parameters(model, *args, **kwargs)
    caller = calling_frame(outside=__name__)
    if caller.f_code is nn.Module.parameters.__code__ and caller.f_back:
        caller = caller.f_back
    if caller.f_globals.get("__name__", "").startswith("anyzero."):
        return named
    return ((name, parameter) for name, parameter in named if not isinstance(parameter, Scales))


def _refuse_unshardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if has_own_dispatch(parameter) and not hasattr(parameter, "device_mesh"):
            library = type(parameter).__module__.partition(".")[0]
            raise ConfigError(
                f"{name} is a {type(parameter).__name__} of {library}, which keeps its values in "
                "other tensors, so it cannot be sharded. Quantise with bitsandbytes, as by "
                "BitsAndBytesConfig(load_in_4bit=True), or load the model without quantisation."
            )
        if bitsandbytes.is_repacked(parameter):
            raise ConfigError(
                f"bitsandbytes has repacked {name} for inference on this CPU, and it can no longer "
                "pass a gradient on. Load the model again, and do not run it in eval mode until "
                "after initialize."
            )


def _warn_of_buffers(model: nn.Module) -> None:
    names = (name for name, _ in model.named_buffers() if name.rpartition(".")[2] == "qweight")
    if name := next(names, None):
        warn(
            f"{name} is a buffer, as the weights of GPTQ and AWQ are, so every rank keeps all such "
            "weights whole, even at stage 3. Weights that bitsandbytes has quantised are sharded."
        )
