"""The native ops and their builders."""

from collections.abc import Sequence

import torch

from anyzero import ops
from anyzero_cpu import host, native


class _Kernel:
    def __init__(self) -> None:
        self._module = native.load()
        self._dtypes = native.dtype_codes()
        self._kernels = native.kernels()
        self.simd_path: str = self._kernels.name
        self.threads = host.threads_per_rank()


class NativeAdam(_Kernel, ops.AdamOp):
    device_type = "cpu"

    def run(
        self, chunk: ops.Chunk, control: ops.StepControl, groups: Sequence[ops.AdamGroup]
    ) -> None:
        weights = chunk.weights
        self._module.adam(
            self._kernels,
            self.threads,
            chunk.master.data_ptr(),
            *(moment.data_ptr() for moment in chunk.state),
            chunk.gradient.data_ptr(),
            self._dtypes[chunk.gradient.dtype],
            0 if weights is None else weights.data_ptr(),
            self._dtypes[torch.float32 if weights is None else weights.dtype],
            chunk.offset,
            chunk.master.numel(),
            control.segments.tensor.data_ptr(),
            control.steps.data_ptr(),
            len(control.segments),
            control.scale.data_ptr(),
            control.skip.data_ptr(),
            groups,
        )


class NativeNorm(_Kernel, ops.NormOp):
    device_type = "cpu"

    def run(self, values: torch.Tensor, totals: torch.Tensor) -> None:
        self._module.norm(
            self._kernels,
            self.threads,
            values.data_ptr(),
            self._dtypes[values.dtype],
            values.numel(),
            totals.data_ptr(),
        )


class AdamBuilder(ops.AdamBuilder):
    def load_native(self) -> ops.AdamOp:
        return NativeAdam()


class NormBuilder(ops.NormBuilder):
    def load_native(self) -> ops.NormOp:
        return NativeNorm()
