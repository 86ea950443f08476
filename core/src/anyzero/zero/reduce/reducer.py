"""Take each gradient as autograd produces it, and decide when a flat is reduced."""

import itertools
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import nn

from anyzero.errors import AnyzeroError
from anyzero.zero.backward import Backward, BackwardGatherer, Scaling
from anyzero.zero.reduce.accumulation import AccumulationState
from anyzero.zero.reduce.gradient import FlatGradient
from anyzero.zero.transport import Transport

_serial_numbers = itertools.count()


class Scaler(Protocol):
    """Whatever decides the factor that the loss is multiplied by."""

    scale: float


class Reducer:
    """What takes a model's gradients from autograd, and reduces each flat's once it has come."""

    def __init__(
        self,
        gradients: Sequence[FlatGradient],
        untrained: Sequence[nn.Parameter],
        accumulation: AccumulationState,
        gatherer: BackwardGatherer,
        transport: Transport,
    ) -> None:
        """The gradients of `untrained` are thrown away, since whole ones would pile up."""
        self.gradients, self.gatherer, self.transport = gradients, gatherer, transport
        self.serial_number = next(_serial_numbers)
        self._accumulation = accumulation
        self._scaler: weakref.ref[Scaler] | None = None
        self._keeps_whole = all(gradient.keeps_whole for gradient in gradients)
        self._due: dict[FlatGradient, None] = {}
        self._in_flight: FlatGradient | None = None
        self._arrived: dict[FlatGradient, set[int]] = {g: set() for g in gradients}
        # A flat is reduced once it has what it had last time. A wrong guess only costs time.
        self._awaited = {g: set(range(len(g.flat.parameters))) for g in gradients}
        weak_self = weakref.ref(self)  # Python cannot collect a cycle through a tensor's hooks
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(_take, weak_self, index, position))
            for index, gradient in enumerate(gradients)
            for position, parameter in enumerate(gradient.flat.parameters)
        ]
        self._hooks += [p.register_post_accumulate_grad_hook(_discard) for p in untrained]

    @property
    def reduces_now(self) -> bool:
        """Whole gradients stay local until the backward that a step follows."""
        return not self._keeps_whole or (
            self._accumulation.syncs and self._accumulation.at_boundary
        )

    @property
    def loss_scale(self) -> float:
        """The factor that all of its gradients carry."""
        scaler = self._scaler() if self._scaler else None
        return scaler.scale if scaler else 1.0

    def use_scaler(self, scaler: Scaler) -> None:
        """It is held weakly: a model that outlives its optimizer needs no scaled loss."""
        self._scaler = weakref.ref(scaler)

    def factor_for(self, applied: Scaling) -> float:
        """What turns the gradients of a loss that was scaled so into those that it expects."""
        if applied.loss_scale is None and self.loss_scale != 1:
            raise AnyzeroError(
                "Small fp16 gradients vanish unless the loss is scaled. Call engine.backward(loss) "
                "or engine.scale(loss).backward() in place of loss.backward()."
            )
        divisor = self._accumulation.accumulation_steps if applied.averages else 1
        return self.loss_scale / (applied.loss_scale or 1) * applied.divisor / divisor

    def finish_backward(self) -> None:
        for gradient, arrived in self._arrived.items():
            if arrived:
                self._awaited[gradient], self._arrived[gradient] = arrived, set()
        if self.reduces_now:
            self.reduce_all()

    @torch.no_grad()
    def reduce_all(self) -> None:
        left = [gradient for gradient in self.gradients if gradient.has_unreduced]
        self._due |= dict.fromkeys(sorted(left, key=lambda gradient: -gradient.flat.order))
        self._reduce_due(may_put_off=False)
        self._finish_in_flight()

    def zero_grad(self, only: Collection[torch.Tensor] | None = None) -> None:
        """Discard the gradients, unless they are part of an accumulation that is under way."""
        if self._accumulation.is_mid_accumulation:
            return
        for gradient in self.gradients:
            if gradient.used or gradient.is_reduced:
                members = enumerate(gradient.flat.parameters)
                if positions := {i for i, p in members if only is None or p in only}:
                    gradient.discard(positions)
                    self._arrived[gradient] -= positions

    def clear(self) -> None:
        self._due.clear()
        for gradient in self.gradients:
            gradient.clear()
            self._arrived[gradient].clear()

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.clear()
        self.gradients, self._arrived, self._awaited, self._in_flight = [], {}, {}, None

    def take(self, gradient: FlatGradient, position: int, parameter: nn.Parameter) -> None:
        """Autograd has given a parameter its gradient. This is where a reduction starts."""
        values, parameter.grad = parameter.grad, None
        if values is None:
            return
        segment = gradient.flat.layout.segments[position]
        if values.shape != segment.shape:
            raise AnyzeroError(
                f"{segment.name} got a gradient of shape {tuple(values.shape)}, not "
                f"{tuple(segment.shape)}. Resize parameters before initialize."
            )
        factor = Backward.current().factor_for(self)
        arrived, reduces_now = self._arrived[gradient], self.reduces_now
        if values.requires_grad or values.layout is not torch.strided:
            values = values.detach().to_dense()
        gradient.add(position, values, factor, reduces_now)
        arrived.add(position)
        if reduces_now and arrived >= self._awaited[gradient]:
            self._due[gradient] = None
            self._reduce_due(may_put_off=True)

    @torch.no_grad()
    def _reduce_due(self, *, may_put_off: bool) -> None:
        for gradient in list(self._due):
            if gradient.has_unreduced:  # another rank may have asked for it first
                self._finish_in_flight()  # one at a time, which bounds the buffers
                if not gradient.agree_to_reduce(may_put_off=may_put_off):
                    return
                gradient.start_reducing()
                self._in_flight = gradient
                if not self.transport.overlaps:
                    self._finish_in_flight()
            del self._due[gradient]

    def _finish_in_flight(self) -> None:
        if self._in_flight:
            self._in_flight.finish_reducing()
            self._in_flight = None


def _discard(parameter: torch.Tensor) -> None:
    parameter.grad = None


def _take(
    weak_reducer: "weakref.ref[Reducer]", index: int, position: int, parameter: nn.Parameter
) -> None:
    if reducer := weak_reducer():
        reducer.take(reducer.gradients[index], position, parameter)
