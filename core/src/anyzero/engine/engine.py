"""The engine: forward, backward and step."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from anyzero.checkpoint.methods import CheckpointMethods
from anyzero.config import BatchSizes
from anyzero.engine import footprint
from anyzero.engine import offloaded_states as parked_states
from anyzero.engine.monitor.monitor import Monitor, StepReport
from anyzero.engine.settings import SettingsMethods
from anyzero.errors import AnyzeroError, warn
from anyzero.optim.optimizer import ShardedOptimizer
from anyzero.zero.backward import Scaling, run_backward, scaled_for_plain_backward
from anyzero.zero.gather.compiling import compile_blocks
from anyzero.zero.model import ShardedModel
from anyzero.zero.offload.parking import State
from anyzero.zero.plan.precision import autocast_of, cast_inputs
from anyzero.zero.redirects import guard_load_state_dict


class Engine(SettingsMethods, CheckpointMethods, nn.Module):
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
        self.global_steps = self.global_samples = self.skipped_steps = 0
        self._sharded, self._batch_sizes = sharded, batch_sizes
        self._cadence, self._settings = sharded.cadence, sharded.policy.config
        self._autocast = autocast_of(self._settings, self.device.type)
        self._watcher = Monitor(module, sharded)
        self._was_step_applied = self.is_compiled = False
        guard_load_state_dict(self)
        if optimizer:
            stepper = weakref.ref(optimizer)  # the model, which keeps the cadence, may outlive it
            self._cadence.loss_scale = lambda: getattr(stepper(), "loss_scale", 1.0)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs = cast_inputs((inputs, kwargs), self._settings)
        with self._phase("forward"), self._autocast():
            return self.module(*inputs, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Add the loss's gradients to those accumulated. Return its share of the accumulation."""
        loss_scale = self._training_optimizer().loss_scale
        divisor = self.gradient_accumulation_steps() if scale_wrt_gas else 1
        self._watcher.note_loss(loss, is_divided=not scale_wrt_gas)
        with self._phase("backward"):
            self._sharded.parking.bring_back(State.lp_params)
            run_backward(
                self._sharded, loss, Scaling(loss_scale, divisor, scale_wrt_gas), retain_graph
            )
        self._sharded.transport.accelerator.mark_step()
        return loss / divisor if divisor > 1 else loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times fp16's loss scale, for a plain `backward()`."""
        return scaled_for_plain_backward(loss, self._training_optimizer().loss_scale)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch. After the last of an accumulation, update the weights."""
        optimizer = self._training_optimizer()
        self._was_step_applied = False
        if not self._cadence.end_micro_step():
            return
        with self._phase("step"):
            optimizer.step()
        if not (outcome := optimizer.last_outcome) or not any(outcome.used):
            return
        self.global_steps += 1
        self.global_samples += self.train_batch_size()
        self.skipped_steps += optimizer.overflow
        self._was_step_applied = not optimizer.overflow
        if self._was_step_applied and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs or {})
        counts = self.global_steps, self.global_samples, self.skipped_steps
        report = StepReport(*counts, self.get_lr(), outcome.norm, optimizer.loss_scale)
        self._watcher.note_step(report)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients add up as ever. Below stage 2, they are not sent until the block has ended."""
        synced, self._cadence.syncs = self._cadence.syncs, False
        try:
            yield
        finally:
            self._cadence.syncs = synced

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Say whether `step` updates the weights, from now on. `None` goes back to counting."""
        self._cadence.forced_boundary = is_boundary

    def compile(
        self,
        backend: Any = None,
        compile_kwargs: dict[str, Any] | None = None,
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compile the model's blocks with `torch.compile`. A second call does nothing."""
        if schedule is not None or compiled_autograd_enabled:
            warn(
                "schedule and compiled_autograd_enabled have no effect: blocks compile one by one."
            )
        if not self.is_compiled:
            backend = backend or self._sharded.transport.accelerator.get_compile_backend()
            options = (compile_kwargs or {}) | {"backend": backend}
            compile_blocks(self.module, self._sharded.policy, **options)
            self.is_compiled = True

    def was_step_applied(self) -> bool:
        return self._was_step_applied

    def get_lr(self) -> list[float]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [float(group["lr"]) for group in groups if "lr" in group]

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

    def offload_states(
        self,
        include: Iterable[State | str] | None = None,
        device: Any = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Move state to host memory until it is next needed. Every rank must call it."""
        parked_states.park(self._sharded, self.optimizer, include, device, pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Bring it all back now. Every rank must call it."""
        with self._sharded.transport.together("reload_states()"):
            self._sharded.parking.bring_back()

    def destroy(self) -> None:
        """Free the gradients, master weights and optimizer state. The model keeps its weights."""
        self._finish_saving()
        self._watcher.close()
        if self.optimizer is not None:
            self.optimizer.release()
        self._sharded.stop_training()

    _consolidated_16bit_state_dict = CheckpointMethods._zero3_consolidated_16bit_state_dict

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        with self._sharded.transport.agreement.reporting(name), self._watcher.phase(name):
            self._raise_failed_save()
            self._sharded.refuse_if_damaged()
            yield

    def _training_optimizer(self) -> ShardedOptimizer:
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
