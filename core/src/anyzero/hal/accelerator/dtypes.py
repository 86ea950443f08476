"""Which floating-point types the device computes in."""

import torch

from anyzero.hal.accelerator.devices import Devices


class Dtypes(Devices):
    def is_bf16_supported(self) -> bool:
        return True

    def is_fp16_supported(self) -> bool:
        return True

    def is_fp64_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        """The dtypes that a model can train in."""
        support = {
            torch.float32: True,
            torch.float16: self.is_fp16_supported(),
            torch.bfloat16: self.is_bf16_supported(),
        }
        return [dtype for dtype, supported in support.items() if supported]

    def preferred_dtype(self) -> torch.dtype:
        """bf16 where the device has instructions for it, and fp32 where it would be emulated."""
        return torch.bfloat16 if self.is_bf16_supported() else torch.float32

    def supported_subchannel_quantization_formats(self) -> tuple[str, ...]:
        return ()
