"""A stage is a policy: which things a rank keeps only its shard of, and in what precision."""

from dataclasses import dataclass

import torch

from anyzero.config import Config

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Policy:
    config: Config
    accumulation_steps: int

    @property
    def shards_optimizer(self) -> bool:
        return self.config.zero_optimization.stage >= 1

    @property
    def shards_gradients(self) -> bool:
        return self.config.zero_optimization.stage >= 2

    @property
    def shards_weights(self) -> bool:
        return self.config.zero_optimization.stage >= 3

    def accumulation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What gradients of `dtype` are added up in."""
        return torch.promote_types(dtype, DTYPES[self.config.data_types.grad_accum_dtype])

    def reduction_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What gradients of `dtype` are sent in."""
        if name := self.config.communication_data_type:
            dtype = DTYPES[name]
        accumulates_before_reducing = self.accumulation_steps > 1 and not self.shards_gradients
        return self.accumulation_dtype(dtype) if accumulates_before_reducing else dtype
