"""The op interface: the builder that loads an op, and what each op takes and does.

An op is one piece of arithmetic that a backend may have a kernel for. An implementation overrides
`run`, and gets checked arguments. The file I/O op, which runs on the host, is in `files.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch

from anyzero.hal.ops.checks import FLOATS, check_tensor


class Op:
    """The base of every op."""

    device_type: str | None = None
    """The one device type that a native implementation can address."""

    def _device_of(self, name: str, tensor: torch.Tensor) -> torch.device:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
        if self.device_type not in (None, tensor.device.type):
            raise ValueError(f"{name} must be on {self.device_type}, not on {tensor.device}.")
        return tensor.device


OpT = TypeVar("OpT", bound=Op)


class OpBuilder(Generic[OpT]):
    """The loader of one op: its native version where that is usable, or else its torch reference.

    It never compiles. A backend subclasses an op's builder and overrides `load_native`.
    """

    name: ClassVar[str]
    load_reference: Callable[[], OpT]

    def load_native(self) -> OpT:
        """Return the native op, or raise ImportError, NotImplementedError or OSError with why."""
        raise NotImplementedError("the backend has no kernel for it")

    def incompatibility(self) -> str | None:
        """Why the native version is not usable, or `None` if it is."""
        return self._native if isinstance(self._native, str) else None

    def is_compatible(self, verbose: bool = False) -> bool:
        """Whether the native version is usable. `load` works either way."""
        return self.incompatibility() is None

    def load(self, verbose: bool = False) -> OpT:
        return self.load_reference() if isinstance(self._native, str) else self._native

    @cached_property
    def _native(self) -> OpT | str:
        try:
            return self.load_native()
        except (ImportError, NotImplementedError, OSError) as error:
            return str(error)


GroupT = TypeVar("GroupT")


class SegmentTable:
    """Ranges of a shard, in order and disjoint, each with the index of its optimizer group."""

    def __init__(
        self, rows: Iterable[tuple[int, int, int]], device: torch.device | str = "cpu"
    ) -> None:
        self.rows = tuple(rows)
        """(start, stop, group) for each segment. Elements between segments are left alone."""
        end = 0
        for start, stop, group in self.rows:
            if not end <= start <= stop or group < 0:
                raise ValueError(
                    f"The segment {start, stop, group} is reversed, out of order or negative."
                )
            end = stop
        self.group_count = 1 + max((group for _, _, group in self.rows), default=-1)
        self.tensor = torch.tensor(self.rows, dtype=torch.int64, device=device).view(-1, 3)
        """The same rows on the device, for kernels."""

    def __len__(self) -> int:
        return len(self.rows)

    def within(self, offset: int, length: int) -> Iterator[tuple[int, slice, int]]:
        """(segment index, range in the chunk, group) for each segment that a chunk overlaps."""
        for index, (start, stop, group) in enumerate(self.rows):
            first, last = max(start - offset, 0), min(stop - offset, length)
            if first < last:
                yield index, slice(first, last), group


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """Any run of consecutive elements of a shard. Its tensors are flat and equally long.

    Only a `NarrowStepOp` is given a master or state that is not fp32.
    """

    master: torch.Tensor
    """The fp32 weights, updated in place."""

    gradient: torch.Tensor
    """fp32, bf16 or fp16. It is only read."""

    state: Sequence[torch.Tensor]
    """The optimizer's fp32 state, updated in place, in the order of the op's `state_names`."""

    weights: torch.Tensor | None = None
    """Where the updated weights are also written, rounded to its dtype."""

    offset: int = 0
    """The position of the chunk's first element in the shard."""


@dataclass(frozen=True, kw_only=True)
class StepControl:
    """The values that decide a step. They are on the device, so the host need not wait for them."""

    segments: SegmentTable

    steps: torch.Tensor
    """int32: each segment's step count, this step included. 0 leaves the segment alone."""

    scale: torch.Tensor
    """One fp32 value that multiplies the gradient: the clip factor over the loss scale."""

    skip: torch.Tensor
    """One bool. If it is set, nothing is written."""


