"""The engine of a model that has been cut into stages. It runs a whole batch in each call."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NoReturn

import torch

from anyzero._torch_private import is_called_from
from anyzero.engine.engine import Engine
from anyzero.engine.pipeline.actions import Actions, Batch
from anyzero.engine.pipeline.data import read_together, repeated, warn_of_other_samples
from anyzero.engine.pipeline.links import Links, Message
from anyzero.engine.pipeline.loans import Loans
from anyzero.engine.pipeline.stopping import Watch
from anyzero.errors import AnyzeroError, ConfigError
from anyzero.mesh.axes import DATA_AXES, SHARD_AXES
from anyzero.parallel.communication import Communicator
from anyzero.parallel.pipeline.schedules.orders import make_schedule, splits_backward
from anyzero.parallel.pipeline.schedules.schedule import Kind, Schedule
from anyzero.parallel.pipeline.schedules.simulation import simulate
from anyzero.parallel.pipeline.stage import Placement, StagedModel
from anyzero.zero.backward import Scaling
from anyzero.zero.gather.compiling import compile_block
from anyzero.zero.offload.state_offloader import State


class PipelineEngine(Engine):
    """What `initialize` returns for a pipeline. It has `train_batch` and `eval_batch`."""

    def __init__(self, *arguments: Any, staged: StagedModel, repeats_loss: bool) -> None:
        """Collective. If the job `repeats_loss`, each rank along `sp` has all of the loss."""
        super().__init__(*arguments)
        transport = self._sharded.transport
        mesh, ranks = transport.mesh, transport.mesh.group(["pp"])
        self.staged = staged
        self.stage_id, self.num_stages = ranks.rank, ranks.size
        """This rank's place along `pp`, and the size of that axis."""
        self._links = Links(transport, ranks, _peers_of(staged, ranks.rank))
        self._replicas = Communicator(mesh.group(DATA_AXES))
        self._sharing_loss = Communicator(mesh.group(["pp"] if repeats_loss else ["pp", "sp"]))
        """The ranks whose parts of a micro-batch's loss add up to it."""
        self._copies_of_loss = mesh.shape.size_of([*DATA_AXES, "tp", *["sp"] * repeats_loss])
        loader = self._feed.any_loader
        self._data: Iterator[Any] | None = None if loader is None else repeated(loader)
        self._batch_fn: Callable[[Any], Any] | None = None
        self._has_compared_data = False
        self._last_loss: torch.Tensor | None = None

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> torch.Tensor:
        """Train on the next `gradient_accumulation_steps` micro-batches, and step.

        Every rank must call it, and gets the mean loss over all the micro-batches and replicas.
        """
        if not torch.is_grad_enabled():
            raise AnyzeroError("train_batch needs gradients. Under no_grad, call eval_batch.")
        loss_scale, count = self._training_optimizer().loss_scale, self.micro_batches
        if data_iter is not None:
            self.set_dataiterator(data_iter)
        if self._feed.has_schedules:
            self._feed.follow_schedules(self._steps_begun())
        micro_batches = self._read("train_batch", self._data, count)
        weights = [share * count for share in self._accumulation.shares] or [1.0] * count
        if not self._has_compared_data:
            self._has_compared_data = True
            warn_of_other_samples(micro_batches[0], self._sharded.transport.mesh)
        self._sharded.follow_changes()
        if not self.module.training:
            self.module.train()
        schedule = self._schedule(count, is_training=True)
        scaling = Scaling(loss_scale, count, weight=1)
        actions = self._run(Batch(schedule, micro_batches, scaling, weights=weights))
        self._sharded.reducer.expect_all()
        loss = self._last_loss = self._mean_loss(actions.results)
        self._monitor.note_loss(loss)
        accumulation, forced = self._accumulation, self._accumulation.forced_boundary
        accumulation.micro_steps += count - 1
        try:
            accumulation.forced_boundary, accumulation.backward_passes = True, count
            super().step()
        except BaseException:
            self._sharded.reducer.clear()  # or the next batch would add to this one
            raise
        finally:
            accumulation.forced_boundary = forced
        return loss

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Run only the forwards of a batch, in evaluation mode. Every rank must call it.

        It returns the mean loss, or with `reduce_output=None` a list of this replica's losses.
        Without `compute_loss`, the last stage gets its outputs in their place. `return_logits`
        makes a pair of that and the last micro-batch's output, which only the last stage has.
        """
        count = self.micro_batches if num_micro_batches is None else num_micro_batches
        if count < 1 or str(reduce_output).lower() not in ("avg", "none"):
            raise ConfigError(
                'eval_batch needs a reduce_output of "avg" or None, and at least one micro-batch.'
            )
        micro_batches = self._read("eval_batch", data_iter, count)
        schedule = self._schedule(count, is_training=False)
        modes = {module: module.training for module in self.module.modules()}
        try:
            self.module.eval()
            with torch.no_grad():
                actions = self._run(
                    Batch(schedule, micro_batches, None, compute_loss, return_logits)
                )
        finally:
            for module, mode in modes.items():
                module.training = mode
        averages = str(reduce_output).lower() == "avg"
        result: Any = actions.results
        if compute_loss:
            result = self._mean_loss(result) if averages else self._each_loss(result, count)
        elif averages and self.is_last_stage():
            result = self._mean_output(result)
        if not (self.is_last_stage() or (compute_loss and bcast_loss)):
            result = None
        return (result, actions.last_output) if return_logits else result

    def measure_split(self, data_iter: Iterator[Any] | None) -> list[str]:
        """Evaluate one batch, and return the `pipeline.split` that evens out its layers' times.

        Every rank must call it, and gets the same list. This engine keeps its own stages.
        """
        return self.staged.measure_split(lambda: self.eval_batch(data_iter))

    def get_additional_losses(self) -> dict[str, torch.Tensor] | None:
        """The last batch's mean of each loss that a `PipelineModule` reports by this method."""
        return getattr(self.staged, "additional_losses", None)

    @property
    def micro_batches(self) -> int:
        return self.gradient_accumulation_steps()

    def is_first_stage(self) -> bool:
        return 0 in self.staged.stages

    def is_last_stage(self) -> bool:
        """Whether this rank computes the loss. In a V, that is the first rank."""
        return self.staged.placement.stages - 1 in self.staged.stages

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        """Have `train_batch` read one epoch of it."""
        self._data = itertools.chain.from_iterable([loader])  # only a rank that reads starts it

    def set_dataiterator(self, iterator: Iterator[Any]) -> None:
        self._data = iterator

    def set_batch_fn(self, fn: Callable[[Any], Any] | None) -> None:
        """Have each micro-batch pass through a function as it is read.

        A rank with no iterator calls it with `None`, so it may fetch the batch from another rank.
        """
        self._batch_fn = fn

    def forward(self, *inputs: Any, **kwargs: Any) -> NoReturn:
        _refuse("be called")

    def backward(self, *arguments: Any, **options: Any) -> NoReturn:
        _refuse("run backward()")

    def step(self, *arguments: Any, **options: Any) -> NoReturn:
        _refuse("run step()")

    def destroy(self) -> None:
        super().destroy()
        self._links.close()

    # ---- Internals -------------------------------------------------------------------------------

    def _compile(self, options: dict[str, Any]) -> None:
        for layer in self.staged.layers:
            compile_block(layer, options)

    def _read(self, call: str, data: Iterator[Any] | None, count: int) -> list[Any]:
        self._sharded.refuse_if_damaged()
        if not self._links.close.alive:
            raise AnyzeroError(f"This engine was destroyed, so it cannot run {call}.")
        transport = self._sharded.transport
        if data is None and self._batch_fn:
            data = itertools.repeat(None)
        if any(stage.needs_batch for stage in self.staged.stages.values()):
            return read_together(call, data, count, self._batch_fn, transport)
        if self._feed.loader and call == "train_batch" and data is not None:
            return read_together(call, data, count, lambda _: None, transport)  # to keep its place
        return read_together(call, itertools.repeat(None), count, None, transport)

    def _schedule(self, micro_batches: int, is_training: bool) -> Schedule:
        placement = self.staged.placement
        splits = splits_backward(self._settings.pipeline.schedule, placement)
        return _schedule_for(placement, micro_batches, splits, is_training)

    def _run(self, batch: Batch) -> Actions:
        """Do this rank's part of the schedule. If that fails on any rank, all raise."""
        sharded, links = self._sharded, self._links
        sharded.offloader.reload(State.lp_params)
        loans = Loans(self.staged.tied_weights, self.stage_id)
        messages = [*loans.weight_messages, *_messages_of(batch.schedule, self.stage_id)]
        messages += loans.gradient_messages if batch.scaling else []
        watch = Watch(sharded.transport.mesh)
        links.begin(messages, watch.check)
        try:
            with (
                watch,
                sharded.pipelining(loans.lent) as whole,
                watch.stopping_together(links, self._lockstep_axes()),
                loans.lending(self.module, links, sharded.policy.accumulation_dtype),
            ):
                whole.update(loans.borrowed.values())
                actions = Actions(batch, self.staged, sharded, links, whole)
                for action in batch.schedule.actions[self.stage_id]:
                    watch.place = str(action)
                    watch.check()
                    with self._phase("forward" if action.kind is Kind.FORWARD else "backward"):
                        actions.do(action)
                watch.place = "the end of the batch"
                if batch.scaling:
                    actions.add_gradients(loans.return_gradients(links))
        finally:
            if watch.has_stopped_cleanly:
                sharded.reducer.clear()
        try:
            self.staged.finish_batch()
        except BaseException:
            sharded.reducer.clear()
            raise
        return actions

    def _lockstep_axes(self) -> tuple[str, ...]:
        """Those along which the ranks of a stage make collectives in each action."""
        has_experts = self._sharded.transport.mesh.shape.size_of(["ep"]) > 1
        return (*SHARD_AXES, "tp") if has_experts or self._sharded.exceeds_budget else ("sp", "tp")

    def _mean_loss(self, losses: list[torch.Tensor]) -> torch.Tensor:
        total = torch.zeros(1, dtype=torch.float32, device=self.device)
        if losses:
            total += torch.stack(losses).mean() / self._copies_of_loss
        self._sharded.transport.all_reduce("the loss", total)
        return total[0]

    def _each_loss(self, losses: list[torch.Tensor], count: int) -> list[torch.Tensor]:
        own = torch.stack(losses).float() if losses else torch.zeros(count, device=self.device)
        return list(self._sharing_loss.sum(own))

    def _mean_output(self, outputs: list[Any]) -> torch.Tensor:
        if not all(torch.is_tensor(each) and each.shape == outputs[0].shape for each in outputs):
            raise AnyzeroError(
                "The outputs are not tensors of one shape, so they have no average. Pass "
                "reduce_output=None to eval_batch."
            )
        return self._replicas.sum(
            sum(outputs[1:], outputs[0]) / (len(outputs) * self.dp_world_size)
        )


