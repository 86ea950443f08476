"""Narrow master weights and optimizer state in a plan: their config keys, and their bytes."""

from typing import Any, NamedTuple

from anyzero.errors import ConfigError
from anyzero.hal.ops.narrow import SIGNED_STATE

_STATE_BYTES = {"fp32": 4, "bf16": 2, "fp8": SIGNED_STATE.block_bytes / SIGNED_STATE.block_size}


class NarrowState(NamedTuple):
    """Whether there are no fp32 master weights, and what the optimizer's state is kept in."""

    masters: bool = False
    state_dtype: str = "fp32"

    @staticmethod
    def named(masters: bool, state_dtype: str, dtype: str) -> "NarrowState":
        """`dtype` is what the model computes in."""
        if masters and dtype == "fp32":
            raise ConfigError("--narrow-masters needs --dtype bf16 or fp16.")
        if state_dtype.lower() not in _STATE_BYTES:
            raise ConfigError(
                f"--state-dtype is {state_dtype!r}. Use one of {', '.join(_STATE_BYTES)}."
            )
        return NarrowState(masters, state_dtype.lower())

    def add_keys(self, config: dict[str, Any], dtype: str) -> dict[str, Any]:
        if self.masters:
            config[dtype][f"{dtype}_master_weights_and_grads"] = True
        if self.state_dtype != "fp32":
            config["data_types"] = {"optimizer_state_dtype": self.state_dtype}
        return config

    @property
    def state_bytes(self) -> float:
        """For one value of the optimizer's state."""
        return _STATE_BYTES[self.state_dtype]

    def optimizer_bytes(self, state_tensors: int, dtype: str) -> float:
        """For one weight: its state, and its master if that is apart from it."""
        has_master = dtype != "fp32" and not self.masters
        return state_tensors * self.state_bytes + 4 * has_master

    def __str__(self) -> str:
        masters = ["no fp32 masters"] if self.masters else []
        state = [f"{self.state_dtype} state"] if self.state_dtype != "fp32" else []
        return ", ".join(masters + state)


WIDE = NarrowState()
