"""Do one rank's actions on the micro-batches of one batch."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from anyzero.engine.pipeline._torch_private import count_gradient_hooks
from anyzero.engine.pipeline.data import to_device
from anyzero.engine.pipeline.graphs import enter_graph, exits_of
from anyzero.engine.pipeline.links import Links
from anyzero.engine.pipeline.weight_gradients import WeightGradients
from anyzero.errors import AnyzeroError
from anyzero.parallel.pipeline.schedules.schedule import Action, Kind, Schedule
from anyzero.parallel.pipeline.stage import StagedModel, Tensors
from anyzero.zero.backward import Scaling, backward_pass, widened
from anyzero.zero.model import ShardedModel
from anyzero.zero.plan.precision import autocast_of, cast_inputs
from anyzero.zero.reduce.gradient import FlatGradient


@dataclass(frozen=True)
class Batch:
    """What a batch is to do, and with what."""

    schedule: Schedule
    micro_batches: Sequence[Any]
    scaling: Scaling | None
    """That of the loss. It is `None` in evaluation."""
    computes_loss: bool = True
    keeps_last_output: bool = False
    weights: Sequence[float] = ()
    """What each micro-batch's loss counts for in their mean, in training."""


@dataclass(frozen=True)
class _Graph:
    """What a stage's forward has left for its backward."""

    exits: Sequence[GradientEdge | None]
    input_gradients: Tensors
    weights: WeightGradients | None


class Actions:
    """The state of one rank's stages during one batch."""

    def __init__(
        self,
        batch: Batch,
        staged: StagedModel,
        sharded: ShardedModel,
        links: Links,
        whole: Collection[torch.Tensor],
    ) -> None:
        """`whole` has the parameters that stay so throughout."""
        self._batch, self._staged, self._sharded, self._links = batch, staged, sharded, links
        self._schedule, self._whole = batch.schedule, whole
        self._autocast: Callable[[], AbstractContextManager[Any]]
        self._autocast = autocast_of(sharded.policy.config, sharded.transport.device.type)
        self._splits_backward = Kind.WEIGHTS in batch.schedule.kinds
        self._places: dict[torch.Tensor, tuple[FlatGradient, int]] = {
            parameter: (gradient, position)
            for gradient in (sharded.reducer.gradients if self._splits_backward else ())
            for position, parameter in enumerate(gradient.flat.parameters)
        }
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._handed_over: dict[Action, Tensors] = {}
        """What a stage has left for its neighbour on this same rank."""
        self.results: list[Any] = []
        """The last stage's loss for each micro-batch, or else its output."""
        self.last_output: Any = None

    def do(self, action: Action) -> None:
        received = self._receive(action)
        self._links.look_ahead()
        accelerator = self._sharded.transport.accelerator
        accelerator.range_push(f"anyzero: {action}")
        try:
            if action.kind is Kind.FORWARD:
                self._forward(action, received)
            elif action.kind is Kind.BACKWARD:
                self._backward(action, received)
            else:
                self._weights(action)
        finally:
            accelerator.range_pop()
        accelerator.mark_step()

    def add_gradients(self, gradients: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Give parameters what other stages have computed for them."""
        for parameter, gradient in gradients:
            with self._backward_pass():
                torch.autograd.backward([parameter], [gradient])

    def _forward(self, action: Action, received: Tensors) -> None:
        stage, batch = self._staged.stages[action.stage], None
        if stage.needs_batch:
            batch = self._batch.micro_batches[action.micro_batch]
            batch = to_device(batch, self._sharded.transport)
            batch = cast_inputs(batch, self._sharded.policy.config)
        inputs, input_gradients = enter_graph(received)
        weights = WeightGradients(self._whole) if self._splits_backward else None
        is_last = self._schedule.destination_of(action) is None
        with self._autocast(), weights or nullcontext():
            output = stage.forward(batch, inputs)
            sent = self._take_output(action, output, batch) if is_last else output
        if not is_last:
            self._send(action, sent)
        if self._batch.scaling:
            self._graphs[action[1:]] = _Graph(exits_of(sent), input_gradients, weights)

    def _take_output(self, action: Action, output: Any, batch: Any) -> Tensors:
        """The model's. Backward is to start from what this returns."""
        if self._batch.keeps_last_output:
            self.last_output = output
        if not self._batch.computes_loss:
            self.results.append(output)
            return []
        if (loss := self._staged.loss(output, batch)).numel() != 1:
            raise AnyzeroError(f"The loss has the shape {tuple(loss.shape)}. Return one number.")
        loss = widened(loss).reshape(())
        if self._batch.weights and (weight := self._batch.weights[action.micro_batch]) != 1:
            loss = loss * weight
        self.results.append(loss.detach())
        return [loss]

    def _backward(self, action: Action, gradients: Tensors) -> None:
        graph = self._graphs.pop(action[1:])
        if self._schedule.source_of(action) is None:
            assert self._batch.scaling is not None
            loss = self.results[action.micro_batch]
            gradients = [torch.full_like(loss, self._batch.scaling.factor)]
        pairs = zip(graph.exits, gradients, strict=True)
        starts: dict[Any, torch.Tensor] = {e: g for e, g in pairs if e and g is not None}
        with self._backward_pass() as backward:
            backward.survey(edge.node for edge in starts)
            with graph.weights.collecting() if graph.weights else nullcontext():
                if starts:
                    torch.autograd.backward(list(starts), list(starts.values()))
            # Before the pass ends, since that may wait for reductions.
            self._send(action, graph.input_gradients)
        if graph.weights:
            self._graphs[action[1:]] = _Graph((), (), graph.weights)

    def _weights(self, action: Action) -> None:
        weights = self._graphs.pop(action[1:]).weights
        assert weights is not None
        with self._backward_pass():
            weights.compute(self._add_product)

    def _add_product(self, weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> bool:
        place = self._places.get(weight)
        # The reducer has one hook. Any other is the script's, and must see the gradient.
        if place is None or count_gradient_hooks(weight) > 1:
            return False
        return self._sharded.reducer.add_product(*place, left, right)

    def _backward_pass(self) -> Any:
        assert self._batch.scaling is not None
        return backward_pass(self._sharded.reducer, self._batch.scaling)

    def _send(self, action: Action, tensors: Tensors) -> None:
        if (destination := self._schedule.destination_of(action)) is None:
            return
        if destination.stage in self._staged.stages:
            self._handed_over[action] = tensors
        else:
            self._links.send(action, tensors)

    def _receive(self, action: Action) -> Tensors:
        if (source := self._schedule.source_of(action)) is None:
            return ()
        if source.stage in self._staged.stages:
            return self._handed_over.pop(source)
        return self._links.receive(source)