def refuse_trainers() -> None:
    """For `initialize`, before the model is cut."""
    if is_called_from(("transformers.trainer",)):
        raise ConfigError(
            "transformers' Trainer cannot run a pipeline: it calls the model on one micro-batch at "
            "a time, and gives each stage other samples. Remove pipeline.split, or write a loop "
            "around engine.train_batch(iterator)."
        )


def _refuse(what: str) -> NoReturn:
    raise AnyzeroError(
        f"A pipeline's engine cannot {what} on one micro-batch, since each rank has only its own "
        "stages. Call train_batch(iterator), which also steps, or eval_batch(iterator)."
    )


@lru_cache(maxsize=8)
def _schedule_for(placement: Placement, count: int, splits: bool, is_training: bool) -> Schedule:
    schedule = make_schedule(placement, count, splits)
    return schedule if is_training else schedule.only({Kind.FORWARD})


@lru_cache(maxsize=8)
def _messages_of(schedule: Schedule, rank: int) -> list[Message]:
    """What the rank sends and receives, each under the action that makes it."""
    rank_of, messages = schedule.placement.rank_of, []
    for action in simulate(schedule).sending():
        destination = schedule.destination_of(action)
        assert destination is not None
        sender, receiver = rank_of(action.stage), rank_of(destination.stage)
        if rank in (sender, receiver):
            messages.append(Message(action, receiver if rank == sender else sender, rank != sender))
    return messages


def _peers_of(staged: StagedModel, rank: int) -> list[int]:
    placement = staged.placement
    pairs = list(itertools.pairwise(map(placement.rank_of, range(placement.stages))))
    pairs += [(tied.owner, borrower) for tied in staged.tied_weights for borrower in tied.borrowers]
    return sorted({other for pair in pairs if rank in pair for other in pair} - {rank})
