"""Follow forward and backward through the model, and work out which units are in use."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import attrgetter

import torch
from torch import nn
from torch.autograd.graph import Node

from anyzero._torch_private import (
    in_backward,
    in_custom_function,
    in_reverse_transform,
    keeps_graph,
    next_node_number,
    node_number,
    running_node,
    unwrapped,
)
from anyzero.errors import AnyzeroError
from anyzero.zero.backward import Backward, gatherers
from anyzero.zero.gather.calls import (
    ModuleCall,
    entry_nodes,
    outputs_of,
    stashed_on,
    tensors_in,
    ways_in,
)
from anyzero.zero.gather.prefetcher import Prefetcher, Residency
from anyzero.zero.params.placeholder import guard_state_dict, is_placeholder
from anyzero.zero.params.unit import Unit, gradient_nodes

_MOST_PENDING = 1 << 13  # a model that never steps cannot tell which calls still have a graph
_NONE = frozenset[Unit]()


class Gatherer:
    """What knows which units forward and backward are using, and keeps just those unsharded."""

    def __init__(
        self, needs: Mapping[nn.Module, Sequence[Unit]], prefetcher: Prefetcher, is_trained: bool
    ) -> None:
        self._is_detached = False
        self.calls: list[ModuleCall] = []
        """The calls that are running, the outermost first."""
        self._prefetcher, self._is_trained = prefetcher, is_trained
        self._pending: dict[ModuleCall, None] = {}
        """The calls that backward has yet to enter."""
        self._recomputed: list[ModuleCall] = []
        """The calls that an activation checkpoint has made again, during this backward."""
        # The units that stay unsharded, besides those of `calls`, by what ends their use.
        self._in_backward: set[Unit] = set()
        self._until_backward_ends: set[Unit] = set()
        self._until_step: set[Unit] = set()
        self._is_in_pass = self._builds_second_order = self._is_pipelining = False
        self._choose_residency: Callable[[set[Unit]], Residency] | None = None
        flats = [flat for unit in set(chain(*needs.values())) for flat in unit.flats]
        self._gradient_nodes = [gradient_nodes(flat) for flat in flats]
        self._hooks = [module.register_state_dict_post_hook(guard_state_dict) for module in needs]
        gatherers.add(self)

    @property
    def is_running(self) -> bool:
        return bool(self.calls) or in_backward()

    @property
    def awaits_backward(self) -> bool:
        return bool(self._pending or self._until_step)

    @property
    def kept(self) -> Collection[Unit]:
        """The units that the budget keeps gathered until the step."""
        return self._prefetcher.kept

    @property
    def is_generating(self) -> bool:
        return self._choose_residency is not None

    @contextmanager
    def generating(self, choose_residency: Callable[[set[Unit]], Residency]) -> Iterator[None]:
        """The body runs the model again and again, so units are held until it ends.

        That starts at its first call without gradients: a body that trains has other uses for the
        memory. The function is then given the units that stay gathered anyway.
        """
        try:
            self._choose_residency = choose_residency
            yield
        finally:
            self._choose_residency = None
            self._let_go()

    @contextmanager
    def pipelining(self, needed_now: Iterable[Unit]) -> Iterator[set[Unit]]:
        """The body runs a pipeline's micro-batches. It is given the units that stay whole in it.

        Those are the kept ones, each from its first use, and those that are `needed_now`.
        """
        try:
            self._is_pipelining = True
            self._until_step.update(needed_now)
            self._prefetcher.unshard(_in_order(self._until_step))
            self._prefetcher.gather_kept()
            self._until_step |= self._prefetcher.kept
            yield set(self._until_step)
        finally:
            self._is_pipelining = False
            self._forget_calls()

    def note_raise(self, depth: int) -> None:
        """The calls beyond that depth are ending in an exception."""
        # That is how a stage leaves the model's forward. Backward follows, and finds no hooks.
        if self._is_pipelining and torch.is_grad_enabled() and not in_backward():
            for call in self.calls[depth:]:
                self._until_step |= call.held | call.kept

    def hold(self) -> None:
        """While `generating`, make whole the units that are to be held, unless they are."""
        if self._choose_residency and not self._prefetcher.is_holding:
            try:
                self._prefetcher.hold(self._choose_residency(self._prefetcher.kept))
            except BaseException:
                self._let_go()
                raise

    def note_dismissal(self) -> None:
        """A summons has ended. If a held unit was whole only by that, the next call holds anew."""
        if not self._prefetcher.held_are_whole:
            self._let_go()

    def keep(self, unit: Unit) -> None:
        """Make a unit whole for a use outside its modules, until this forward or backward ends."""
        if unit.is_summoned:
            return
        if self.calls:
            self.calls[0].kept.add(unit)
            if in_reverse_transform():
                self._until_step.add(unit)
        if in_backward():
            self._enter_pass()
            self._until_backward_ends.add(unit)
        self._prefetcher.unshard([unit])
        unit.protect_views()

    def enter_forward(self, needed: Sequence[Unit]) -> ModuleCall:
        """A module has been called. This is where a gather in forward starts."""
        if self._is_in_pass and not self.is_running:
            self.finish_backward()  # a plain `loss.backward()` raised
        if self._choose_residency and not (torch.is_grad_enabled() or in_custom_function()):
            self.hold()
        callers, kept = (self.calls[-1].held, self.calls[0].kept) if self.calls else (_NONE, set())
        units = needed if callers.isdisjoint(needed) else [u for u in needed if u not in callers]
        call = ModuleCall(units, callers.union(units), kept, next_node_number())
        self.calls.append(call)
        for unit in units:
            unit.enter_forward(callers)
        self._prefetcher.unshard(units)
        return call

    def expose(self, inputs: list[object], output: object) -> None:
        """Note the tensors that a user's hook has seen, since a loss may be made from them."""
        call = next((call for call in reversed(self.calls) if call.units), self.calls[0])
        seen = tensors_in([*inputs, output], but_not_in=inputs)
        self._hook(call, entry_nodes(seen, call.first_node))

    def prepare_backward(self, module: nn.Module, inputs: list[object], output: object) -> None:
        """The innermost call has returned. Hook the nodes by which backward can enter it."""
        call, is_outermost = self.calls[-1], len(self.calls) == 1
        if not (call.units or is_outermost):
            return
        if in_reverse_transform():  # whose graphs, of the first order and the second, have no hooks
            self._until_step |= call.held | call.kept
            return
        outputs = outputs_of(output, inputs)
        if is_outermost:  # the caller is about to use these, with nothing running
            returned = [tensor for tensor in outputs if isinstance(tensor, nn.Parameter)]
            self._until_step.update(_viewed_by(returned, call.held | call.kept))
        outputs += [unwrapped(value) for value in stashed_on(module) if type(value) is torch.Tensor]
        if torch.is_grad_enabled():
            self._hook(call, entry_nodes(outputs, call.first_node))
            call.last_node = next_node_number() - 1
        if call.has_tail:
            others = tensors_in([output, inputs, *map(stashed_on, module.modules())])
            self._hook(call, entry_nodes(others, call.first_node))
            # A custom autograd function takes a number even if nothing needs a gradient.
            if not any(tensor.requires_grad for tensor in chain(others, module.parameters())):
                call.last_node = -1
        for unit in _viewed_by(outputs, call.units):
            self.keep(unit)
        if call.hooked or call.has_tail:
            self._await_backward(call)
        if is_outermost and call in self._pending and self._expects_backward(inputs):
            self._until_backward_ends |= call.kept  # autograd may be keeping their memory anyway
            if call.has_tail:  # a plain backward may come to it with no warning
                self._hold_for_tails(self._until_step)

    def leave_forward(self, depth: int) -> None:
        """End all but that many calls, whether they returned or raised."""
        while len(self.calls) > depth:
            for unit in self.calls[-1].units:
                unit.leave_forward()
            call = self.calls.pop()
            if call.units or not self.calls:
                self._reshard_unused()
            if not self.is_running:
                self._prefetcher.end_forward()
                # The next token, or backward, goes on from here.
                if not (
                    self._prefetcher.is_holding or (call in self._pending and self._is_trained)
                ):
                    self._prefetcher.end_pass()

    def expect_backward_from(self, root: Node) -> None:
        for call, node in ways_in(root, self._pending):
            self._hook(call, [node])

    def finish_backward(self) -> None:
        for call in self._recomputed:
            self._forget(call)
        for held in (self._recomputed, self._in_backward, self._until_backward_ends):
            held.clear()
        if self._until_step and not (self._is_trained or self._builds_second_order):
            self._until_step.clear()
        self._is_in_pass = self._builds_second_order = False
        self._reshard_unused()
        self._prefetcher.end_pass()

    def free_idle(self) -> None:
        self._prefetcher.free_idle()

    def release_all(self) -> None:
        self._let_go()
        self._forget_calls()
        self.free_idle()

    def stop_training(self) -> None:
        self.release_all()
        self._is_trained = False

    def detach(self) -> None:
        self.release_all()
        self._is_detached = True
        self._gradient_nodes.clear()
        for hook in self._hooks:
            hook.remove()

    def _expects_backward(self, inputs: list[object]) -> bool:
        return self._is_trained or any(tensor.requires_grad for tensor in tensors_in(inputs))

    def _hook(self, call: ModuleCall, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if (number := node_number(node)) not in call.hooked:
                call.hooked[number] = None
                node.register_prehook(partial(self._enter_backward, call))

    def _await_backward(self, call: ModuleCall) -> None:
        for unit in call.units:
            unit.expect_backward(call)
        if in_backward():  # a checkpoint's recompute, whose own backward we cannot survey
            self._recomputed.append(call)
            if call.has_tail:
                self._until_backward_ends |= call.held
            return
        self._pending[call] = None
        if len(self._pending) > _MOST_PENDING:
            self._forget(next(iter(self._pending)))

    def _forget(self, call: ModuleCall) -> None:
        self._pending.pop(call, None)
        for unit in call.units:
            unit.forget_backward(call)

    def _forget_calls(self) -> None:
        """No backward is to come."""
        for call in list(self._pending):
            self._forget(call)
        self._until_step.clear()
        self.finish_backward()

    def _hold_for_tails(self, until: set[Unit]) -> None:
        until.update(*(call.held | call.kept for call in self._pending if call.has_tail))
        self._prefetcher.unshard(_in_order(until))

    def _enter_pass(self) -> None:
        self._is_in_pass = True
        if (backward := Backward.current()).enter(self) and not backward.is_surveyed:
            # Without the loss we see only what lies below this node. Other tails may come any time.
            # A recompute's nodes may be numbered by another thread.
            if (node := running_node()) and not self._recomputed:
                self.expect_backward_from(node)
            self._hold_for_tails(self._until_backward_ends)

    def _enter_backward(self, call: ModuleCall, gradients: object) -> None:
        """Backward has come to a node of that call. This is where a gather in backward starts."""
        if self._is_detached:
            raise AnyzeroError(
                "The model was sharded anew between this loss's forward and its backward, by "
                "initialize or for a change to its parameters. Run the forward again."
            )
        self._enter_pass()
        if not (keeps_graph() or call.has_tail):
            self._forget(call)
        if torch.is_grad_enabled():  # create_graph=True, and that graph will have no hooks
            self._builds_second_order = True
            self._until_step |= call.held | call.kept
        if call.units:  # backward undoes forward, so it is done with all but callers and callees
            self._in_backward &= {other for unit in call.units for other in unit.nested_with}
        self._in_backward |= call.held
        self._until_backward_ends |= call.kept
        self._reshard_unused()
        self._prefetcher.unshard(_in_order(call.held | call.kept))

    def _let_go(self) -> None:
        if self._prefetcher.is_holding:
            self._prefetcher.let_go(self._in_use())

    def _reshard_unused(self) -> None:
        self._prefetcher.reshard_all_but(self._in_use())

    def _in_use(self) -> set[Unit]:
        in_use = self._in_backward | self._until_backward_ends | self._until_step
        if self.calls:
            in_use |= self.calls[-1].held | self.calls[0].kept
        return in_use


def _in_order(units: Iterable[Unit]) -> list[Unit]:
    """The same order on every rank."""
    return sorted(units, key=attrgetter("order"))


def _viewed_by(tensors: Sequence[torch.Tensor], units: Iterable[Unit]) -> list[Unit]:
    storages = {
        id(tensor.untyped_storage())
        for tensor in tensors
        if tensor.layout is torch.strided and not is_placeholder(tensor)
    }
    return [unit for unit in units for flat in unit.flats if id(flat.whole.storage) in storages]
