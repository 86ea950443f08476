"""The engine: forward, backward and step."""

import os
from typing import Any

import torch
from torch import nn

from anyzero import footprint
from anyzero.checkpoint.methods import CheckpointMethods
from anyzero.config import BatchSizes
from anyzero.errors import AnyzeroError
from anyzero.monitor.watcher import StepReport, Watcher
from anyzero.optim.sharded_optimizer import ShardedOptimizer
from anyzero.zero.sharded_model import ShardedModel


class Engine(CheckpointMethods, nn.Module):
    """A model in training, as `initialize` returns it. Unknown attributes are the model's."""

    def __init__(
        self,
        module: nn.Module,
        sharded: ShardedModel,
        optimizer: ShardedOptimizer | None,
        lr_scheduler: Any,
        batch_sizes: BatchSizes,
        config: dict[str, Any],
    ) -> None:
        super().__init__()
        self.module = module
        self.optimizer, self.lr_scheduler = optimizer, lr_scheduler
        self.config = config
        self.device = sharded.transport.device
        self.global_rank, self.world_size = sharded.transport.rank, sharded.transport.ranks
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.micro_steps = self.global_steps = self.global_samples = self.skipped_steps = 0
        self._sharded, self._batch_sizes = sharded, batch_sizes
        self._watcher = Watcher(module, sharded)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._raise_failed_save()
        with self._watcher.phase("forward"):
            return self.module(*inputs, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Add the loss's gradients to those accumulated, and return the loss as it was scaled."""
        self._training_optimizer()
        self._watcher.note_loss(loss)
        if scale_wrt_gas and self.gradient_accumulation_steps() > 1:
            loss = loss / self.gradient_accumulation_steps()
        self._sharded.reducer.at_boundary = self.is_gradient_accumulation_boundary()
        with self._watcher.phase("backward"):
            loss.backward(retain_graph=retain_graph)
            self._sharded.finish_backward()
        self._sharded.transport.accelerator.mark_step()
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch. After the last of an accumulation, update the weights."""
        optimizer = self._training_optimizer()
        if self.gradient_accumulation_steps() > 1 and self._sharded.reducer.has_unfinished_backward:
            raise AnyzeroError(
                "Accumulation needs engine.backward(loss), which scales the loss, "
                "in place of loss.backward()."
            )
        at_boundary = self.is_gradient_accumulation_boundary()
        self.micro_steps += 1
        self._sharded.reducer.is_mid_accumulation = not at_boundary
        if not at_boundary:
            return
        with self._watcher.phase("step"):
            optimizer.step()
        if optimizer.last_outcome and any(optimizer.last_outcome.used):
            self.global_steps += 1
            self.global_samples += self.train_batch_size()
            if optimizer.overflow:
                self.skipped_steps += 1
            elif self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs or {})
            rates = [float(group["lr"]) for group in optimizer.param_groups]
            counts = self.global_steps, self.global_samples, self.skipped_steps
            self._watcher.note_step(StepReport(*counts, rates, optimizer.last_outcome.norm, 1.0))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)

    def get_global_grad_norm(self) -> float | None:
        """The norm of the last step's whole gradient, before it was clipped."""
        outcome = self.optimizer.last_outcome if self.optimizer else None
        return outcome.norm if outcome else None

    def footprint(self) -> footprint.Footprint:
        """The bytes that this rank holds, by kind."""
        state = self.optimizer.state_tensors() if self.optimizer else []
        return footprint.measure(self._sharded, state)

    def destroy(self) -> None:
        """Free the gradients, master weights and optimizer state. The model keeps its weights."""
        self._finish_saving()
        self._watcher.close()
        if self.optimizer is not None:
            self.optimizer.release()
        self._sharded.stop_training()

    def is_gradient_accumulation_boundary(self) -> bool:
        return (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0

    def train_batch_size(self) -> int:
        return self._batch_sizes.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch_sizes.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch_sizes.accumulation_steps

    def zero_optimization_stage(self) -> int:
        return self._sharded.policy.config.zero_optimization.stage

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def _training_optimizer(self) -> ShardedOptimizer:
        self._raise_failed_save()
        if not self._sharded.is_training:
            raise AnyzeroError(
                "This engine was destroyed, or its model was given to another. "
                "Call initialize again to go on training."
            )
        if self.optimizer is None:
            raise AnyzeroError(
                "This engine has no optimizer, so it can only run forward. "
                'Pass optimizer= to initialize, or put an "optimizer" section in the config.'
            )
        return self.optimizer
