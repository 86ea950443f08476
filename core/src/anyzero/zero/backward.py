"""One pass of autograd, through the models of any number of engines, whoever started it."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch.autograd.graph import Node

from anyzero._torch_private import after_backward, running_node
from anyzero.zero.agreement.interface import RequestKind
from anyzero.zero.transport import Transport


class BackwardGatherer(Protocol):
    """A model's gatherer, as a pass of autograd sees it."""

    def expect_backward_from(self, root: Node) -> None: ...

    def finish_backward(self) -> None: ...


class BackwardReducer(Protocol):
    """A model's reducer, as a pass of autograd sees it."""

    serial_number: int
    gatherer: BackwardGatherer
    transport: Transport

    @property
    def reduces_now(self) -> bool: ...

    def begin_backward(self, applied: "Scaling", is_foreign: bool) -> float: ...

    def finish_backward(self) -> None: ...


gatherers: "weakref.WeakSet[BackwardGatherer]" = weakref.WeakSet()
"""Every model's. A loss may have come through any of them."""


class Scaling(NamedTuple):
    """What was done to the loss."""

    loss_scale: float | None = None
    divisor: int = 1
    averages: bool = True
    """Whether gradients are to be the average over an accumulation's micro-batches."""
    weight: float | None = None
    """For the micro-batch's share of an uneven batch. If it is `None`, the reducer applies that."""

    @property
    def factor(self) -> float:
        weight = 1 if self.weight is None else self.weight
        return (self.loss_scale or 1) / self.divisor * weight


def run_backward(
    reducer: BackwardReducer, loss: torch.Tensor, scaling: Scaling, retain_graph: bool
) -> None:
    with backward_pass(reducer, scaling) as backward:
        if loss.requires_grad:  # if not, other ranks may still have gradients
            backward.survey([loss.grad_fn] if loss.grad_fn else [])
            scaled = loss if scaling.factor == 1 else widened(loss) * scaling.factor
            scaled.backward(retain_graph=retain_graph)


@contextmanager
def backward_pass(reducer: BackwardReducer, scaling: Scaling) -> Iterator["Backward"]:
    """The body runs autograd for that reducer's engine, from gradients that were scaled so."""
    backward = Backward(scaling, reducer)
    try:
        backward.factor_for(reducer)
        yield backward
    except BaseException:
        backward.release()
        raise
    finally:
        Backward.running = None
    backward.finish()


def scaled_for_plain_backward(loss: torch.Tensor, loss_scale: float) -> torch.Tensor:
    def begin(gradient: torch.Tensor) -> None:
        Backward.current(Scaling(loss_scale))

    scaled = widened(loss) * loss_scale
    scaled.register_hook(begin)
    return scaled


def meet_after_backward(transport: Transport) -> None:
    """Ranks that still have gradients need this one, which may next wait in a user's collective."""
    transport.agree(RequestKind.END_OF_BACKWARD, "the end of backward")


def widened(loss: torch.Tensor) -> torch.Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32))


class Backward:
    """One pass of autograd, with the models that it has entered and must finish at its end."""

    # Weak, because only autograd knows when a plain `loss.backward()` has raised.
    running: "weakref.ref[Backward] | None" = None

    def __init__(self, scaling: Scaling, starter: BackwardReducer | None = None) -> None:
        """`starter` belongs to the engine whose `backward` this is, if it is any engine's."""
        self._scaling, self._starter = scaling, starter
        self.is_surveyed = False
        self._entered: dict[BackwardGatherer, None] = {}
        self._factors: dict[BackwardReducer, float] = {}
        Backward.running = weakref.ref(self)

    @staticmethod
    def current(scaling: Scaling | None = None) -> "Backward":
        """For hooks. If no engine started this pass, it begins here, and ends with autograd's."""
        if not (backward := Backward.running and Backward.running()):
            backward = Backward(scaling or Scaling())
            after_backward(backward._finish_if_outermost)
        return backward

    def survey(self, roots: Iterable[Node]) -> None:
        """Given its first nodes, every way by which the pass enters a module can be found."""
        self.is_surveyed = True
        for root in roots:
            for gatherer in list(gatherers):
                gatherer.expect_backward_from(root)

    def enter(self, gatherer: BackwardGatherer) -> bool:
        """Note that the pass has entered a model, and say whether that is the first time."""
        is_new = gatherer not in self._entered
        self._entered[gatherer] = None
        return is_new

    def factor_for(self, reducer: BackwardReducer) -> float:
        """What turns this pass's gradients into those that the reducer's engine expects."""
        if reducer not in self._factors:
            is_foreign = self._starter not in (None, reducer)
            self._factors[reducer] = reducer.begin_backward(self._scaling, is_foreign)
            if reducer.reduces_now:
                reducer.transport.agreement.begin_backward()
        return self._factors[reducer]

    def _finish_if_outermost(self) -> None:
        if (outer := running_node()) is None:
            Backward.running = None
            self.finish()
        else:  # the end of a reentrant checkpoint's own pass
            self._resume_after(outer)

    def _resume_after(self, node: Node) -> None:
        def resume(gradients: object) -> None:
            for hook in hooks:
                hook.remove()
            after_backward(self._finish_if_outermost)

        hooks = [later.register_prehook(resume) for later, _ in node.next_functions if later]

    def release(self) -> None:
        for gatherer in self._entered | {reducer.gatherer: None for reducer in self._factors}:
            gatherer.finish_backward()

    def finish(self) -> None:
        self.release()
        trained = sorted(self._factors, key=lambda reducer: -reducer.serial_number)
        for reducer in trained:
            reducer.finish_backward()
        reducing = {r.transport.agreement: r.transport for r in trained if r.reduces_now}
        for transport in reducing.values():
            meet_after_backward(transport)
        for agreement in {r.transport.agreement for r in trained}.difference(reducing):
            agreement.end_forward()  # this pass has only gathered, as a forward does
