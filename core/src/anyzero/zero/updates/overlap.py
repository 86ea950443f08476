"""Decide which resident flats may get their new weights during the next forward, and when."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from anyzero.zero.params.resident import ResidentFlat
from anyzero.zero.plan.units import Parameters
from anyzero.zero.transport import Transport
from anyzero.zero.updates._torch_private import tensor_users
from anyzero.zero.updates.arrivals import Arrivals, FirstUse

STEPS_TO_WATCH = 2
"""The first steps wait for all their weights, and show how the script uses the model."""


class ForwardOverlap:
    """What lets a step return before the weights of flats have come, where that is safe.

    It is safe if every use of a flat's weights will be noticed. So the last forward must have
    trained all of the flat's modules, and only the model may have the parameters or their memory.
    """

    def __init__(
        self,
        model: nn.Module,
        needs: Mapping[nn.Module, Parameters],
        flats: Sequence[ResidentFlat],
        transport: Transport,
    ) -> None:
        self._flats, self._transport, self._steps = flats, transport, 0
        self._order = list(range(len(flats)))
        self._arrivals = Arrivals([flat.parameters for flat in flats], transport.accelerator)
        self._index_of = {flat: index for index, flat in enumerate(flats)}
        flat_of = {p: index for index, flat in enumerate(flats) for p in flat.parameters}
        self._modules: list[FirstUse] = []
        self._users = defaultdict[int, set[FirstUse]](set)
        covered: set[nn.Parameter] = set()
        for module, parameters in dict(_outermost(model, needs, set())).items():
            if indices := list(dict.fromkeys(flat_of[p] for p in parameters if p in flat_of)):
                self._modules.append(FirstUse(module, indices, self._arrivals))
                covered.update(parameters)
                for index in indices:
                    self._users[index].add(self._modules[-1])
        self._watched = {i for i, flat in enumerate(flats) if covered.issuperset(flat.parameters)}
        self._verdicts: dict[int, tuple[list[int], bool]] = {}
        """For each flat, its parameters' last counts of users, and whether they were as usual."""

    @property
    def flats(self) -> list[ResidentFlat]:
        """In the order in which forward needs them. It is the same on every rank."""
        return [self._flats[index] for index in self._order]

    def choose(self, own_views: Mapping[ResidentFlat, int]) -> set[ResidentFlat]:
        """The flats that this step may leave to `put_off`. Ranks may differ in it. Collective.

        `own_views` counts the views of each flat that the optimizer keeps.
        """
        self._steps += 1
        called = self._arrivals.calls
        noticed = {index for index in self._watched if all(map(called.get, self._users[index]))}
        if self._steps == STEPS_TO_WATCH:
            self._agree_on_order([i for module in called for i in module.flats if i in noticed])
        self._arrivals.note_step()
        if self._steps <= STEPS_TO_WATCH or not self._arrivals.is_trusted:
            return set()
        flats = (self._flats[index] for index in noticed if self._has_only_the_model(index))
        return {flat for flat in flats if flat.other_views == own_views[flat]}

    def put_off(self, flat: ResidentFlat) -> None:
        """Its first use is to wait for the gather that has just been started."""
        flat.put_off_wait(lambda handle: self._arrivals.expect(self._index_of[flat], handle))

    def wait(self) -> None:
        self._arrivals.wait_for_all()

    def detach(self) -> None:
        self._arrivals.distrust()
        for module in self._modules:
            module.remove()

    def _agree_on_order(self, needed: list[int]) -> None:
        """Rank 0's. Those that the step itself waits for go first, or it would wait for all."""
        later = dict.fromkeys(needed)
        order = [*(index for index in self._order if index not in later), *later]
        shared = torch.tensor(order, dtype=torch.int32, device=self._transport.device)
        self._transport.broadcast(shared, self._transport.mesh.everyone)
        self._order = shared.tolist()

    def _has_only_the_model(self, index: int) -> bool:
        """Whether the parameters are plain ones that no C++ code keeps, as TorchScript would."""
        parameters = self._flats[index].parameters
        if any(type(p) is not nn.Parameter or not p.requires_grad for p in parameters):
            return False
        counts = list(map(tensor_users, parameters))
        if counts != self._verdicts.get(index, (None,))[0]:
            self._verdicts[index] = counts, set(map(_users_in_a_graph, parameters)) == {_usual()}
        return self._verdicts[index][1]


def _outermost(
    module: nn.Module, needs: Mapping[nn.Module, Parameters], above: set[nn.Parameter]
) -> Iterator[tuple[nn.Module, Parameters]]:
    """The modules that need parameters which no module above them does."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    if not above.issuperset(own := needs.get(module, [])):
        yield module, own
        above = above.union(own)
    for child in module.children():
        yield from _outermost(child, needs, above)


@torch.inference_mode(False)
@torch.enable_grad()
def _users_in_a_graph(parameter: nn.Parameter) -> int:
    """The node that takes its gradient is a user while any graph lives, so count with that node."""
    edge = get_gradient_edge(parameter)
    count = tensor_users(parameter)
    del edge
    return count


@cache
def _usual() -> int:
    with torch.inference_mode(False):
        return _users_in_a_graph(nn.Parameter(torch.empty(1, device="cpu")))
