"""Adapt transformers' `from_pretrained` to `zero.Init`.

With a stage-3 config, transformers builds the model in shards and fills them by itself. Without
one it knows nothing of a `zero.Init` block around it. It builds the model on the meta device and
assigns one parameter after another, so each is sharded here as it is assigned.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from anyzero._imports import when_imported
from anyzero.zero.init.construction import Construction

_MODELING = "transformers.modeling_utils"
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"

Current = Callable[[], Construction | None]
"""It gives the block that the program is in."""


@cache
def adapt_from_pretrained(current: Current) -> None:
    """From now on. It costs nothing until the program imports transformers' models."""
    when_imported(_MODELING, partial(_patch, current))


def _patch(current: Current) -> None:
    modeling: Any = sys.modules[_MODELING]

    def wrap(home: object, name: str, wrapper: Callable[..., Any]) -> None:
        if original := getattr(home, name, None):

            @wraps(original)
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            setattr(home, name, wrapped)

    def in_block(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if construction := current():
                return wrapper(construction, original, *args, **kwargs)
            return original(*args, **kwargs)

        return choose

    wrap(modeling, "_load_state_dict_into_zero3_model", _load_as_if_unsplit)
    wrap(modeling, "convert_and_load_state_dict_in_model", in_block(_load_in_shards))
    wrap(modeling.PreTrainedModel, "_move_missing_keys_from_meta_to_device", in_block(_add_missing))
    # It would allocate the whole model's bytes on the device, to save time.
    wrap(modeling, "caching_allocator_warmup", in_block(lambda *args, **kwargs: None))


def _load_as_if_unsplit(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers refuses to rename or fuse weights if the config asks for tensor parallelism.

    It fears that the layers are split already. Here they are split only by `initialize`.
    """
    integration: Any = sys.modules["transformers.integrations.deepspeed"]
    config_of = integration.deepspeed_config
    integration.deepspeed_config = lambda: {**(config_of() or {}), "tensor_parallel": {}}
    try:
        return load(*args, **kwargs)
    finally:
        integration.deepspeed_config = config_of


def _load_in_shards(
    construction: Construction, load: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    if getattr(model, "is_quantized", False):  # a `QuantisedLoad` follows it
        return load(model, *args, **kwargs)
    paths = {module: path for path, module in model.named_modules()}

    def shard(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if module in paths and parameter is not None:
            construction.shard_now(module, name, parameter, f"{paths[module]}.{name}".lstrip("."))

    with _reading_one_at_a_time(), register_module_parameter_registration_hook(shard):
        return load(model, *args, **kwargs)


def _add_missing(
    _: Construction, add: Callable[..., Any], model: Any, keys: Any, *args: Any, **kwargs: Any
) -> None:
    """transformers makes what the files lack in the order of a set, which differs between ranks."""
    for some in [{key} for key in sorted(keys)] or [keys]:
        add(model, some, *args, **kwargs)


@contextmanager
def _reading_one_at_a_time() -> Iterator[None]:
    """Or transformers' threads would read the files faster than they are sharded."""
    earlier, os.environ[_ONE_AT_A_TIME] = os.environ.get(_ONE_AT_A_TIME), "1"
    try:
        yield
    finally:
        if earlier is None:
            del os.environ[_ONE_AT_A_TIME]
        else:
            os.environ[_ONE_AT_A_TIME] = earlier
