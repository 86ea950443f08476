"""The fused step on narrow master weights or state, and the noise with which it rounds."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.config import Config
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_host_accelerator
from anyzero.hal.ops import Chunk, NoiseOffsets, StepControl, StepOp
from anyzero.optim.rules.formulas import formula_of
from anyzero.optim.rules.kernels import load_narrow_op
from anyzero.optim.shards import FlatShard, ParamShard
from anyzero.zero.offload.places import Place


class NarrowStep:
    """The step of one shard that has narrow master weights or state.

    An element's noise depends only on the seed, the count of steps, its parameter's name and its
    place in that parameter. So ranks that have copies of it round alike, and so does a resumed run.
    """

    def __init__(self, shard: FlatShard) -> None:
        flat = shard.gradient.flat
        transport, is_on_device = flat.context.transport, flat.places.optimizer is Place.DEVICE
        self._op = load_narrow_op(transport.accelerator if is_on_device else get_host_accelerator())
        device = transport.device if is_on_device else "cpu"
        self._offsets = NoiseOffsets(map(_noise_offset, shard.params), device)
        self._seed = flat.context.policy.config.data_types.rounding_seed

    def bind(
        self, step: StepOp[Any], control: StepControl, groups: Sequence[Any], applied_steps: int
    ) -> Callable[[Chunk], None]:
        """What updates each of the shard's chunks in this step."""
        seed = self._seed << 32 | applied_steps
        return partial(
            self._op, step, control=control, groups=groups, offsets=self._offsets, seed=seed
        )


def is_narrow(shard: FlatShard) -> bool:
    flat = shard.gradient.flat
    has_narrow_state = flat.context.policy.config.optimizer_state_dtype != "fp32"
    return has_narrow_state or flat.plan.master_dtype != torch.float32


def check_narrow_state(config: Config, optimizer: Optimizer | None) -> None:
    """Only the fused step rounds at random. With any other, small updates would be lost."""
    if optimizer and config.narrow_keys and not formula_of(optimizer):
        raise ConfigError(
            f"Narrow state is not built for this {type(optimizer).__name__}, so switch off "
            f"{' and '.join(config.narrow_keys)}. It is built for Adam, AdamW, Lion, Adagrad and "
            "SGD, without amsgrad or maximize, on parameters in fp32, bf16 or fp16."
        )


def _noise_offset(param: ParamShard) -> int:
    name = param.segment.name.replace("_orig_mod.", "")  # which torch.compile adds
    shift: int = param.in_parameter.start - param.in_shard.start
    return zlib.crc32(name.encode()) + shift
