"""Our CUDA kernels on NVIDIA's GPUs, and torch's fused operators on AMD's."""

from typing import Any

import torch

from anyzero.hal import ops
from anyzero_cuda.visibility import is_rocm


class CudaKernels(ops.PointerKernels):
    def load(self) -> Any:
        if is_rocm():
            raise NotImplementedError("the backend has no kernel for it on ROCm")
        return super().load()


def kernels_for(device_type: str = "cuda", module: Any = torch.cuda) -> CudaKernels:
    return CudaKernels("cuda", device_type, module, stream_handle="cuda_stream")


class WithKernels:
    """A builder whose accelerator points it at the right devices."""

    kernels = kernels_for()


class AdamBuilder(WithKernels, ops.AdamBuilder):
    def load_native(self) -> ops.AdamOp:
        return ops.TorchFusedAdam() if is_rocm() else ops.PointerAdam(self.kernels)


class LionBuilder(WithKernels, ops.LionBuilder):
    def load_native(self) -> ops.LionOp:
        return ops.PointerLion(self.kernels)


class AdagradBuilder(WithKernels, ops.AdagradBuilder):
    def load_native(self) -> ops.AdagradOp:
        return ops.PointerAdagrad(self.kernels)


class SgdBuilder(WithKernels, ops.SgdBuilder):
    def load_native(self) -> ops.SgdOp:
        return ops.PointerSgd(self.kernels)


class NormBuilder(WithKernels, ops.NormBuilder):
    def load_native(self) -> ops.NormOp:
        return ops.TorchNorm() if is_rocm() else ops.PointerNorm(self.kernels)
