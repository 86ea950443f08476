"""Our CUDA kernels on NVIDIA's GPUs, and torch's fused operators on AMD's."""

from typing import Any

import torch

from anyzero.hal import ops
from anyzero_cuda.visibility import is_rocm


class CudaKernels(ops.PointerKernels):
    """The CUDA kernels, which do not run under ROCm."""

    def load(self) -> Any:
        if is_rocm():
            raise NotImplementedError("the backend has no kernel for it on ROCm")
        return super().load()


def kernels_for(device_type: str = "cuda", module: Any = torch.cuda) -> CudaKernels:
    return CudaKernels("cuda", device_type, module, stream_handle="cuda_stream")


class WithKernels:
    """The base of this backend's builders. The accelerator points `kernels` at its own devices."""

    kernels = kernels_for()


class AdamBuilder(WithKernels, ops.AdamBuilder):
    """The builder of Adam's step, in CUDA or from torch's fused operator under ROCm."""

    def load_native(self) -> ops.AdamOp:
        if is_rocm():
            return ops.TorchFusedAdam(honours_found_inf=True)
        return ops.PointerAdam(self.kernels)


class LionBuilder(WithKernels, ops.LionBuilder):
    """The builder of Lion's step in CUDA."""

    def load_native(self) -> ops.LionOp:
        return ops.PointerLion(self.kernels)


class AdagradBuilder(WithKernels, ops.AdagradBuilder):
    """The builder of Adagrad's step in CUDA."""

    def load_native(self) -> ops.AdagradOp:
        return ops.PointerAdagrad(self.kernels)


class SgdBuilder(WithKernels, ops.SgdBuilder):
    """The builder of SGD's step in CUDA."""

    def load_native(self) -> ops.SgdOp:
        return ops.PointerSgd(self.kernels)


class NarrowStepBuilder(WithKernels, ops.NarrowStepBuilder):
    """The builder of the step on narrow state in CUDA."""

    def load_native(self) -> ops.NarrowStepOp:
        return ops.PointerNarrowStep(self.kernels)


class NormBuilder(WithKernels, ops.NormBuilder):
    """The builder of the norm op, in CUDA or from torch's reductions under ROCm."""

    def load_native(self) -> ops.NormOp:
        return ops.TorchNorm() if is_rocm() else ops.PointerNorm(self.kernels)


class CodecBuilder(WithKernels, ops.CodecBuilder):
    """The builder of the block codec in CUDA."""

    def load_native(self) -> ops.CodecOp:
        return ops.PointerCodec(self.kernels)
