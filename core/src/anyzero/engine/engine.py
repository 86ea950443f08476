"""The engine, which is all that a training script sees: forward, backward, step and save."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from anyzero.checkpoint.checkpointer import Checkpointer
from anyzero.checkpoint.interruptions import is_interruption
from anyzero.checkpoint.load.loader import LoadOptions
from anyzero.checkpoint.state.components import Components, TrainState
from anyzero.config import BatchSizes
from anyzero.engine import footprint, offloaded_states
from anyzero.engine.boundaries import BoundaryCheck
from anyzero.engine.data.feed import Feed
from anyzero.engine.monitor.monitor import Monitor, StepReport
from anyzero.errors import AnyzeroError, ConfigError, warn
from anyzero.optim import scheduling
from anyzero.optim.optimizer import ShardedOptimizer
from anyzero.optim.outcome import Outcome, PendingOutcome
from anyzero.zero.backward import Scaling, run_backward, scaled_for_plain_backward
from anyzero.zero.gather.compiling import compile_blocks
from anyzero.zero.model import CUT_SHORT, ShardedModel
from anyzero.zero.offload.state_offloader import State
from anyzero.zero.params.placeholder import guard_load_state_dict
from anyzero.zero.plan.precision import autocast_of, cast_inputs

if TYPE_CHECKING:
    from anyzero.checkpoint.auto.run import ResumableRun

Folder = str | os.PathLike[str]


class Engine(nn.Module):
    """A model in training, as `initialize` returns it. Unknown attributes are the model's."""

    def __init__(
        self,
        module: nn.Module,
        sharded: ShardedModel,
        optimizer: ShardedOptimizer | None,
        lr_scheduler: Any,
        config: dict[str, Any],
        feed: Feed,
        boundary_check: BoundaryCheck | None = None,
    ) -> None:
        super().__init__()
        self.module = module
        self.optimizer, self.lr_scheduler = optimizer, lr_scheduler
        self.config = config
        self.device = sharded.transport.device
        coordinator = sharded.transport.coordinator
        self.global_rank, self.world_size = coordinator.rank, coordinator.size
        mesh = sharded.transport.mesh
        self.dp_rank, self.dp_world_size = mesh.data_rank, mesh.data_size
        """Which of the job's different micro-batches this rank runs, and how many there are."""
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self._sharded, self._feed = sharded, feed
        self._accumulation, self._settings = sharded.accumulation, sharded.policy.config
        self._autocast = autocast_of(self._settings, self.device.type)
        self._train_state = TrainState(self._accumulation)
        self._checkpointer, self._boundary_check = Checkpointer(sharded), boundary_check
        self._monitor = Monitor(module, sharded)
        self._last_update: PendingOutcome | None = None
        """That of the last call of `step`, if it ended an accumulation."""
        self._resumable: ResumableRun | None = None
        self.is_compiled = False
        guard_load_state_dict(self)

    # ---- Training --------------------------------------------------------------------------------

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._feed.has_schedules and self.module.training:
            kwargs |= self._feed.follow_schedules(self._steps_begun())
        inputs, kwargs = cast_inputs((inputs, kwargs), self._settings)
        with self._phase("forward"):
            self._sharded.before_forward()
            with self._autocast():
                return self.module(*inputs, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Add the loss's gradients to those accumulated. Return its share of the accumulation."""
        loss_scale = self._training_optimizer().loss_scale
        divisor = self.gradient_accumulation_steps() if scale_wrt_gas else 1
        if self._boundary_check:
            self._boundary_check.before_backward()
        weight = self._accumulation.weight
        self._feed.check_loss(loss)
        self._monitor.note_loss(loss if weight == 1 else loss * weight, not scale_wrt_gas)
        with self._phase("backward"):
            self._sharded.offloader.reload(State.lp_params)
            run_backward(
                self._sharded.reducer,
                loss,
                Scaling(loss_scale, divisor, scale_wrt_gas, weight),
                retain_graph,
            )
        self._sharded.transport.accelerator.mark_step()
        return loss / divisor if divisor > 1 else loss

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times fp16's loss scale, for a plain `backward()`."""
        return scaled_for_plain_backward(loss, self._training_optimizer().loss_scale)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch. After the last of an accumulation, update the weights."""
        optimizer = self._training_optimizer()
        self._last_update = None
        if not self._accumulation.at_boundary:
            self._accumulation.end_micro_step()
            return
        if self._boundary_check:
            self._boundary_check.before_update()
        steps = self.global_steps + 1
        update = self._update(optimizer, lr_kwargs or {})
        self._monitor.progress.note_step(steps)
        if not self._monitor.reports(steps):
            self._monitor.pass_over_step()
        elif (outcome := update.settle()).is_counted:
            counts = self.global_steps, self.global_samples, self.skipped_steps
            report = StepReport(*counts, self.get_lr(), outcome.norm, optimizer.loss_scale)
            self._monitor.note_step(report)
        if self._resumable:
            self._resumable.after_step(steps)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module.zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients add up as ever. Below stage 2, they are not sent until the block has ended."""
        synced, self._accumulation.syncs = self._accumulation.syncs, False
        try:
            yield
        finally:
            self._accumulation.syncs = synced

    def coalesce_grad_reduction(self) -> AbstractContextManager[None]:
        """At any stage, gradients add up on this rank, and are sent once, when the block ends."""
        return self._sharded.reducer.coalescing()

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._accumulation.at_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Say whether `step` updates the weights, from now on. `None` goes back to counting."""
        self._accumulation.forced_boundary = is_boundary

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
            self._compile((compile_kwargs or {}) | {"backend": backend})
            self.is_compiled = True

    # ---- Counters, and the last step -------------------------------------------------------------

    @property
    def global_steps(self) -> int:
        return self._counters().global_steps

    @global_steps.setter
    def global_steps(self, count: int) -> None:
        self._counters().global_steps = count

    @property
    def global_samples(self) -> int:
        return self._counters().global_samples

    @global_samples.setter
    def global_samples(self, count: int) -> None:
        self._counters().global_samples = count

    @property
    def skipped_steps(self) -> int:
        return self._counters().skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        self._counters().skipped_steps = count

    @property
    def micro_steps(self) -> int:
        return self._accumulation.micro_steps

    @micro_steps.setter
    def micro_steps(self, count: int) -> None:
        self._accumulation.micro_steps = count

    def was_step_applied(self) -> bool:
        return self._last_update is not None and self._last_update.settle().applied

    def get_lr(self) -> list[float]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [float(group["lr"]) for group in groups if group.get("lr") is not None]

    def get_global_grad_norm(self) -> float | None:
        """The norm of the last step's whole gradient, before it was clipped."""
        outcome = self.optimizer.last_outcome if self.optimizer else None
        return outcome.norm if outcome else None

    # ---- Batch sizes -----------------------------------------------------------------------------

    @property
    def _batch_sizes(self) -> BatchSizes:
        return self._feed.sizes

    def train_batch_size(self) -> int:
        return self._batch_sizes.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch_sizes.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch_sizes.accumulation_steps

    def get_batch_info(self) -> tuple[int, int, int]:
        sizes = self._batch_sizes
        return sizes.total, sizes.micro, sizes.accumulation_steps

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the number of accumulation steps to suit. Call it between two updates."""
        at_once = self._batch_sizes.micro * self.dp_world_size
        if train_batch_size < 1 or (train_batch_size % at_once and not self._feed.loader):
            raise ConfigError(
                f"train_batch_size must be a multiple of the micro-batch size times the ranks, "
                f"which is {at_once}, and {train_batch_size} is not."
            )
        sizes = BatchSizes.holding(train_batch_size, self._batch_sizes.micro, self.dp_world_size)
        self._accumulation.set_accumulation_steps(sizes.accumulation_steps)
        self._feed.sizes = sizes

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """The number of accumulation steps stays, so the whole batch changes."""
        if micro_batch_size < 1:
            raise ConfigError(f"The micro-batch size must be at least 1, not {micro_batch_size}.")
        total = micro_batch_size * self.gradient_accumulation_steps() * self.dp_world_size
        self._feed.sizes = replace(self._batch_sizes, total=total, micro=micro_batch_size)

    # ---- Settings --------------------------------------------------------------------------------

    def zero_optimization_stage(self) -> int:
        return self._settings.zero_optimization.stage

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def gradient_clipping(self) -> float:
        return self._settings.gradient_clipping

    def fp16_enabled(self) -> bool:
        return self._settings.fp16.enabled

    def bfloat16_enabled(self) -> bool:
        return self._settings.bf16.enabled

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Below stage 3, clients ask only of a model with split tensors, and save none if not."""
        zero = self._settings.zero_optimization
        is_split = zero.stage < 3 and self._settings.tensor_parallel.size > 1
        return is_split or zero.gather_16bit_weights_on_model_save

    # ---- Checkpoints -----------------------------------------------------------------------------

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Save all that is needed to resume, in `save_dir/tag`. Every rank must call it."""
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        self._checkpointer.save(
            self._components(),
            save_dir,
            tag,
            client_state,
            save_latest,
            exclude_frozen_parameters,
        )
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
        *,
        allow_pickle: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """The checkpoint's folder and the client state, or two `None`. Every rank must call it."""
        options = LoadOptions(
            strict=load_module_strict,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
            train_state=not load_module_only,
            allow_pickle=allow_pickle,
            custom_load_fn=custom_load_fn,
        )
        name = None if tag is None else str(tag)
        if self._resumable:
            return self._resumable.load(Path(load_dir), name, options)
        return self._checkpointer.load(self._components(), Path(load_dir), name, options)

    def wait_for_checkpoint(self) -> None:
        """Return once a save in the background is on the disk, or raise its error."""
        self._checkpointer.wait()

    # ---- Whole weights ---------------------------------------------------------------------------

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the whole state dict as one file, and say if it did. Every rank must call it."""
        path, is_sharded = Path(save_dir, save_filename), self._sharded.policy.shards_weights
        if is_sharded and not self.zero_gather_16bit_weights_on_model_save():
            warn(f"{path} is not written, since stage3_gather_16bit_weights_on_model_save is off.")
            return False
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        self._checkpointer.save_whole_state_dict(path, state)
        return True

    save_fp16_model = save_16bit_model

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """The whole state dict on rank 0, and `None` on the others. Every rank must call it."""
        return self._checkpointer.whole_state_dict(self.module, exclude_frozen_parameters)

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        """The model's own `state_dict`. At stage 3, call it inside `GatheredParameters`."""
        state: dict[str, Any] = self.module.state_dict(
            destination=destination, prefix=prefix, keep_vars=keep_vars
        )
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state.pop(prefix + name, None)
        return state

    def load_module_state_dict(
        self,
        checkpoint: Mapping[str, Any],
        strict: bool = True,
        custom_load_fn: Callable[..., Any] | None = None,
        fetch_z3_params: bool = False,
    ) -> None:
        """Load the whole tensors in `checkpoint["module"]`. Every rank must call it."""
        self._checkpointer.load_whole_state_dict(
            self.module, lambda: checkpoint["module"], strict, custom_load_fn
        )

    # ---- Memory ----------------------------------------------------------------------------------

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
        offloaded_states.offload_states(self._sharded, self.optimizer, include, device, pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Bring it all back now. Every rank must call it."""
        offloaded_states.reload_states(self._sharded)

    def destroy(self) -> None:
        """Free the gradients, master weights and optimizer state. The model keeps its weights."""
        resumable, self._resumable = self._resumable, None
        if resumable:
            resumable.close()
        self._checkpointer.close()
        self._monitor.close()
        if self.optimizer is not None:
            self.optimizer.release()
        self._sharded.stop_training()

    # ---- Internals -------------------------------------------------------------------------------

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def _resume(self) -> None:
        """The end of `initialize`: with `checkpoint.auto_dir`, go on from where the run got to."""
        if self._settings.checkpoint.auto_dir and self.optimizer:
            from anyzero.checkpoint.auto.run import ResumableRun

            parts = self._sharded, self.optimizer, self._checkpointer
            self._resumable = ResumableRun(*parts, self._components, self.train_batch_size)

    def _compile(self, options: dict[str, Any]) -> None:
        compile_blocks(self.module, self._sharded.policy, **options)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        with self._sharded.transport.agreement.reporting(name), self._monitor.phase(name):
            self._checkpointer.raise_failure()
            self._sharded.refuse_if_damaged()
            yield

    def _update(self, optimizer: ShardedOptimizer, lr_kwargs: dict[str, Any]) -> PendingOutcome:
        """Move the weights, the counters and the schedule as one.

        If it ends with only some of them moved, the state is marked as damaged.
        """
        sharded, accumulation = self._sharded, self._accumulation
        updates, micro_steps, is_counted = sharded.updates_begun, accumulation.micro_steps, False
        samples = self._feed.check_step()
        try:
            accumulation.end_micro_step()
            with self._phase("step"), self._feed.scaled_rates(samples):
                optimizer.step()
            update = optimizer.last_step
            assert update is not None
            update.then(partial(_count, self._train_state, samples))
            self._feed.note_step()
            is_counted, self._last_update = True, update
            if self.lr_scheduler is not None:
                sharing = optimizer, optimizer.optimizer
                scheduling.advance(self.lr_scheduler, sharing, update, lr_kwargs)
        except BaseException as error:
            # Assume the worst first, since a second Ctrl-C may come at any of these lines.
            damage, sharded.damage = sharded.damage, sharded.damage or CUT_SHORT
            if sharded.updates_begun == updates:
                accumulation.micro_steps = micro_steps
                accumulation.restart()
                sharded.damage = damage
            elif (is_counted or isinstance(error, AnyzeroError)) and not is_interruption(error):
                sharded.damage = damage  # the optimizer refused, or the scheduler has run out
            raise
        return update

    def _counters(self) -> TrainState:
        """With the last step counted."""
        if self.optimizer is not None and self.optimizer.last_step:
            self.optimizer.last_step.settle()
        return self._train_state

    def _steps_begun(self) -> int:
        """`global_steps`, with no wait for the last step's outcome."""
        last = self.optimizer.last_step if self.optimizer else None
        return self._train_state.global_steps + bool(last and not last.is_settled)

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

    def _components(self) -> Components:
        data = self._feed if self._feed.has_state else None
        return Components(self.module, self.optimizer, self.lr_scheduler, self._train_state, data)


def _count(state: TrainState, samples: int, outcome: Outcome) -> None:
    if outcome.is_counted:
        state.count_step(samples, is_skipped=outcome.skipped)
