"""The native ops and their builders."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anyzero.hal import ops
from anyzero_cpu import host, native


class _Kernel:
    """The base of the ops that call the compiled module, on this rank's share of the cores."""

    device_type: str | None = "cpu"

    def __init__(self) -> None:
        self._module = native.load()
        self._dtypes = native.dtype_codes()
        self._kernels = native.kernels()
        self.simd_path: str = self._kernels.name
        self.threads = host.threads_per_rank()


class _Step(_Kernel, ops.StepOp[Any]):
    """A step that calls the kernel named after its rule."""

    def run(self, chunk: ops.Chunk, control: ops.StepControl, groups: Sequence[Any]) -> None:
        addresses = ops.step_addresses(chunk, control, self._dtypes)
        getattr(self._module, self.rule)(self._kernels, self.threads, addresses, groups)


class NativeAdam(_Step, ops.AdamOp):
    """Adam's step in C++."""


class NativeLion(_Step, ops.LionOp):
    """Lion's step in C++."""


class NativeAdagrad(_Step, ops.AdagradOp):
    """Adagrad's step in C++."""


class NativeSgd(_Step, ops.SgdOp):
    """SGD's step in C++."""


class NativeNarrowStep(_Kernel, ops.NarrowStepOp):
    """The step on narrow state in C++."""

    def run(
        self,
        step: ops.StepOp[Any],
        chunk: ops.Chunk,
        control: ops.StepControl,
        groups: Sequence[Any],
        offsets: ops.NoiseOffsets,
        key: int,
    ) -> None:
        addresses = ops.step_addresses(chunk, control, self._dtypes)
        narrow = ops.narrow_arguments(chunk, offsets, key, self._dtypes)
        kernel = getattr(self._module, f"narrow_{step.rule}")
        kernel(self._kernels, self.threads, addresses, narrow, groups)


class NativeNorm(_Kernel, ops.NormOp):
    """The norm op in C++."""

    def run(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        self._module.norm(
            self._kernels,
            self.threads,
            values.data_ptr(),
            self._dtypes[values.dtype],
            values.numel(),
            totals.data_ptr(),
        )


class NativeCodec(_Kernel, ops.CodecOp):
    """The block codec in C++."""

    def run_encode(
        self,
        values: torch.Tensor,
        encoded: torch.Tensor,
        format: ops.BlockFormat,
        noise: ops.Noise | None,
    ) -> None:
        call = ops.codec_arguments(values, encoded, format, int(self._dtypes[values.dtype]))
        self._module.encode(self._kernels, self.threads, call, noise)

    def run_decode(
        self,
        encoded: torch.Tensor,
        values: torch.Tensor,
        format: ops.BlockFormat,
        factor: float,
        add: bool,
    ) -> None:
        call = ops.codec_arguments(values, encoded, format, int(self._dtypes[values.dtype]))
        self._module.decode(self._kernels, self.threads, call, factor, add)


class NativeAsyncIO(ops.AsyncIOOp):
    """File I/O on the compiled module's threads, past the page cache where it can be."""

    uses_direct_io = True

    def __init__(self) -> None:
        self._module = native.load()

    def start(self, request: ops.IORequest) -> Callable[[], int]:
        direct = request.descriptors.direct
        finish: Callable[[], int] = self._module.Transfer(
            request,
            request.is_write,
            request.descriptors.buffered,
            -1 if direct is None else direct,
            request.offset,
            request.address,
            request.nbytes,
        ).wait
        return finish


class AdamBuilder(ops.AdamBuilder):
    """The builder of `NativeAdam`."""

    def load_native(self) -> ops.AdamOp:
        return NativeAdam()


class LionBuilder(ops.LionBuilder):
    """The builder of `NativeLion`."""

    def load_native(self) -> ops.LionOp:
        return NativeLion()


class AdagradBuilder(ops.AdagradBuilder):
    """The builder of `NativeAdagrad`."""

    def load_native(self) -> ops.AdagradOp:
        return NativeAdagrad()


class SgdBuilder(ops.SgdBuilder):
    """The builder of `NativeSgd`."""

    def load_native(self) -> ops.SgdOp:
        return NativeSgd()


class NarrowStepBuilder(ops.NarrowStepBuilder):
    """The builder of `NativeNarrowStep`."""

    def load_native(self) -> ops.NarrowStepOp:
        return NativeNarrowStep()


class NormBuilder(ops.NormBuilder):
    """The builder of `NativeNorm`."""

    def load_native(self) -> ops.NormOp:
        return NativeNorm()


class CodecBuilder(ops.CodecBuilder):
    """The builder of `NativeCodec`."""

    def load_native(self) -> ops.CodecOp:
        return NativeCodec()


class AsyncIOBuilder(ops.AsyncIOBuilder):
    """The builder of `NativeAsyncIO`."""

    def load_native(self) -> ops.AsyncIOOp:
        return NativeAsyncIO()
