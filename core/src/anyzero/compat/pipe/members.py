"""The members that DeepSpeed's pipeline engine has, and ours has no need of."""

from typing import Any

import torch

from anyzero.compat.pipe.module import PipelineModule
from anyzero.compat.pipe.topology import PipelineParallelGrid
from anyzero.engine.pipeline.engine import PipelineEngine


class PipelineMembers:
    """DeepSpeed's other members of a pipeline's engine. One is made for each look-up."""

    pipeline_parallelism = True
    is_pipe_partitioned = is_grad_partitioned = False

    def __init__(self, engine: PipelineEngine) -> None:
        self._engine, self._mesh = engine, engine._sharded.transport.mesh

    @property
    def grid(self) -> PipelineParallelGrid:
        if not isinstance(module := self._engine.module, PipelineModule):
            raise AttributeError(
                "Only a PipelineModule has a grid. Use engine.stage_id, engine.dp_rank and "
                "anyzero.utils.groups."
            )
        return module.mpu

    @property
    def prev_stage(self) -> int:
        return self._engine.stage_id - 1

    @property
    def next_stage(self) -> int:
        return self._engine.stage_id + 1

    @property
    def micro_batch_size(self) -> int:
        return self._engine.train_micro_batch_size_per_gpu()

    @property
    def is_pipe_parallel(self) -> bool:
        return self._engine.num_stages > 1

    @property
    def is_data_parallel(self) -> bool:
        return self._engine.dp_world_size > 1

    @property
    def is_model_parallel(self) -> bool:
        return self._mesh.shape.size_of(["tp"]) > 1

    def get_pipeline_parallel_rank(self) -> int:
        return self._engine.stage_id

    @property
    def agg_train_loss(self) -> torch.Tensor | None:
        return self._engine._last_loss

    @property
    def agg_additional_losses(self) -> dict[str, torch.Tensor] | None:
        return self._engine.get_additional_losses()

    def reset_activation_shape(self) -> None:
        """There is nothing to reset: shapes are sent with every micro-batch."""

    def set_has_attention_mask(self, value: Any) -> None:
        """There is nothing to set: a mask is sent like any other tensor."""
