"""Experts that are separate modules in a list, which the model's own loop calls one by one.

Each call must return its result, and ranks may call different experts. So the ranks go in rounds.
In each, every rank asks for the expert that it has come to, and every owner runs one request. A
rank that has come to the end of its block goes on serving. Experts are dealt out in turn, so ranks
that go through them in order soon fall one behind another, and keep all the owners busy.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import map_tensors, never_compiled
from anyzero.errors import AnyzeroError
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.param_spec import ParamSpec
from anyzero.parallel.experts import load
from anyzero.parallel.experts.group import DTYPES, MOST_DIMENSIONS, ExpertGroup, Note, Place
from anyzero.parallel.experts.ties import anchor, tie
from anyzero.parallel.experts.wrapping import wrap
from anyzero.parallel.splitting import held_if, unsplit_shape

_BITS = 62  # that a number in a note can hold


@dataclass(frozen=True)
class ListedExperts:
    """Such experts, as they were found."""

    name: str
    experts: Sequence[nn.Module]
    block: nn.Module
    """The module whose forward calls them."""

    def specs(self, ranks: int, rank: int) -> dict[torch.Tensor, ParamSpec]:
        return {
            tensor: held_if("ep", unsplit_shape(tensor), index % ranks == rank)
            for index, expert in enumerate(self.experts)
            for tensor in (*expert.parameters(), *expert.buffers())
        }


@dataclass
class _Visit:
    """One call of the block."""

    chain: torch.Tensor
    """It is empty, and depends on every exchange so far, so backward repeats them all in turn."""
    tokens: list[int]
    """How many each expert has had, from all the ranks."""
    used: set[int] = field(default_factory=set)
    """This rank's experts that have been called, and in the end those of its copies too."""


