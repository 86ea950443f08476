"""Our SYCL kernels, or IPEX's operator where they were not built."""

from typing import Any

import torch

from anyzero.hal import ops
from anyzero_xpu import ipex


def torch_sycl_release() -> str:
    """Such as 2025.3. torch has recorded it since 2.6, in the form 20250302."""
    digits = str(getattr(torch.version, "xpu", None) or "")
    return f"{digits[:4]}.{int(digits[4:6])}" if len(digits) == 8 else "unknown"


class SyclKernels(ops.PointerKernels):
    """The SYCL kernels, which load only beside a torch of the same year's oneAPI."""

    def load(self) -> Any:
        # Each year's oneAPI has its own libsycl. Two in a process must not share a queue.
        ours, theirs = self.compiler_version(), torch_sycl_release()
        if ours and theirs != "unknown" and ours[:4] != theirs[:4]:
            raise self.unusable(f"were built for oneAPI {ours}, and torch for {theirs}")
        return super().load()


def kernels_for(device_type: str = "xpu", module: Any = torch.xpu) -> SyclKernels:
    return SyclKernels("xpu", device_type, module, stream_handle="sycl_queue")


class WithKernels:
    """The base of this backend's builders. The accelerator points `kernels` at its own devices."""

    kernels = kernels_for()


class AdamBuilder(WithKernels, ops.AdamBuilder):
    """The builder of Adam's step, in SYCL or from IPEX's operator."""

    def load_native(self) -> ops.AdamOp:
        if self.kernels.compiler_version() is None and ipex.has_fused_adam():
            return ipex.IpexAdam()
        return ops.PointerAdam(self.kernels)


class LionBuilder(WithKernels, ops.LionBuilder):
    """The builder of Lion's step in SYCL."""

    def load_native(self) -> ops.LionOp:
        return ops.PointerLion(self.kernels)


class AdagradBuilder(WithKernels, ops.AdagradBuilder):
    """The builder of Adagrad's step in SYCL."""

    def load_native(self) -> ops.AdagradOp:
        return ops.PointerAdagrad(self.kernels)


class SgdBuilder(WithKernels, ops.SgdBuilder):
    """The builder of SGD's step in SYCL."""

    def load_native(self) -> ops.SgdOp:
        return ops.PointerSgd(self.kernels)


class NarrowStepBuilder(WithKernels, ops.NarrowStepBuilder):
    """The builder of the step on narrow state in SYCL."""

    def load_native(self) -> ops.NarrowStepOp:
        return ops.PointerNarrowStep(self.kernels)


class NormBuilder(WithKernels, ops.NormBuilder):
    """The builder of the norm op in SYCL."""

    def load_native(self) -> ops.NormOp:
        return ops.PointerNorm(self.kernels)


class CodecBuilder(WithKernels, ops.CodecBuilder):
    """The builder of the block codec in SYCL."""

    def load_native(self) -> ops.CodecOp:
        return ops.PointerCodec(self.kernels)
