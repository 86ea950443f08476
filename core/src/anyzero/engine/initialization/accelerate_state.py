"""Have Accelerate begin a new accumulation after `load_state`, as an engine does after any load.

Accelerate decides when to step, by a count of micro-batches that it saves with each rank's random
state. On another mesh that count is for accumulations of another length, and new ranks get none.
"""

import sys
from functools import cache, wraps
from typing import Any

from anyzero.engine.engine import Engine
from anyzero.mesh.coordinator import Coordinator


def adapt_load_state() -> None:
    """From now on, if the program uses Accelerate."""
    if accelerator_type := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        _patch(accelerator_type)


@cache
def _patch(accelerator_type: Any) -> None:
    original = accelerator_type.load_state

    @wraps(original)
    def load_state(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(accelerator, *args, **kwargs)
        wrapper = getattr(accelerator, "deepspeed_engine_wrapped", None)
        if isinstance(getattr(wrapper, "engine", None), Engine):
            count = Coordinator.of().broadcast(accelerator.step)
            accelerator.step = count - count % accelerator.gradient_accumulation_steps
        return result

    accelerator_type.load_state = load_state
