"""Let transformers load a model under `zero.Init` although the config asks for tensor parallelism.

It refuses to rename or fuse weights in such a load, lest the layers be split already. Here they are
split only in `initialize`, when the load is over.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

_LOAD = "_load_state_dict_into_zero3_model"


def allow_weight_conversions() -> None:
    """From now on, if the program has imported transformers' models."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if (load := getattr(modeling, _LOAD, None)) and not hasattr(load, "sees_no_split"):
        setattr(modeling, _LOAD, _seeing_no_split(load))


def _seeing_no_split(load: Callable[..., Any]) -> Callable[..., Any]:
    integration: Any = sys.modules["transformers.integrations.deepspeed"]

    @wraps(load)
    def load_unsplit(*args: Any, **kwargs: Any) -> Any:
        config_of = integration.deepspeed_config
        integration.deepspeed_config = lambda: {**(config_of() or {}), "tensor_parallel": {}}
        try:
            return load(*args, **kwargs)
        finally:
            integration.deepspeed_config = config_of

    vars(load_unsplit)["sees_no_split"] = True
    return load_unsplit
