"""What master weights and optimizer state are kept in, when the config asks for less than fp32."""

import torch

from anyzero.config import Config
from anyzero.hal.ops.narrow import SIGNED_STATE

_STORED_AS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.uint8}


def stored_state_dtype(config: Config) -> torch.dtype:
    """That of the fused step's arrays of state. uint8 stands for records of 8-bit values."""
    return _STORED_AS[config.optimizer_state_dtype]


def state_bytes(config: Config, length: int, exact_dtype: torch.dtype = torch.float32) -> int:
    """What one tensor of state takes, for so many weights."""
    stored = stored_state_dtype(config)
    if stored == torch.uint8:
        return SIGNED_STATE.nbytes(length)
    return length * (exact_dtype if stored == torch.float32 else stored).itemsize
