"""The native ops and their builders."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anyzero.hal import ops
from anyzero_cpu import host, native


class _Kernel:
    device_type: str | None = "cpu"

    def __init__(self) -> None:
        self._module = native.load()
        self._dtypes = native.dtype_codes()
        self._kernels = native.kernels()
        self.simd_path: str = self._kernels.name
        self.threads = host.threads_per_rank()


class _Step(_Kernel, ops.StepOp[Any]):
    def run(self, chunk: ops.Chunk, control: ops.StepControl, groups: Sequence[Any]) -> None:
        addresses = ops.step_addresses(chunk, control, self._dtypes)
        getattr(self._module, self.rule)(self._kernels, self.threads, addresses, groups)


class NativeAdam(_Step, ops.AdamOp):
    pass


class NativeLion(_Step, ops.LionOp):
    pass


class NativeAdagrad(_Step, ops.AdagradOp):
    pass


class NativeSgd(_Step, ops.SgdOp):
    pass


class NativeNorm(_Kernel, ops.NormOp):
    def run(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        self._module.norm(
            self._kernels,
            self.threads,
            values.data_ptr(),
            self._dtypes[values.dtype],
            values.numel(),
            totals.data_ptr(),
        )


class NativeAsyncIO(ops.AsyncIOOp):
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
    def load_native(self) -> ops.AdamOp:
        return NativeAdam()


class LionBuilder(ops.LionBuilder):
    def load_native(self) -> ops.LionOp:
        return NativeLion()


class AdagradBuilder(ops.AdagradBuilder):
    def load_native(self) -> ops.AdagradOp:
        return NativeAdagrad()


class SgdBuilder(ops.SgdBuilder):
    def load_native(self) -> ops.SgdOp:
        return NativeSgd()


class NormBuilder(ops.NormBuilder):
    def load_native(self) -> ops.NormOp:
        return NativeNorm()


class AsyncIOBuilder(ops.AsyncIOBuilder):
    def load_native(self) -> ops.AsyncIOOp:
        return NativeAsyncIO()
