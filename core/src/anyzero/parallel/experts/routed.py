"""Experts that are separate modules, in a list of ours that is given the router's choices.

No loop of the model's own calls them, so a layer takes one exchange, as with stacked weights.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from anyzero.errors import AnyzeroError
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.param_spec import ParamSpec
from anyzero.parallel.experts.dispatch import Arrivals, Dispatcher, dispatch_locally
from anyzero.parallel.experts.group import ExpertGroup, Note
from anyzero.parallel.experts.load import Load
from anyzero.parallel.splitting import held_if, shares, unsplit_shape


class ExpertList(nn.Module):
    """A layer's experts. It has them all, and needs no other rank, until it is divided."""

    def __init__(self, experts: Iterable[nn.Module], ranks: int, child: str = "experts") -> None:
        """It asks `initialize` to divide it among that many `ranks`. `child` names the list."""
        super().__init__()
        self.add_module(child, nn.ModuleList(experts))
        self.ranks, self._child = ranks, child
        self.own = range(len(self.members))
        """The experts that this rank has."""
        self.expert_load = Load()
        self._dispatcher: Dispatcher | None = None

    @property
    def members(self) -> list[nn.Module]:
        return list(getattr(self, self._child))

    def divide(self, name: str, group: ExpertGroup) -> None:
        """From now on, send the tokens to their experts' ranks."""
        self._dispatcher = Dispatcher(name, len(self.members), group, self._stand_in)
        self.own, self.expert_load = self._dispatcher.own, self._dispatcher.load

    def forward(
        self, tokens: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Each token's weighted sum. A choice that is one past the last expert is dropped."""
        arguments = tokens, choices, weights, self._compute
        if self._dispatcher is None:
            load = self.expert_load if self.training else None
            return dispatch_locally(*arguments, len(self.own), load)
        is_trained = any(parameter.requires_grad for parameter in self.parameters())
        return self._dispatcher(*arguments, weights_need_grad=is_trained, is_training=self.training)

    def call_expert(self, expert: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        """One result for each row. There is at least one row."""
        results: torch.Tensor = expert(rows)
        return results

    def _compute(self, arrivals: Arrivals) -> torch.Tensor:
        if not self.own:
            return arrivals.rows
        members, results = self.members, []
        for index, rows in zip(self.own, arrivals.rows.split(arrivals.counts), strict=True):
            # An idle expert gets a row of zeros, and so a gradient of zeros. Its copies then all
            # have gradients, which come in the same order.
            given = rows if len(rows) else nn.functional.pad(rows, (0, 0, 0, 1))
            with nullcontext() if len(rows) else _keeping_buffers(members[index]):
                # Autograd forbids changing a part of a split tensor in place, as an expert may.
                result = self.call_expert(members[index], given.clone())
            if result.shape != given.shape:
                raise AnyzeroError(
                    f"Expert {index} turned tokens of the shape {list(given.shape)} into "
                    f"{list(result.shape)}. It must return a row of the same width for each."
                )
            results.append(result if len(rows) else result[:0])
        return torch.cat(results)

    def _stand_in(self, note: Note) -> None:
        device = get_accelerator().current_device_name()
        tokens = torch.empty(note.shape, dtype=note.dtype, device=device)
        self(tokens, tokens.new_empty(0, 1, dtype=torch.int64), tokens.new_empty(0, 1))


@contextmanager
def _keeping_buffers(expert: nn.Module) -> Iterator[None]:
    """Its modules that have buffers, such as a batch norm's statistics, only evaluate meanwhile."""
    learning = [
        each for each in expert.modules() if each.training and list(each.buffers(recurse=False))
    ]
    for module in learning:
        module.training = False
    try:
        yield
    finally:
        for module in learning:
            module.training = True


@dataclass(frozen=True)
class RoutedExperts:
    """Such a list, as it was found."""

    name: str
    block: ExpertList

    @property
    def experts(self) -> list[nn.Module]:
        return self.block.members

    def specs(self, ranks: int, rank: int) -> dict[torch.Tensor, ParamSpec]:
        own = shares(len(self.experts), ranks)[rank]
        return {
            tensor: held_if("ep", unsplit_shape(tensor), index in own)
            for index, expert in enumerate(self.experts)
            for tensor in (*expert.parameters(), *expert.buffers())
        }


def lists_to_divide(model: nn.Module) -> list[RoutedExperts]:
    """Those that ask for it. If none does, the config has asked, and that is for all."""
    modules = model.named_modules()
    found = [RoutedExperts(name, each) for name, each in modules if isinstance(each, ExpertList)]
    return [layer for layer in found if layer.block.ranks > 1] or found
