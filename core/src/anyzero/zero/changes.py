"""Notice that a script has changed which parameters a model has, or which of them are trained."""

import operator
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer

from anyzero._torch_private import without_subclass_dispatch
from anyzero.zero.owners import shape_of
from anyzero.zero.params.flat import Flat
from anyzero.zero.params.placeholder import GRAD

_requires_grad: Callable[[torch.Tensor], bool] = operator.attrgetter("requires_grad")
_watchers = weakref.WeakValueDictionary[int, "ParameterChanges"]()
"""By the id of each module that they watch."""


class ParameterChanges:
    """The difference between a model and its optimizer as they are, and as their flats were made.

    Until the flats are made again, it also keeps the gradients that have no place in them.
    Nothing here is collective.
    """

    def __init__(
        self, model: nn.Module, flats: Sequence[Flat], optimizer: Optimizer | None
    ) -> None:
        self._model, self._flats = model, flats
        self._optimizer = weakref.ref(optimizer) if optimizer else None
        self._by_name = dict(model.named_parameters(remove_duplicate=False))
        self._members = [list(members) for members in self._groups()]
        self.trained = {p for flat in flats if flat.trainable for p in flat.parameters}
        self._frozen = [p for members in self._members for p in members if p not in self.trained]
        self._was_assigned_to = False
        self.gradients: dict[torch.Tensor, torch.Tensor] = {}
        """This rank's own, of parameters that are not in a trainable flat, scaled as the rest."""
        self.discarded: set[torch.Tensor] = set()
        """The parameters whose gradients since the last step nobody wanted."""
        _watch_assignments()
        _watchers.update(dict.fromkeys(map(id, model.modules()), self))

    def describe(self) -> list[str]:
        """What has changed, in words that are alike on every rank. If nothing has, it is quick."""
        if not self._is_suspected():
            return []
        names: dict[torch.Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        replaced, joining = self.replacements(), self.joining()
        reshaped = {*self.resized(), *replaced}
        changes = [f"{n} is {tuple(shape_of(p))}" for p, n in names.items() if p in reshaped]
        changes += [f"{name} trains" for p, name in names.items() if p in joining]
        if self._groups_differ():
            changes.append(
                f"the groups have {[len(members) for members in self._groups()]} tensors"
            )
        self._was_assigned_to = bool(replaced)
        return changes

    def resized(self) -> set[torch.Tensor]:
        return {flat.parameters[position] for flat in self._flats for position in flat.resized}

    def replacements(self) -> dict[torch.Tensor, torch.Tensor]:
        """Each new parameter that has taken another's name, with that other."""
        known = set(self._by_name.values())
        found: dict[torch.Tensor, torch.Tensor] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if name in self._by_name and parameter not in known:
                found.setdefault(parameter, self._by_name[name])
        return found

    def joining(self) -> set[torch.Tensor]:
        """The parameters that are to be trained, and whose gradients no flat can take."""
        if not self._is_suspected():
            return set()
        members = {parameter for members in self._groups() for parameter in members}
        members |= {new for new, old in self.replacements().items() if old in members}
        placeless = members - (self.trained - self.resized())
        return {*filter(_requires_grad, placeless), *self.gradients}

    def discard_gradient(self, parameter: torch.Tensor) -> None:
        """Throw away the `.grad` of one that was not trained, unless it has joined since."""
        has_grown = list(map(len, self._groups())) != list(map(len, self._members))
        if not (has_grown and any(id(parameter) in map(id, group) for group in self._groups())):
            GRAD.__set__(parameter, None)
            self.discarded.add(parameter)

    def forget_gradients(self, only: Container[torch.Tensor] | None = None) -> None:
        for parameter in [*self.gradients, *self.discarded]:
            if only is None or parameter in only:
                self.gradients.pop(parameter, None)
                self.discarded.discard(parameter)

    @torch.no_grad()
    def take_gradients(self, factor: float) -> None:
        """Take what autograd has left in the `.grad` of the parameters that are joining."""
        for parameter in self.joining():
            if (values := GRAD.__get__(parameter)) is not None:
                GRAD.__set__(parameter, None)
                values, earlier = values.to_dense() * factor, self.gradients.get(parameter)
                self.gradients[parameter] = values if earlier is None else values.add_(earlier)

    def note_assignment(self) -> None:
        self._was_assigned_to = True

    def _is_suspected(self) -> bool:
        if self._was_assigned_to or self.gradients or self._groups_differ():
            return True
        with without_subclass_dispatch():  # placeholders would take a hundred times as long
            if any(map(_requires_grad, self._frozen)):
                return True
        return any(flat.resized for flat in self._flats)

    def _groups(self) -> Iterator[list[torch.Tensor]]:
        if optimizer := self._optimizer and self._optimizer():
            yield from (group["params"] for group in optimizer.param_groups)

    def _groups_differ(self) -> bool:
        if not (groups := list(self._groups())):  # there is no optimizer
            return False
        return len(groups) != len(self._members) or not all(map(_same, groups, self._members))


def _same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


@cache
def _watch_assignments() -> None:
    """Looking through the model in every forward would cost far more than hearing of a change."""
    register_module_parameter_registration_hook(_note_assignment)
    register_module_module_registration_hook(_note_assignment)


def _note_assignment(module: nn.Module, name: str, value: object) -> None:
    if not torch.compiler.is_compiling() and (changes := _watchers.get(id(module))):
        changes.note_assignment()
