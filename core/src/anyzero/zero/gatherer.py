"""Follow forward and backward through the model, and work out which units are in use."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from anyzero._torch_private import in_backward, next_node_number, node_number
from anyzero.zero.backward import Backward
from anyzero.zero.fetcher import Fetcher
from anyzero.zero.outputs import entry_nodes, tensors_in
from anyzero.zero.placeholder import guard_state_dict
from anyzero.zero.unit import Unit


class _Call(NamedTuple):
    units: list[Unit]
    """Those that the module needs and that no caller was already holding."""
    first_node: int


class _Hook:
    """A module hook that does nothing in a copy of the model, whose weights are its own."""

    def __init__(self, action: Callable[..., None] | None = None) -> None:
        self._action = action

    def __call__(self, *arguments: object) -> None:
        if self._action:
            self._action(*arguments)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()


class Gatherer:
    """A unit is whole while forward is in one of its modules, and while backward is.

    Where backward's way in cannot be seen, the unit stays whole until the step instead.
    """

    def __init__(self, needs: Mapping[nn.Module, Sequence[Unit]], fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._units = {unit for units in needs.values() for unit in units}
        self._calls: list[_Call] = []
        self._in_forward: set[Unit] = set()
        self._in_backward: set[Unit] = set()
        self._until_forward_ends: set[Unit] = set()
        self._until_step: set[Unit] = set()
        self._hooks = [hook for item in needs.items() for hook in self._watch(*item)]

    @property
    def is_running(self) -> bool:
        return bool(self._calls) or in_backward()

    def keep(self, unit: Unit) -> None:
        """Make a unit whole for a use that its own modules' hooks do not cover."""
        if unit.is_lent:
            return
        needed_later = torch.is_grad_enabled() or in_backward()
        (self._until_step if needed_later else self._until_forward_ends).add(unit)
        self._fetcher.show([unit])
        for flat in unit.flats:
            flat.whole.has_escaped = True

    def finish_backward(self) -> None:
        self._in_backward.clear()
        self._hide_unused()
        self._fetcher.end_pass()

    def drop_idle(self) -> None:
        self._fetcher.end_pass()

    def release_all(self) -> None:
        for held in (self._calls, self._in_forward, self._until_forward_ends, self._until_step):
            held.clear()
        for unit in self._units:
            unit.backwards_due.clear()
        self.finish_backward()

    def detach(self) -> None:
        self.release_all()
        for hook in self._hooks:
            hook.remove()

    def _watch(self, module: nn.Module, units: Sequence[Unit]) -> list[RemovableHandle]:
        before = _Hook(lambda module, inputs: self._enter_forward(units))
        after = _Hook(lambda module, inputs, output: self._leave_forward(output))
        return [
            module.register_forward_pre_hook(before, prepend=True),
            module.register_forward_hook(after, always_call=True),
            module.register_state_dict_post_hook(guard_state_dict),
        ]

    def _enter_forward(self, needed: Sequence[Unit]) -> None:
        units = [unit for unit in needed if unit not in self._in_forward]
        self._calls.append(_Call(units, next_node_number()))
        if units:
            for caller in self._in_forward:
                caller.nested_with.update(units)
            for unit in units:
                unit.nested_with.update(self._in_forward)
            self._in_forward.update(units)
            self._fetcher.show(units)

    def _leave_forward(self, output: object) -> None:
        call = self._calls.pop()
        if call.units:
            self._prepare_backward(call, output)
            self._in_forward.difference_update(call.units)
            self._hide_unused()
        if not self.is_running:
            self._until_forward_ends.clear()
            self._hide_unused()
            if not torch.is_grad_enabled():
                self._fetcher.end_pass()

    def _prepare_backward(self, call: _Call, output: object) -> None:
        if output is None and in_backward():  # a checkpoint's recompute, stopped early
            return
        outputs = list(tensors_in(output))
        nodes = entry_nodes(outputs, call.first_node)
        for node in nodes:
            node.register_prehook(lambda gradients: self._enter_backward(call))
        # A node made after the last output, as for a stashed loss, would run before those hooks.
        last_covered = max(map(node_number, nodes), default=call.first_node - 1)
        uncovered = torch.is_grad_enabled() and last_covered < next_node_number() - 1
        for unit in call.units:
            if nodes:
                unit.backwards_due.add(call.first_node)
            if uncovered or _any_views(outputs, unit):
                self.keep(unit)

    def _enter_backward(self, call: _Call) -> None:
        units = call.units
        Backward.current().enter(units[0].flats[0].model)
        for unit in units:
            unit.backwards_due.discard(call.first_node)
            if torch.is_grad_enabled():  # create_graph=True, and that graph will have no hooks
                self.keep(unit)
        # Backward undoes forward in reverse, so it is done with all but callers and callees.
        self._in_backward &= {other for unit in units for other in unit.nested_with}
        self._in_backward.update(units)
        self._hide_unused()
        self._fetcher.show(units)

    def _hide_unused(self) -> None:
        self._fetcher.hide_all_but(
            self._in_forward | self._in_backward | self._until_forward_ends | self._until_step
        )


def _any_views(tensors: list[torch.Tensor], unit: Unit) -> bool:
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    return any(storage is flat.whole.storage for storage in storages for flat in unit.flats)
