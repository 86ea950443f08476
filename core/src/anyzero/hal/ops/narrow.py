"""The step on narrow state: master weights in 16 bits, and optimizer state in 16 or 8.

The arithmetic is a `StepOp`'s, in fp32. Each result is then rounded up or down at random, so that
it is right on average, and changes that are too small to store still add up.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from anyzero.hal.ops.checks import FLOATS, check_tensor
from anyzero.hal.ops.codec import BlockFormat, Noise
from anyzero.hal.ops.interface import Chunk, Op, StepControl, StepOp, check_step

STATE_BLOCK = 32
"""How many values of 8-bit state share a scale."""

SIGNED_STATE = BlockFormat("fp8_e4m3", STATE_BLOCK)
SQUARED_STATE = BlockFormat("fp8_e5m2", STATE_BLOCK)


def state_format(name: str) -> BlockFormat:
    """The records in which the state of that name is kept in 8 bits.

    They decode as any others do. But each scale is a power of two, so that a value which does not
    change is not rounded again when its block's largest does. Squares need the wider range.
    """
    return SQUARED_STATE if name in ("exp_avg_sq", "sum") else SIGNED_STATE


class NoiseOffsets:
    """For each segment, what is added to a position in the shard before that is hashed to noise.

    They tie an element's noise to its place in its parameter, whichever shard it lies in.
    """

    def __init__(self, offsets: Iterable[int], device: torch.device | str = "cpu") -> None:
        self.values = tuple((offset + (1 << 31)) % (1 << 32) - (1 << 31) for offset in offsets)
        self.tensor = torch.tensor(self.values, dtype=torch.int32, device=device)
        """The same on the device, for kernels."""


class NarrowStepOp(Op, ABC):
    """What `step` does, on a chunk whose master or state is narrower than fp32.

    The master is fp32, bf16 or fp16. The state is all fp32, all bf16, or all uint8 records in each
    name's `state_format`. With records, the chunk and each segment start on a block, and the chunk
    ends on one. The weights, if there are any, get the master after it has been rounded.
    """

    def __call__(
        self,
        step: StepOp[Any],
        chunk: Chunk,
        control: StepControl,
        groups: Sequence[Any],
        offsets: NoiseOffsets,
        seed: int,
    ) -> None:
        """Give each step another `seed`."""
        device, length = self._device_of("master", chunk.master), chunk.master.numel()
        check_tensor("master", chunk.master, device=device, dtypes=FLOATS)
        check_step(step, chunk, control, groups, device)
        dtypes = [torch.float32, torch.bfloat16, torch.uint8]
        if has_records(chunk):
            _check_blocks(chunk, control)
            length = SIGNED_STATE.nbytes(length)
        for state in chunk.state:
            check_tensor("state", state, device=device, dtypes=dtypes, length=length)
            dtypes = [state.dtype]
        count = len(control.segments)
        check_tensor("offsets", offsets.tensor, device=device, dtypes=[torch.int32], length=count)
        self.run(step, chunk, control, groups, offsets, Noise.of(seed).key)

    @abstractmethod
    def run(
        self,
        step: StepOp[Any],
        chunk: Chunk,
        control: StepControl,
        groups: Sequence[Any],
        offsets: NoiseOffsets,
        key: int,
    ) -> None:
        """A kernel takes only its `rule` from `step`. `key` is that of the codec's `Noise`."""


def has_records(chunk: Chunk) -> bool:
    return any(getattr(state, "dtype", None) == torch.uint8 for state in chunk.state)


def narrow_arguments(
    chunk: Chunk, offsets: NoiseOffsets, key: int, dtype_codes: Mapping[torch.dtype, Any]
) -> tuple[object, ...]:
    """What a kernel needs besides `step_addresses`, as `NarrowArguments` in `narrow_call.h`."""
    kinds = [torch.float32, torch.bfloat16, torch.uint8]
    state_kind = kinds.index(chunk.state[0].dtype) if chunk.state else 0
    return int(dtype_codes[chunk.master.dtype]), state_kind, offsets.tensor.data_ptr(), key


def _check_blocks(chunk: Chunk, control: StepControl) -> None:
    starts = (start for start, stop, _ in control.segments.rows if start < stop)
    if any(place % STATE_BLOCK for place in (chunk.offset, chunk.master.numel(), *starts)):
        raise ValueError(
            "With 8-bit state, the chunk's offset and length, and each segment's start, must be "
            f"multiples of {STATE_BLOCK}."
        )
