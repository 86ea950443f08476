"""Hear of each parameter of a bitsandbytes model as transformers' `from_pretrained` loads it.

transformers enters no `zero.Init` for such a model. It builds it on the meta device between two
calls of its quantiser, and then reads, quantises and assigns one parameter at a time.
"""

import os
import weakref
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from anyzero._imports import when_imported

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


class Load(Protocol):
    """What is told of one model's loading. It must not keep the model alive."""

    def take(self, module: nn.Module, name: str, parameter: nn.Parameter, path: str) -> None:
        """The parameter has its values, and is about to be assigned. `path` is its full name."""

    def finish(self) -> None: ...


Begin = Callable[[nn.Module, str, dict[str, Any] | None], Load | None]
"""It gets the empty model, the name of what is loaded, and transformers' stage-3 config if any."""

_loads = weakref.WeakKeyDictionary[nn.Module, tuple[Load, str]]()
"""For each module that is being loaded, with its name."""
_restorers = weakref.WeakKeyDictionary[nn.Module, Callable[[], object]]()


@cache
def follow_loads(begin: Begin) -> None:
    """From now on. It costs nothing until transformers turns to bitsandbytes."""
    when_imported("transformers.integrations.bitsandbytes", lambda: _patch(begin))


def _patch(begin: Begin) -> None:
    register_module_parameter_registration_hook(_note_parameter)
    for bits in (4, 8):
        home = import_module(f"transformers.quantizers.quantizer_bnb_{bits}bit")
        quantiser = getattr(home, f"Bnb{bits}BitHfQuantizer")
        quantiser.preprocess_model = _starting(quantiser.preprocess_model, begin)
        quantiser.postprocess_model = _finishing(quantiser.postprocess_model)


def _starting(preprocess: Callable[..., Any], begin: Begin) -> Callable[..., Any]:
    @wraps(preprocess)
    def preprocess_model(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = preprocess(self, model, *args, **kwargs)
        integration = import_module("transformers.integrations.deepspeed")
        config = (
            integration.deepspeed_config() if integration.is_deepspeed_zero3_enabled() else None
        )
        # Not the whole path, which may be a different one on each host.
        source = Path(model.config.name_or_path).name
        if load := begin(model, f"{type(model).__name__} from {source}", config):
            _loads.update({module: (load, name) for name, module in model.named_modules()})
            _skip_warm_up()
            # Or its threads would read a quantised checkpoint faster than it is sharded.
            _restorers[model] = weakref.finalize(model, _set, os.environ.get(_ONE_AT_A_TIME))
            _set("1")
        return result

    return preprocess_model


def _finishing(postprocess: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(postprocess)
    def postprocess_model(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = postprocess(self, model, *args, **kwargs)
        if model in _loads:
            load, _ = _loads[model]
            for module in model.modules():
                _loads.pop(module, None)
            _restorers.pop(model)()
            load.finish()
        return result

    return postprocess_model


def _note_parameter(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    # Those that the checkpoint lacks have no values yet, and come in another order on each rank.
    if _loads and module in _loads and getattr(parameter, "_is_hf_initialized", False):
        assert parameter is not None
        load, path = _loads[module]
        load.take(module, name, parameter, f"{path}.{name}".lstrip("."))


@cache
def _skip_warm_up() -> None:
    """transformers starts by allocating the whole model's bytes on the device, to save time."""
    modeling: Any = import_module("transformers.modeling_utils")
    if warm_up := getattr(modeling, "caching_allocator_warmup", None):
        modeling.caching_allocator_warmup = lambda model, *args, **kwargs: (
            None if model in _loads else warm_up(model, *args, **kwargs)
        )


def _set(value: str | None) -> None:
    if value is None:
        os.environ.pop(_ONE_AT_A_TIME, None)
    else:
        os.environ[_ONE_AT_A_TIME] = value
