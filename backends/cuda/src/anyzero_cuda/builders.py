"""Our CUDA kernels on NVIDIA's GPUs, and torch's fused operators on AMD's."""

from typing import Any

import torch

from anyzero import ops
from anyzero_cuda.visibility import is_rocm


def kernels_for(device_type: str = "cuda", module: Any = torch.cuda) -> ops.PointerKernels:
    return ops.PointerKernels("cuda", device_type, module, stream_handle="cuda_stream")


class AdamBuilder(ops.AdamBuilder):
    kernels = kernels_for()

    def load_native(self) -> ops.AdamOp:
        return ops.TorchFusedAdam() if is_rocm() else ops.PointerAdam(self.kernels)


class NormBuilder(ops.NormBuilder):
    kernels = kernels_for()

    def load_native(self) -> ops.NormOp:
        return ops.TorchNorm() if is_rocm() else ops.PointerNorm(self.kernels)
