"""DeepSpeed's op builders by name. Asking for one selects the accelerator."""

from typing import Any

from anyzero.hal.accelerator import get_accelerator, get_host_accelerator


def __getattr__(name: str) -> Any:
    if not name.endswith("Builder"):
        raise AttributeError(name)
    runs_on_host = name.startswith(("CPU", "AsyncIO"))
    return (get_host_accelerator() if runs_on_host else get_accelerator()).get_op_builder(name)
