"""Take each gradient as autograd produces it, and decide when a flat is reduced."""

import itertools
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Protocol

import torch
from torch import nn

from anyzero._torch_private import in_backward
from anyzero.errors import AnyzeroError, warn
from anyzero.zero.backward import Backward, BackwardGatherer, Scaling, meet_after_backward
from anyzero.zero.changes import ParameterChanges
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.placeholder import GRAD
from anyzero.zero.reduce.accumulation import AccumulationState
from anyzero.zero.reduce.edits import GradientEdits
from anyzero.zero.reduce.foreign import ForeignGradients
from anyzero.zero.reduce.gradient import FlatGradient
from anyzero.zero.transport import Transport

_WITHHELD = (
    ".grad reads as None here, because this rank does not have the whole gradient: it has that "
    "only at stage 0, after the last backward of an accumulation, and not after a 1-bit "
    "optimizer's warm-up. Use safe_get_full_grad and safe_set_full_grad from anyzero.utils, "
    "get_global_grad_norm() and gradient_clipping."
)
_CLIPS_LATER = (
    "clip_grad_norm_ cannot see sharded gradients, so it returns 0, and the engine clips them to "
    "that norm at the step. Set gradient_clipping instead, and read get_global_grad_norm()."
)
_NOT_CLEARED = (
    "zero_grad was called between backward and step in the middle of an accumulation, so it was "
    "ignored, and those gradients will be applied. To keep a loss from training a model, call "
    "requires_grad_(False) on that model for the backward."
)
_WEIGHTED_LATE = (
    "The ranks' micro-batches may be uneven, and a plain backward() can weight only each rank's "
    "own gradients. That is wrong if the loss comes through a differentiable collective, as a "
    "contrastive loss over all ranks does. Call engine.backward(loss), which is right either way."
)

_MOST_FLATS_HOLDING = 3
"""Below stage 2, a held gradient takes memory beside its flat's whole buffer."""

_serial_numbers = itertools.count()


class Scaler(Protocol):
    """Whatever decides the factor that the loss is multiplied by."""

    scale: float


