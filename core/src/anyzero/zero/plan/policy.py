"""A stage is a policy: which things a rank keeps only its shard of, and in what precision."""

from dataclasses import dataclass

import torch

from anyzero.config import Config
from anyzero.zero.offload.places import Place

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Policy:
    """The config's choices, as the questions that the rest of ZeRO asks."""

    config: Config
    accumulation_steps: int
    device_is_host: bool = False
    can_step_in_chunks: bool = True
    """Whether the optimizer can step on a chunk at a time, as state in a file needs."""
    replicates_weights: bool = False
    """Whether the ranks along `dp_replicate` all keep the same weights, as with hpZ."""
    default_bucket_size: int = 1 << 22
    """The backend's, in elements."""

    @property
    def bucket_size(self) -> int:
        """The most elements that are asked for in a bucket of gradients."""
        zero = self.config.zero_optimization
        is_given = "reduce_bucket_size" in zero.model_fields_set
        return int(min(zero.reduce_bucket_size, 1 << 62)) if is_given else self.default_bucket_size

    @property
    def accumulates(self) -> bool:
        """Whether a step is expected to follow more than one backward."""
        return self.accumulation_steps > 1 or not self.config.managed_gradient_accumulation

    @property
    def shards_optimizer(self) -> bool:
        return self.config.zero_optimization.stage >= 1

    @property
    def shards_gradients(self) -> bool:
        return self.config.zero_optimization.stage >= 2

    @property
    def shards_weights(self) -> bool:
        return self.config.zero_optimization.stage >= 3

    @property
    def weights_place(self) -> Place:
        return self._nearest(Place(self.config.parameter_offload.device))

    @property
    def optimizer_place(self) -> Place:
        place = Place(self.config.optimizer_offload.device)
        is_too_far = place is Place.DISK and not self.can_step_in_chunks
        return self._nearest(Place.HOST if is_too_far else place)

    def _nearest(self, place: Place) -> Place:
        return Place.DEVICE if place is Place.HOST and self.device_is_host else place

    def gradient_shard_dtype(self, dtype: torch.dtype) -> torch.dtype:
        sent = self.reduction_dtype(dtype)
        return self.accumulation_dtype(sent) if self.accumulates else sent

    def accumulation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What gradients of `dtype` are added up in."""
        return torch.promote_types(dtype, DTYPES[self.config.grad_accum_dtype])

    def reduction_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What gradients of `dtype` are sent in."""
        if name := self.config.communication_data_type:
            dtype = DTYPES[name]
        accumulates_before_reducing = self.accumulates and not self.shards_gradients
        return self.accumulation_dtype(dtype) if accumulates_before_reducing else dtype