class ListedLayer:
    """What a block and its experts do, once each expert is on one rank."""

    def __init__(
        self, found: ListedExperts, group: ExpertGroup, copies: ExpertGroup | None
    ) -> None:
        """`copies` has the ranks with the same experts as this one, if there are any others."""
        self._found, self._group, self._copies = found, group, copies
        self._layer = group.enrol(found.name, self._stand_in)
        self._layer_among_copies = copies.enrol(found.name, self._stand_in) if copies else 0
        self._forwards = [expert.forward for expert in found.experts]
        self._expert_of = {
            parameter: index
            for index, expert in enumerate(found.experts)
            for parameter in expert.parameters()
        }
        self._own = range(group.rank, len(found.experts), group.size)
        self._visit: _Visit | None = None
        self._load = vars(found.block)[load.ATTRIBUTE] = load.Load(found.name)
        for index, expert in enumerate(found.experts):
            wrap(expert, partial(self._call_expert, index))
        wrap(found.block, self._call_block)

    @never_compiled
    def _call_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._refuse_new_parameters()
        trained = [p for p in self._found.block.parameters() if p.requires_grad]
        needs_grad = any(x.requires_grad for x in _tensors_in((args, kwargs)))
        notes = self._group.meet(Note(Place.FORWARD, self._layer, needs_grad, bool(trained)))
        chain = torch.empty(0, device=get_accelerator().current_device_name())
        visit = _Visit(chain, [0] * len(self._forwards))
        if torch.is_grad_enabled():
            chain.requires_grad_(any(n.input_needs_grad or n.weights_need_grad for n in notes))
            self._anchor(visit, trained)
        try:
            self._visit = visit
            output = forward(*args, **kwargs)
        finally:
            self._visit = None
        while self._round(visit) is not None:
            pass
        if self._found.block.training:
            self._load.add(visit.tokens)
        if torch.is_grad_enabled() and trained:
            self._share_used(visit)
        return _tied_to(visit.chain, output) if visit.chain.requires_grad else output

    def _call_expert(self, index: int, forward: object, /, *args: Any, **kwargs: Any) -> Any:
        if (visit := self._visit) is None:
            raise AnyzeroError(
                f"Expert {index} of {self._found.name} was called outside the forward of the "
                "module that has it, where no other rank would serve it. Call that module, and "
                "put any activation checkpoint around it rather than around single experts."
            )
        given = [*args, *kwargs.values()]
        self._check(index, "take", given[0] if len(given) == 1 else given)
        while True:
            results = self._round(visit, index, given[0])
            if results:
                return results[0]

    def _round(
        self, visit: _Visit, expert: int = -1, x: torch.Tensor | None = None
    ) -> list[torch.Tensor] | None:
        """The result, if this rank's request was served. `None` if no rank had a request."""
        group = self._group
        requests = group.meet(self._note(expert, x))
        clients: dict[int, int] = {}  # by owner
        for rank, request in enumerate(requests):
            if request.expert >= 0:
                clients.setdefault(request.expert % group.size, rank)
        if not clients:
            return None
        for request in (requests[rank] for rank in clients.values()):
            visit.tokens[request.expert] += math.prod(request.shape[:-1])
            if request.input_needs_grad and torch.is_grad_enabled():
                visit.chain.requires_grad_()
        owners = {client: owner for owner, client in clients.items()}
        received, served, result = self._send(visit, x, requests, owners), -1, None
        if received is not None:
            served = requests[clients[group.rank]].expert
            result = self._check(served, "return", self._forwards[served](received))
            visit.used.add(served)
        answers = group.meet(self._note(served, result))
        returned = self._send(visit, result, answers, clients)
        return [] if returned is None else [returned]

    def _send(
        self, visit: _Visit, x: torch.Tensor | None, notes: list[Note], routes: dict[int, int]
    ) -> torch.Tensor | None:
        """Send each rank's tensor, which its note describes, along `routes`. Return what comes."""
        rank, size = self._group.rank, self._group.size
        if len(dtypes := {notes[source].dtype for source in routes}) > 1:
            raise AnyzeroError(f"The experts of {self._found.name} must all use the same dtype.")
        send_sizes, receive_sizes = [0] * size, [0] * size
        sent = visit.chain.new_empty(0, dtype=dtypes.pop())
        if rank in routes and x is not None:
            sent, send_sizes[routes[rank]] = x.reshape(-1), x.numel()
        source = next((source for source, target in routes.items() if target == rank), None)
        if source is not None:
            receive_sizes[source] = math.prod(notes[source].shape)
        arrived = self._group.communicator.exchange(
            tie(sent, visit.chain), send_sizes, receive_sizes
        )
        meet = partial(self._group.meet, Note(Place.BACKWARD, self._layer))
        visit.chain = tie(visit.chain.detach(), arrived, on_backward=meet)
        return None if source is None else arrived.view(notes[source].shape)

    def _note(self, expert: int, x: torch.Tensor | None) -> Note:
        if x is None:
            return Note(Place.EXPERT, self._layer)
        shape = tuple(x.shape)
        return Note(Place.EXPERT, self._layer, x.requires_grad, False, expert, x.dtype, shape)

    def _anchor(self, visit: _Visit, trained: list[nn.Parameter]) -> None:
        """The block's other weights too, which each rank uses between different rounds."""
        for parameter in trained:
            expert = self._expert_of.get(parameter)
            if expert is None or expert in self._own:
                is_used = partial(visit.used.__contains__, expert)
                visit.chain = anchor(visit.chain, parameter, is_used)

    def _share_used(self, visit: _Visit) -> None:
        """An expert has a gradient on all its copies, or, if no token chose it, on none."""
        if self._copies is None:
            return
        for start in range(0, len(self._own), _BITS):
            experts = self._own[start : start + _BITS]
            mask = sum(1 << bit for bit, expert in enumerate(experts) if expert in visit.used)
            for note in self._copies.meet(
                Note(Place.FORWARD, self._layer_among_copies, expert=mask)
            ):
                visit.used.update(e for bit, e in enumerate(experts) if note.expert >> bit & 1)

    def _stand_in(self, note: Note) -> None:
        self._call_block(lambda: None)

    def _check(self, expert: int, verb: str, x: object) -> torch.Tensor:
        if isinstance(x, torch.Tensor) and x.dtype in DTYPES and x.dim() <= MOST_DIMENSIONS:
            return x
        raise AnyzeroError(
            f"Expert {expert} of {self._found.name} does not {verb} just one floating-point "
            "tensor, so it cannot run on another rank. Change it, or leave this module out of "
            "expert_parallel.moe_layer_pattern."
        )

    def _refuse_new_parameters(self) -> None:
        known = self._expert_of
        if not all(p in known for expert in self._found.experts for p in expert.parameters()):
            raise AnyzeroError(
                f"The experts of {self._found.name} were given parameters after they were "
                "divided. Add parameters and adapters before initialize."
            )


def _tensors_in(nested: object) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []

    def note(x: torch.Tensor) -> torch.Tensor:
        tensors.append(x)
        return x

    map_tensors(note, nested)
    return tensors


def _tied_to(chain: torch.Tensor, output: Any) -> Any:
    """The first result may need no gradient of its own, on a rank that had no tokens."""
    first = next((x for x in _tensors_in(output) if x.is_floating_point()), None)
    return map_tensors(lambda x: tie(x, chain) if x is first or x.requires_grad else x, output)