class Reducer:
    """What takes a model's gradients from autograd, and reduces each flat's once it has come."""

    def __init__(self, accumulation: AccumulationState, transport: Transport) -> None:
        """It does nothing until `attach`."""
        self.transport = transport
        self.serial_number = next(_serial_numbers)
        self._accumulation = accumulation
        self._scaler: weakref.ref[Scaler] | None = None
        self._step_sums: weakref.WeakMethod[Callable[[], bool]] | None = None
        self._edits = GradientEdits()
        self._kept_local: Collection[FlatGradient] = ()
        self._assigned_in_backward: dict[tuple[FlatGradient, int], float] = {}
        self._has_had_backward = self._is_averaged = False
        self.script_max_norm: float | None = None
        """What the script has asked for the gradients to be clipped to, at the next step."""
        self.last_factor = 1.0
        """What the last backward's gradients were multiplied by."""
        self._warn_once = cache(warn)

    def attach(
        self,
        gradients: Sequence[FlatGradient],
        untrained: Sequence[nn.Parameter],
        gatherer: BackwardGatherer,
        changes: ParameterChanges,
    ) -> None:
        """The gradients of `untrained` are thrown away, since whole ones would pile up."""
        self.gradients, self.gatherer, self._changes = gradients, gatherer, changes
        self._keeps_whole = all(gradient.keeps_whole for gradient in gradients)
        self._by_flat = {gradient.flat: gradient for gradient in gradients}
        self._foreign = ForeignGradients(self._accumulation)
        self._due = OrderedDict[FlatGradient, None]()
        self._in_flight = deque[FlatGradient]()
        self._holding = deque[FlatGradient]()
        self._arrived: dict[FlatGradient, set[int]] = {g: set() for g in gradients}
        # A flat is reduced once it has what it had last time. A wrong guess only costs time.
        self._awaited = {g: set(range(len(g.flat.parameters))) for g in gradients}
        weak_self = weakref.ref(self)  # Python cannot collect a cycle through a tensor's hooks
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(_take, weak_self, index, position))
            for index, gradient in enumerate(gradients)
            for position, parameter in enumerate(gradient.flat.parameters)
        ]
        discard = partial(_discard, weakref.ref(changes))
        self._hooks += [p.register_post_accumulate_grad_hook(discard) for p in untrained]
        self._release_gradients()

    @property
    def reduces_now(self) -> bool:
        """Whole gradients stay local until the backward that a step follows."""
        accumulation = self._accumulation
        return not accumulation.coalesces and (
            not self._keeps_whole or (accumulation.is_last_backward and not self._leaves_sums)
        )

    def leave_sums_to_step_if(self, method: Callable[[], bool]) -> None:
        """While it returns true, the step takes each rank's own gradients. It is held weakly."""
        self._step_sums = weakref.WeakMethod(method)

    @property
    def _leaves_sums(self) -> bool:
        method = self._step_sums and self._step_sums()
        return bool(method and method())

    @contextmanager
    def coalescing(self) -> Iterator[None]:
        """Reduce the gradients of all the body's backward passes once, at its end.

        After an error the other ranks may not be coming, so that is left to the step.
        """
        accumulation = self._accumulation
        was_coalescing, accumulation.coalesces = accumulation.coalesces, True
        try:
            yield
        finally:
            accumulation.coalesces = was_coalescing
        if self.reduces_now:
            agreement = self.transport.agreement
            with agreement.reporting("the end of coalesce_grad_reduction()"):
                agreement.begin_backward()
                self.reduce_all()
                meet_after_backward(self.transport)

    @contextmanager
    def keeping_local(self, gradients: Collection[FlatGradient]) -> Iterator[None]:
        """In the body these add up on this rank. The step then reduces each of them once."""
        try:
            self._kept_local = gradients
            yield
        finally:
            self._kept_local = ()

    def expect_all(self) -> None:
        """Have the step reduce each flat that no backward has, even if it has no gradient here.

        Another rank's micro-batches may have used weights that this one's did not.
        """
        for gradient in self.gradients:
            gradient.expect_reduction()

    @property
    def loss_scale(self) -> float:
        """The factor that all of its gradients carry."""
        scaler = self._scaler() if self._scaler else None
        return scaler.scale if scaler else 1.0

    def use_scaler(self, scaler: Scaler) -> None:
        """It is held weakly: a model that outlives its optimizer needs no scaled loss."""
        self._scaler = weakref.ref(scaler)

    def begin_backward(self, applied: Scaling, is_foreign: bool) -> float:
        """Return what turns the gradients of a loss that was scaled so into those that it expects.

        A foreign backward is another engine's, whose loss has passed through this model.
        """
        if applied.loss_scale is None and self.loss_scale != 1:
            raise AnyzeroError(
                "Small fp16 gradients vanish unless the loss is scaled. Call engine.backward(loss) "
                "or engine.scale(loss).backward() in place of loss.backward()."
            )
        if applied.weight is None and self._accumulation.shares:
            self._require_own_gradients()
        self._edits.commit(self.loss_scale)
        weight = self._accumulation.weight if applied.weight is None else 1
        if is_foreign:
            self._foreign.expect(self.gradients)
        else:
            self._foreign.keep()
            self._accumulation.backward_passes += 1
        self._has_had_backward = self._accumulation.has_new_gradients = True
        self._is_averaged = False
        divisor = self._accumulation.accumulation_steps if applied.averages else 1
        self.last_factor = self.loss_scale / (applied.loss_scale or 1) * applied.divisor / divisor
        self.last_factor *= weight
        return self.last_factor

    def finish_backward(self) -> None:
        while self._assigned_in_backward:
            (gradient, position), factor = self._assigned_in_backward.popitem()
            parameter = gradient.flat.parameters[position]
            if (values := GRAD.__get__(parameter)) is not None:
                GRAD.__set__(parameter, None)
                self._add(gradient, position, values, factor)
        self._changes.take_gradients(self.last_factor)
        for gradient, arrived in self._arrived.items():
            if arrived:
                self._awaited[gradient], self._arrived[gradient] = arrived, set()
        if self.reduces_now:
            self.reduce_all()
        for gradient in self._kept_local if self.reduces_now else self.gradients:
            gradient.copy_held()

    @torch.no_grad()
    def reduce_all(self) -> None:
        self._edits.commit(self.loss_scale)
        left = [g for g in self.gradients if g.has_unreduced and g not in self._kept_local]
        self._due |= dict.fromkeys(sorted(left, key=lambda gradient: -gradient.flat.order))
        self._reduce_due(may_put_off=False)
        self._finish_in_flight()
        self._is_averaged = True

    def reduce_for_step(self) -> None:
        """Reduce all that the step does not sum by itself. A sum that has been begun is ended."""
        if not self._leaves_sums:
            self.reduce_all()
            return
        with self.keeping_local({g for g in self.gradients if not g.is_reduced}):
            self.reduce_all()

    def zero_grad(
        self, only: Collection[torch.Tensor] | None = None, among: Flat | None = None
    ) -> None:
        """Discard the gradients, unless they are part of an accumulation that is under way.

        A caller that comes once for each parameter names its flat, to save searching them all.
        """
        self.transport.agreement.catch_up()  # after an error, so that all ranks discard the same
        if self._accumulation.is_mid_accumulation:
            self._drop_new_gradients(only)
            return
        for gradient in self.gradients if among is None else [self._by_flat[among]]:
            if gradient.used or gradient.is_reduced or self._edits:
                members = enumerate(gradient.flat.parameters)
                if positions := {i for i, p in members if only is None or p in only}:
                    self._edits.forget(gradient, positions)
                    gradient.discard(positions)
                    self._arrived[gradient] -= positions
        self._changes.forget_gradients(only)
        last_first = reversed(self.gradients)  # since such a caller starts with the first
        is_any_left = self._edits or any(g.used or g.is_reduced for g in last_first)
        if self.has_gradients and not (is_any_left or self._changes.gradients):
            self.clear()

    def clear(self) -> None:
        self._due.clear()
        self._edits.clear()
        self._assigned_in_backward.clear()
        self._changes.forget_gradients()
        self._foreign.keep()
        self._has_had_backward = self._is_averaged = self._accumulation.has_new_gradients = False
        self.script_max_norm, self._accumulation.backward_passes = None, 0
        for gradient in self.gradients:
            gradient.clear()
            self._arrived[gradient].clear()
        self._release_gradients()

    def detach(self) -> None:
        """Let go of the flats. Unless it is cleared first, the accumulation may go on in others."""
        for hook in self._hooks:
            hook.remove()
        self._foreign.keep()
        self._edits.clear()
        self.gradients, self._arrived, self._awaited, self._by_flat = [], {}, {}, {}
        self._in_flight.clear()
        self._holding.clear()

    def take(self, gradient: FlatGradient, position: int, parameter: nn.Parameter) -> None:
        """Autograd has given a parameter its gradient. This is where a reduction starts."""
        if position in gradient.flat.resized:  # so it waits in `.grad` for the end of backward
            Backward.current().factor_for(self)
        elif (values := GRAD.__get__(parameter)) is not None:
            GRAD.__set__(parameter, None)
            self._add(gradient, position, values, Backward.current().factor_for(self))

    def add_product(
        self, gradient: FlatGradient, position: int, left: torch.Tensor, right: torch.Tensor
    ) -> bool:
        """Add a gradient that is a product of matrices, if that can be done as it is computed."""
        factor = Backward.current().factor_for(self)
        return gradient in self._kept_local and gradient.add_product(position, left, right, factor)

    # ---- The script's own use of `.grad` ---------------------------------------------------------

    @property
    def has_had_backward(self) -> bool:
        return self._has_had_backward

    @property
    def has_gradients(self) -> bool:
        """Whether any rank may have one, as far as this rank knows."""
        return self._has_had_backward or self._is_averaged or bool(self._edits)

    @property
    def offers_gradients(self) -> bool:
        """Whether this rank has every gradient whole and averaged, or can make it so alone."""
        is_alone = self.transport.mesh.size == 1
        has_all = self.gradients[0].flat.owns_all and not self._changes.gradients
        return has_all and (self._is_averaged or is_alone)

    def read(self, flat: Flat, position: int) -> torch.Tensor | None:
        """What a parameter's `.grad` gives. It never waits for another rank."""
        gradient = self._by_flat[flat]
        if self._edits.has(gradient, position):
            return self._edits.get(gradient, position)
        if in_backward():
            return None
        if self.offers_gradients:
            if not self._is_averaged and any(g.has_unreduced for g in self.gradients):
                self.reduce_all()
            return self._edits.hand_out(gradient, position, self.loss_scale)
        if self._has_had_backward or gradient.used:
            self._edits.withhold(gradient, position)
        if self._accumulation.has_new_gradients:
            self._warn_once(_WITHHELD)
        return None

    def assign(self, flat: Flat, position: int, values: torch.Tensor | None) -> None:
        """What assigning to a parameter's `.grad` does."""
        gradient, accumulation = self._by_flat[flat], self._accumulation
        if in_backward():  # it stands in for autograd, so it is local and scaled
            GRAD.__set__(flat.parameters[position], values)
            self._assigned_in_backward[gradient, position] = Backward.current().factor_for(self)
        elif values is not None or self._edits.is_assigned(gradient, position):
            self._edits.assign(gradient, position, values)
        # Between the micro-batches of an accumulation, clearing does nothing, as with `zero_grad`.
        elif self.has_gradients and (
            accumulation.has_new_gradients or not accumulation.is_mid_accumulation
        ):
            self._edits.assign(gradient, position, None)

    def clip_at_step(self, max_norm: float) -> None:
        self._warn_once(_CLIPS_LATER)
        self.script_max_norm = min(max_norm, self.script_max_norm or max_norm)

    # ---- Internals -------------------------------------------------------------------------------

    def _require_own_gradients(self) -> None:
        """A weight that the loss did not get can only go on gradients of this rank's loss alone."""
        if self.transport.mesh.shape.size_of(["ep"]) > 1:
            raise AnyzeroError(
                "With expert parallelism, this engine's loader needs engine.backward(loss) in "
                "place of loss.backward(). Each rank's loss has a weight of its own, and an "
                "expert's gradient comes from the losses of several ranks."
            )
        if self._accumulation.weight != 1 and self.transport.mesh.size > 1:
            self._warn_once(_WEIGHTED_LATE)  # the script's own collectives cannot be seen from here

    def _release_gradients(self) -> None:
        """With accumulation it would save nothing, since later forwards run beside them."""
        if self._accumulation.accumulation_steps == 1:
            for gradient in self.gradients:
                gradient.release()

    def _drop_new_gradients(self, only: Collection[torch.Tensor] | None) -> None:
        """Discard what has come since the last micro-step, or warn that it cannot be done."""
        if not self._accumulation.has_new_gradients:
            return
        trained = (p for gradient in self.gradients for p in gradient.flat.parameters)
        drops_all = only is None or all(p in only for p in trained)
        if drops_all and not self._changes.gradients and self._foreign.drop():
            self._edits.clear()
            self._is_averaged = self._accumulation.has_new_gradients = False
        else:
            self._warn_once(_NOT_CLEARED)

    def _add(
        self, gradient: FlatGradient, position: int, values: torch.Tensor, factor: float
    ) -> None:
        segment = gradient.flat.layout.segments[position]
        if values.shape != segment.shape:
            raise AnyzeroError(
                f"{segment.name} got a gradient of shape {tuple(values.shape)}, not "
                f"{tuple(segment.shape)}. Resize it outside forward and backward."
            )
        arrived = self._arrived[gradient]
        reduces_now = self.reduces_now and gradient not in self._kept_local
        if values.requires_grad or values.layout is not torch.strided:
            values = values.detach().to_dense()
        if not (reduces_now or self._keeps_whole):
            gradient.coalesce(position, values, factor)
            return
        if len(self._in_flight) > 1 and not gradient.has_unreduced:
            self._finish_in_flight(leaving=1)
        if self._keeps_whole and gradient not in self._holding:
            self._holding.append(gradient)
            if len(self._holding) > _MOST_FLATS_HOLDING:  # the oldest may await an unused parameter
                self._holding.popleft().copy_held()
        gradient.add(position, values, factor, reduces_now)
        arrived.add(position)
        if not arrived >= self._awaited[gradient]:
            return
        if reduces_now:
            self._due[gradient] = None
            self._reduce_due(may_put_off=True)
        else:
            gradient.copy_held()

    @torch.no_grad()
    def _reduce_due(self, *, may_put_off: bool) -> None:
        """Start what is due. Gradients on their way take the memory of two flats at most.

        So the host waits for a reduction only once a third flat's worth is needed. Until then the
        next one queues behind it, and the link does not idle between them.
        """
        while self._due:
            gradient = next(iter(self._due))
            if gradient.has_unreduced:  # another rank may have asked for it first
                self._finish_in_flight(leaving=0 if gradient.needs_buffer else 1)
                if not gradient.ask_to_reduce(may_put_off=may_put_off):
                    return
                self._in_flight.append(gradient)
                if not self.transport.overlaps:
                    self._finish_in_flight()
            del self._due[gradient]

    def _finish_in_flight(self, leaving: int = 0) -> None:
        while len(self._in_flight) > leaving:
            self._in_flight.popleft().finish_reducing()


def _discard(weak_changes: "weakref.ref[ParameterChanges]", parameter: torch.Tensor) -> None:
    if changes := weak_changes():
        changes.discard_gradient(parameter)


def _take(
    weak_reducer: "weakref.ref[Reducer]", index: int, position: int, parameter: nn.Parameter
) -> None:
    if reducer := weak_reducer():
        reducer.take(reducer.gradients[index], position, parameter)
