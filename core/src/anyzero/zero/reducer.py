"""Take each gradient as autograd produces it, and decide when a flat is reduced."""

import weakref
from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from anyzero.errors import AnyzeroError
from anyzero.zero.gradient import FlatGradient
from anyzero.zero.transport import Transport


class Reducer:
    def __init__(
        self,
        gradients: Sequence[FlatGradient],
        untrained: Sequence[nn.Parameter],
        transport: Transport,
    ) -> None:
        """The gradients of `untrained` are thrown away, since whole ones would pile up."""
        self.gradients = gradients
        self.at_boundary = True
        """Whether a step follows this backward. Until one does, whole gradients stay local."""
        self.is_mid_accumulation = False
        self._transport = transport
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
    def has_unfinished_backward(self) -> bool:
        return any(self._arrived.values())

    def finish_backward(self) -> None:
        """Reduce whatever is left."""
        for gradient in reversed(self.gradients):
            self._reduce_if_due(gradient)
            if self._arrived[gradient]:
                self._awaited[gradient], self._arrived[gradient] = self._arrived[gradient], set()
        self._finish_in_flight()

    def zero_grad(self) -> None:
        """Discard the gradients, unless they are part of an accumulation that is under way."""
        if not self.is_mid_accumulation:
            self.clear()

    def clear(self) -> None:
        for gradient in self.gradients:
            gradient.clear()
            self._arrived[gradient].clear()

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.clear()
        self.gradients, self._arrived, self._awaited, self._in_flight = [], {}, {}, None

    @torch.no_grad()
    def take(self, gradient: FlatGradient, position: int, parameter: nn.Parameter) -> None:
        values, parameter.grad = parameter.grad, None
        if values is None:
            return
        segment = gradient.flat.layout.segments[position]
        if values.shape != segment.shape:
            raise AnyzeroError(
                f"{segment.name} got a gradient of shape {tuple(values.shape)}, not "
                f"{tuple(segment.shape)}. Resize parameters before initialize."
            )
        gradient.add(position, values.to_dense())
        self._arrived[gradient].add(position)
        if self._arrived[gradient] >= self._awaited[gradient]:
            self._reduce_if_due(gradient)

    def _reduce_if_due(self, gradient: FlatGradient) -> None:
        if gradient.has_unreduced and (self.at_boundary or not gradient.keeps_whole):
            self._finish_in_flight()  # one at a time, which bounds the buffers
            gradient.start_reducing()
            self._in_flight = gradient
            if not self._transport.overlaps:
                self._finish_in_flight()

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
