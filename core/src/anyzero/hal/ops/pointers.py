"""Ops over a compiled module whose kernels take a stream's handle and device addresses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from anyzero.hal.ops.cmake import CMakeBuild
from anyzero.hal.ops.codec import BlockFormat, CodecOp, Noise, codec_arguments
from anyzero.hal.ops.interface import (
    AdagradOp,
    AdamOp,
    Chunk,
    LionOp,
    NormOp,
    Op,
    SgdOp,
    StepControl,
    StepOp,
)
from anyzero.hal.ops.narrow import NarrowStepOp, NoiseOffsets, narrow_arguments


@dataclass(frozen=True)
class PointerKernels:
    """The module `anyzero_<backend>._native`, and the devices on which to launch it."""

    backend: str
    device_type: str
    device_module: Any
    stream_handle: str
    """The attribute of a stream that the kernels take."""

    def project(self) -> CMakeBuild:
        return CMakeBuild.of_backend(self.backend)

    def compiler_version(self) -> str | None:
        """Of the compiler that built the module, or `None` if none has. It loads nothing."""
        spec = find_spec(self._module_name)
        record = spec and spec.origin and Path(spec.origin).with_name("compiler-version.txt")
        return record.read_text().strip() if record and record.is_file() else None

    def load(self) -> Any:
        """The module, if the current device accepts a launch. The ImportError says why not."""
        if self.compiler_version() is None:
            raise self.unusable("were not compiled when it was installed")
        try:
            native = import_module(self._module_name)
        except ImportError as error:
            raise self.unusable(f"do not load ({error})") from error
        if not self.device_module.device_count():
            raise ImportError(f"there is no {self.backend} device to run the kernels on")
        scratch = torch.empty(3, dtype=torch.float32, device=self.device_type)
        try:  # a wrong architecture or an old driver fails the launch itself, with no wait
            PointerNorm(self, native)(scratch[2:], scratch[:2])
        except RuntimeError as error:
            raise self.unusable(f"do not run on this device ({error})") from error
        return native

    def unusable(self, problem: str) -> ImportError:
        return ImportError(
            f"the kernels of anyzero-{self.backend} {problem}. With a compiler that suits this "
            f"device and torch on the PATH, run: anyzero build {self.backend}"
        )

    @property
    def _module_name(self) -> str:
        return f"anyzero_{self.backend}._native"


class _PointerOp(Op):
    """The base of the ops that launch a kernel of `PointerKernels` on the current stream."""

    def __init__(self, kernels: PointerKernels, native: Any = None) -> None:
        self.device_type = kernels.device_type
        self._kernels, self._native = kernels, native or kernels.load()
        self._dtypes = {getattr(torch, name): code for name, code in self._native.DTYPES.items()}

    def _launch(self, kernel: Any, device: torch.device, *arguments: object) -> None:
        module = self._kernels.device_module
        with module.device(device.index):
            stream = module.current_stream(device.index)
            kernel(getattr(stream, self._kernels.stream_handle), *arguments)


def step_addresses(
    chunk: Chunk, control: StepControl, dtype_codes: Mapping[torch.dtype, object]
) -> tuple[object, ...]:
    """A step's tensors as addresses, in the order of `StepAddresses` in `shared/step_call.h`."""
    weights = chunk.weights
    return (
        chunk.master.data_ptr(),
        [state.data_ptr() for state in chunk.state],
        chunk.gradient.data_ptr(),
        dtype_codes[chunk.gradient.dtype],
        0 if weights is None else weights.data_ptr(),
        dtype_codes[torch.float32 if weights is None else weights.dtype],
        chunk.offset,
        chunk.master.numel(),
        control.segments.tensor.data_ptr(),
        control.steps.data_ptr(),
        len(control.segments),
        control.scale.data_ptr(),
        control.skip.data_ptr(),
    )


class _PointerStep(_PointerOp, StepOp[Any]):
    """A step that launches the kernel named after its rule."""

    def run(self, chunk: Chunk, control: StepControl, groups: Sequence[Any]) -> None:
        self._launch(
            getattr(self._native, self.rule),
            chunk.master.device,
            step_addresses(chunk, control, self._dtypes),
            groups[: control.segments.group_count],
        )


class PointerAdam(_PointerStep, AdamOp):
    """Adam's step, as one launch of the module's `adam`."""


class PointerLion(_PointerStep, LionOp):
    """Lion's step, as one launch of the module's `lion`."""


class PointerAdagrad(_PointerStep, AdagradOp):
    """Adagrad's step, as one launch of the module's `adagrad`."""


class PointerSgd(_PointerStep, SgdOp):
    """SGD's step, as one launch of the module's `sgd`."""


class PointerNarrowStep(_PointerOp, NarrowStepOp):
    """The step on narrow state, as one launch of the module's `narrow_adam` or its like."""

    def __init__(self, kernels: PointerKernels) -> None:
        super().__init__(kernels)
        if not hasattr(self._native, "narrow_adam"):
            raise kernels.unusable("have no step on narrow state")

    def run(
        self,
        step: StepOp[Any],
        chunk: Chunk,
        control: StepControl,
        groups: Sequence[Any],
        offsets: NoiseOffsets,
        key: int,
    ) -> None:
        self._launch(
            getattr(self._native, f"narrow_{step.rule}"),
            chunk.master.device,
            step_addresses(chunk, control, self._dtypes),
            narrow_arguments(chunk, offsets, key, self._dtypes),
            groups[: control.segments.group_count],
        )


class PointerNorm(_PointerOp, NormOp):
    """The norm op, as one launch of the module's `norm`."""

    def run(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        # torch's allocator reuses it only for later work on the stream that the kernels run on.
        workspace = totals.new_empty(self._native.NORM_WORKSPACE_FLOATS)
        self._launch(
            self._native.norm,
            values.device,
            values.data_ptr(),
            self._dtypes[values.dtype],
            values.numel(),
            workspace.data_ptr(),
            totals.data_ptr(),
        )


class PointerCodec(_PointerOp, CodecOp):
    """The block codec, as one launch of the module's `encode` or `decode`."""

    def __init__(self, kernels: PointerKernels) -> None:
        super().__init__(kernels)
        if not hasattr(self._native, "encode"):
            raise kernels.unusable("have no codec")

    def run_encode(
        self, values: torch.Tensor, encoded: torch.Tensor, format: BlockFormat, noise: Noise | None
    ) -> None:
        call = codec_arguments(values, encoded, format, self._dtypes[values.dtype])
        self._launch(self._native.encode, values.device, call, noise)

    def run_decode(
        self,
        encoded: torch.Tensor,
        values: torch.Tensor,
        format: BlockFormat,
        factor: float,
        add: bool,
    ) -> None:
        call = codec_arguments(values, encoded, format, self._dtypes[values.dtype])
        self._launch(self._native.decode, values.device, call, factor, add)