class StepOp(Op, ABC, Generic[GroupT]):
    """One element-wise step: scale the gradient, update state and master, write the weights."""

    rule: ClassVar[str]
    """The optimizer's name, which is also its kernel's."""

    state_names: ClassVar[tuple[str, ...]]

    def __call__(self, chunk: Chunk, control: StepControl, groups: Sequence[GroupT]) -> None:
        device = self._device_of("master", chunk.master)
        length, fp32 = chunk.master.numel(), [torch.float32]
        check_tensor("master", chunk.master, device=device, dtypes=fp32)
        check_step(self, chunk, control, groups, device)
        for state in chunk.state:
            check_tensor("state", state, device=device, dtypes=fp32, length=length)
        self.run(chunk, control, groups)

    def needs_state(self, groups: Sequence[GroupT]) -> bool:
        """If not, a chunk's state may be empty."""
        return True

    @abstractmethod
    def run(self, chunk: Chunk, control: StepControl, groups: Sequence[GroupT]) -> None: ...


def check_step(
    op: StepOp[GroupT],
    chunk: Chunk,
    control: StepControl,
    groups: Sequence[GroupT],
    device: torch.device,
) -> None:
    """Check all of a step's arguments but the tensors of the master and the state."""
    length, table = chunk.master.numel(), control.segments
    is_stateless = not chunk.state and not op.needs_state(groups)
    if len(chunk.state) != len(op.state_names) and not is_stateless:
        names = " and ".join(op.state_names)
        raise ValueError(f"The state of {op.rule} is {names}, not {len(chunk.state)} tensors.")
    if len(groups) < table.group_count:
        raise ValueError(f"The segments need {table.group_count} groups, not {len(groups)}.")
    if chunk.offset < 0:
        raise ValueError(f"offset must not be negative, and it is {chunk.offset}.")
    check_tensor("gradient", chunk.gradient, device=device, dtypes=FLOATS, length=length)
    if chunk.weights is not None:
        check_tensor("weights", chunk.weights, device=device, dtypes=FLOATS, length=length)
    check_tensor(
        "segments", table.tensor, device=device, dtypes=[torch.int64], length=3 * len(table)
    )
    check_tensor("steps", control.steps, device=device, dtypes=[torch.int32], length=len(table))
    check_tensor("scale", control.scale, device=device, dtypes=[torch.float32], length=1)
    check_tensor("skip", control.skip, device=device, dtypes=[torch.bool], length=1)


class NormOp(Op, ABC):
    """One read of `values` for their norm and finiteness.

    It adds their sum of squares to `totals[0]`, and 1 to `totals[1]` if any is infinite or NaN.
    """

    def __call__(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        device = self._device_of("values", values)
        check_tensor("values", values, device=device, dtypes=FLOATS)
        check_tensor("totals", totals, device=device, dtypes=[torch.float32], length=2)
        self.run(values, totals)

    @abstractmethod
    def run(self, values: torch.Tensor, totals: torch.Tensor) -> None: ...


# Each element-wise optimizer's settings and op. Kernels take a group's fields in order.


class AdamGroup(NamedTuple):
    """Adam's settings for one group of parameters."""

    lr: float
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: bool = True
    """AdamW if true. Otherwise the decay is added to the gradient."""
    bias_correction: bool = True


class AdamOp(StepOp[AdamGroup]):
    """The arithmetic of `torch.optim.Adam` and `AdamW`."""

    rule = "adam"
    state_names = ("exp_avg", "exp_avg_sq")


class LionGroup(NamedTuple):
    """Lion's settings for one group of parameters."""

    lr: float
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.0


class LionOp(StepOp[LionGroup]):
    """Lion (Chen et al., 2023), whose decay is decoupled. The sign of 0, and of NaN, is 0."""

    rule = "lion"
    state_names = ("exp_avg",)


class AdagradGroup(NamedTuple):
    """Adagrad's settings for one group of parameters."""

    lr: float
    lr_decay: float = 0.0
    eps: float = 1e-10
    weight_decay: float = 0.0


class AdagradOp(StepOp[AdagradGroup]):
    """The arithmetic of `torch.optim.Adagrad`."""

    rule = "adagrad"
    state_names = ("sum",)


class SgdGroup(NamedTuple):
    """SGD's settings for one group of parameters."""

    lr: float
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


class SgdOp(StepOp[SgdGroup]):
    """The arithmetic of `torch.optim.SGD`: a segment's first step takes the gradient as its buffer.

    A group without momentum leaves the buffer alone, and if no group has any there need be none.
    """

    rule = "sgd"
    state_names = ("momentum_buffer",)

    def needs_state(self, groups: Sequence[SgdGroup]) -> bool:
        return any(group.momentum for group in groups)
