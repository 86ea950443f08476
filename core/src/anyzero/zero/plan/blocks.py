"""Which features keep or send a flat in blocks, and so need its parameters to start on one."""

import math

from anyzero.config import Config
from anyzero.hal.ops.narrow import STATE_BLOCK

BLOCK_SIZE = 128
"""The values that share one scale, unless a feature says otherwise."""


def block_size(config: Config, *, trainable: bool) -> int:
    """What a flat's offsets and its shards' length must be multiples of. 1 if nothing asks.

    No block then spans two parameters or two shards. So a parameter has the same blocks, and is
    rounded in the same way, on any number of ranks.
    """
    zero, asked = config.zero_optimization, list[int]()
    if zero.rounds_weights:
        asked.append(BLOCK_SIZE)
    if trainable and zero.zero_quantized_gradients:
        asked.append(BLOCK_SIZE)
    if trainable and config.optimizer_state_dtype == "fp8":
        asked.append(STATE_BLOCK)
    return math.lcm(*asked)
