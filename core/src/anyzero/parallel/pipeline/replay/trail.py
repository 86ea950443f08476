"""Record the steps of one forward, and replay those that earlier stages recorded."""

import pickle
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero._torch_private import version
from anyzero.errors import AnyzeroError
from anyzero.parallel.pipeline.packing import dump, load
from anyzero.parallel.pipeline.replay.effects import Snapshot, replay_edits
from anyzero.parallel.pipeline.replay.results import (
    Description,
    Results,
    handle_for,
    source_of,
    written_to,
)


class Step(NamedTuple):
    """A call of a layer, or an operation, as a later stage gets it."""

    name: str
    arguments: int
    """How many tensors and other objects it was given."""
    written: list[int]
    """The arguments that it changed in place, if every stage makes those for itself."""
    outcome: bytes
    """What it returned and the edits that it made, with no tensor's values."""


class Call(NamedTuple):
    """A step that the model has asked for."""

    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    given: list[Any]
    """The tensors and the other objects that it can reach, in the same order on every stage."""
    modules: Sequence[nn.Module] = ()
    """Those of a layer, whose attributes it may set."""

    def run(self) -> Any:
        keywords = {name: _map(source_of, value) for name, value in self.kwargs.items()}
        return self.function(*_map(source_of, tuple(self.args)), **keywords)


class Trail:
    """The steps of one forward so far."""

    def __init__(self, steps: list[Step], results: Results, path: int) -> None:
        """`path` is a checksum of whatever else decides the way through the model."""
        self.steps, self._results, self._path = steps, results, path
        self._taken = 0

    @property
    def is_replaying(self) -> bool:
        return self._taken < len(self.steps)

    def record(self, call: Call) -> Any:
        """Run the step, and return what the model's code is to see."""
        tensors = {at: t for at, t in enumerate(call.given) if isinstance(t, torch.Tensor)}
        versions = {at: version(t) for at, t in tensors.items() if self._is_everyones(t)}
        snapshot = Snapshot(call.given, call.modules)
        output = call.run()
        self._advance(call.name)
        written = [at for at, was in versions.items() if version(tensors[at]) != was]
        self._note_writes(call, written)

        handles = {id(source_of(tensor)): tensor for tensor in tensors.values()}

        def with_handle(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in handles:
                handles[id(tensor)] = tensor if self._results.of(tensor) else handle_for(tensor)
            return handles[id(tensor)]

        output = _map(with_handle, output)
        kept = None if call.name == "register_hook" else output
        self.steps.append(
            Step(call.name, len(call.given), written, self._dump((kept, snapshot.edits()), call))
        )
        return output

    def replay(self, call: Call, undoing: ExitStack) -> Any:
        step = self.steps[self._taken]
        if step.name != call.name:
            raise self.divergence(f"came to {call.name}")
        if step.arguments != len(call.given):
            raise self.divergence("had other arguments")
        self._advance(call.name)
        self._note_writes(call, step.written)

        def look_up(reference: int | tuple[Any, ...]) -> Any:
            if isinstance(reference, int):
                return call.given[reference]
            description = Description(*reference)
            return self._results.stand_in(description, call.name, self._path, not self.is_replaying)

        output, edits = load(step.outcome, look_up)
        replay_edits(edits, call.given, call.modules, undoing)
        return output

    def divergence(self, instead: str) -> AnyzeroError:
        return AnyzeroError(
            f"The model's forward took another path on this stage: it {instead} where an earlier "
            f"stage came to {self.steps[self._taken].name}. Outside the layers, its path may "
            "depend on the batch, on tensors and on random numbers, but not on the rank."
        )

    def _advance(self, name: str) -> None:
        self._taken += 1
        self._path = zlib.crc32(name.encode(), self._path)

    def _is_everyones(self, tensor: torch.Tensor) -> bool:
        is_weight = isinstance(tensor, nn.Parameter)
        return not (is_weight or tensor.is_inference() or self._results.of(tensor))

    def _note_writes(self, call: Call, written: list[int]) -> None:
        for tensor in (tensor for at in written for tensor in written_to(call.given[at])):
            if not self._results.of(tensor):
                self._results.add(tensor, call.name, self._path, was_overwritten=True)

    def _dump(self, outcome: Any, call: Call) -> bytes:
        places = {id(item): at for at, item in enumerate(call.given)}

        def refer_to(item: Any) -> int | tuple[Any, ...] | None:
            if id(item) in places or not isinstance(item, torch.Tensor):
                return places.get(id(item))
            result = self._results.of(item) or self._results.add(item, call.name, self._path)
            return result.number, tuple(item.shape), item.dtype, item.device.type

        try:
            return dump(outcome, refer_to)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise AnyzeroError(
                f"What {call.name} returns cannot be passed to the next stage. {error}. Return "
                "tensors, in containers that can be pickled."
            ) from error


def _map(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Only tuples are rebuilt, since the model may rely on which list or dict it has."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return tuple([_map(function, item) for item in value]) if type(value) is tuple else value
