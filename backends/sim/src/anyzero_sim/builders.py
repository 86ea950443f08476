"""The device's fused kernels. Each is one launch, in which the host's op does the arithmetic."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from anyzero.hal import ops
from anyzero.hal.accelerator import get_host_accelerator
from anyzero_sim import runtime
from anyzero_sim.device_module import DEVICE_TYPE
from anyzero_sim.settings import Settings

_GroupT = TypeVar("_GroupT")
_OpT = TypeVar("_OpT")


def _on_host(builder: str) -> Any:
    found = get_host_accelerator().create_op_builder(builder)
    assert found is not None
    return found.load()


def _launch(name: str, reads: list[torch.Tensor], writes: list[torch.Tensor]) -> list[torch.Tensor]:
    """Tell the race detector of the kernel, and return host tensors over the same memory."""
    return list(runtime.load().enqueue_work(f"the {name} kernel", reads, writes))


def _launch_step(
    name: str, chunk: ops.Chunk, control: ops.StepControl, *also_read: torch.Tensor
) -> tuple[ops.Chunk, ops.StepControl]:
    reads = [*also_read, chunk.gradient, control.steps, control.scale, control.skip]
    writes = [chunk.master, *chunk.state, *([] if chunk.weights is None else [chunk.weights])]
    gradient, steps, scale, skip, master, *state = _launch(name, reads, writes)[len(also_read) :]
    weights = None if chunk.weights is None else state.pop()
    segments = ops.SegmentTable(control.segments.rows)
    return (
        replace(chunk, master=master, gradient=gradient, state=state, weights=weights),
        ops.StepControl(segments=segments, steps=steps, scale=scale, skip=skip),
    )


def _if_simulated(kernel: _OpT) -> _OpT:
    if "kernels" not in Settings.from_environment().capabilities:
        raise NotImplementedError("the backend has no kernel for it")
    return kernel


class _Step(ops.StepOp[_GroupT]):
    """The base of the optimizers' kernels."""

    device_type = DEVICE_TYPE

    @cached_property
    def _host_op(self) -> Any:
        return _on_host(f"{self.rule.capitalize()}Builder")

    def run(self, chunk: ops.Chunk, control: ops.StepControl, groups: Sequence[_GroupT]) -> None:
        self._host_op(*_launch_step(self.rule, chunk, control), groups)


class _Adam(_Step[ops.AdamGroup], ops.AdamOp):
    """Adam's kernel."""


class _Lion(_Step[ops.LionGroup], ops.LionOp):
    """Lion's kernel."""


class _Adagrad(_Step[ops.AdagradGroup], ops.AdagradOp):
    """Adagrad's kernel."""


class _Sgd(_Step[ops.SgdGroup], ops.SgdOp):
    """SGD's kernel."""


class _NarrowStep(ops.NarrowStepOp):
    """The kernel of the step on narrow state."""

    device_type = DEVICE_TYPE

    @cached_property
    def _host_op(self) -> Any:
        return _on_host("NarrowStepBuilder")

    def run(
        self,
        step: ops.StepOp[Any],
        chunk: ops.Chunk,
        control: ops.StepControl,
        groups: Sequence[Any],
        offsets: ops.NoiseOffsets,
        key: int,
    ) -> None:
        on_host = _launch_step(f"narrow {step.rule}", chunk, control, offsets.tensor)
        step = _on_host(f"{step.rule.capitalize()}Builder")
        self._host_op.run(step, *on_host, groups, ops.NoiseOffsets(offsets.values), key)


class _Norm(ops.NormOp):
    """The norm's kernel."""

    device_type = DEVICE_TYPE

    @cached_property
    def _host_op(self) -> Any:
        return _on_host("NormBuilder")

    def run(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        self._host_op(*_launch("norm", [values], [totals]))


class _Codec(ops.CodecOp):
    """The codec's kernels."""

    device_type = DEVICE_TYPE

    @cached_property
    def _host_op(self) -> Any:
        return _on_host("CodecBuilder")

    def run_encode(
        self,
        values: torch.Tensor,
        encoded: torch.Tensor,
        format: ops.BlockFormat,
        noise: ops.Noise | None,
    ) -> None:
        self._host_op.run_encode(*_launch("encode", [values], [encoded]), format, noise)

    def run_decode(
        self,
        encoded: torch.Tensor,
        values: torch.Tensor,
        format: ops.BlockFormat,
        factor: float,
        add: bool,
    ) -> None:
        self._host_op.run_decode(*_launch("decode", [encoded], [values]), format, factor, add)


class AdamBuilder(ops.AdamBuilder):
    """The builder of Adam's kernel."""

    def load_native(self) -> ops.AdamOp:
        return _if_simulated(_Adam())


class LionBuilder(ops.LionBuilder):
    """The builder of Lion's kernel."""

    def load_native(self) -> ops.LionOp:
        return _if_simulated(_Lion())


class AdagradBuilder(ops.AdagradBuilder):
    """The builder of Adagrad's kernel."""

    def load_native(self) -> ops.AdagradOp:
        return _if_simulated(_Adagrad())


class SgdBuilder(ops.SgdBuilder):
    """The builder of SGD's kernel."""

    def load_native(self) -> ops.SgdOp:
        return _if_simulated(_Sgd())


class NarrowStepBuilder(ops.NarrowStepBuilder):
    """The builder of the kernel of the step on narrow state."""

    def load_native(self) -> ops.NarrowStepOp:
        return _if_simulated(_NarrowStep())


class NormBuilder(ops.NormBuilder):
    """The builder of the norm's kernel."""

    def load_native(self) -> ops.NormOp:
        return _if_simulated(_Norm())


class CodecBuilder(ops.CodecBuilder):
    """The builder of the codec's kernels."""

    def load_native(self) -> ops.CodecOp:
        return _if_simulated(_Codec())
