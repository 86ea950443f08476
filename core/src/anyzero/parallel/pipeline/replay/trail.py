"""Record the steps of one forward, and replay those that earlier stages recorded."""

import math
import pickle
import zlib
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero._torch_private import version
from anyzero.errors import AnyzeroError
from anyzero.parallel.pipeline.packing import dump, load
from anyzero.parallel.pipeline.random_streams import python_state, set_python_state
from anyzero.parallel.pipeline.replay.effects import Snapshot, replay_edits
from anyzero.parallel.pipeline.replay.leftovers import Leftovers
from anyzero.parallel.pipeline.replay.reach import Path
from anyzero.parallel.pipeline.replay.results import (
    Description,
    Results,
    handle_for,
    source_of,
    written_to,
)

_SAMPLED_ELEMENTS = 2**16


class Step(NamedTuple):
    """A call of a layer, or an operation, as a later stage gets it."""

    name: str
    arguments: int
    """How many tensors and other objects it was given."""
    numbers: str
    """The numbers that it was given."""
    checksums: dict[int, float]
    """In a checked forward, one for each argument that every stage makes for itself."""
    written: list[int]
    """The arguments that it changed in place, if every stage makes those for itself."""
    left: list[Path]
    """In a checked forward, the other places that it wrote to, if it is a layer."""
    random_state: Any
    """That of Python and NumPy afterwards, if it is a layer that has drawn from them."""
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

    @property
    def numbers(self) -> str:
        """An operation's integers are left out, since one may be this rank's device."""
        kinds = (float, int, bool) if self.modules else (float,)
        return repr(
            [value for value in (*self.args, *self.kwargs.values()) if type(value) in kinds]
        )


class Trail:
    """The steps of one forward so far."""

    def __init__(
        self,
        steps: list[Step],
        results: Results,
        path: int,
        weights: Container[int],
        varying: dict[nn.Module, set[str]],
        leftovers: Leftovers | None,
    ) -> None:
        """`path` is a checksum of whatever else decides the way through the model.

        `weights` has the ids of the parameters and saved buffers. `varying` is for `Snapshot`.
        Only a checked forward has `leftovers`.
        """
        self.steps, self._results, self._path = steps, results, path
        self._weights, self._varying, self._leftovers = weights, varying, leftovers
        self._taken, self._last_layer = 0, "its start"

    @property
    def is_replaying(self) -> bool:
        return self._taken < len(self.steps)

    def record(self, call: Call) -> Any:
        """Run the step, and return what the model's code is to see."""
        tensors = {at: t for at, t in enumerate(call.given) if isinstance(t, torch.Tensor)}
        versions = {at: version(t) for at, t in tensors.items() if self._is_everyones(t)}
        checked = [at for at in versions if self._leftovers and _is_plain(tensors[at])]
        checksums = {at: _checksum(tensors[at]) for at in checked}
        snapshot = Snapshot(call.given, call.modules, self._varying)
        before = python_state() if call.modules else None
        leftovers = self._leftovers if call.modules else None
        noting: AbstractContextManager[Any] = nullcontext([])
        if leftovers:
            noting = leftovers.noting(call.given, call.modules)
        with noting as left:
            output = call.run()
        drawn = after if before and (after := python_state()) != before else None
        self._advance(call)
        written = [at for at, was in versions.items() if version(tensors[at]) != was]
        self._note_writes(call, written)
        # What a step fills may have come from `torch.empty`.
        checksums = {at: checksum for at, checksum in checksums.items() if at not in written}

        handles = {id(source_of(tensor)): tensor for tensor in tensors.values()}

        def with_handle(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in handles:
                handles[id(tensor)] = tensor if self._results.of(tensor) else handle_for(tensor)
            return handles[id(tensor)]

        output = _map(with_handle, output)
        kept = None if call.name == "register_hook" else output
        outcome = self._dump((kept, snapshot.edits()), call)
        self.steps.append(
            Step(call.name, len(call.given), call.numbers, checksums, written, left, drawn, outcome)
        )
        return output

    def replay(self, call: Call, undoing: ExitStack) -> Any:
        step = self.steps[self._taken]
        if step.name != call.name:
            raise self.divergence(f"came to {call.name}")
        self._compare_arguments(step, call)
        self._advance(call)
        self._note_writes(call, step.written)
        if step.random_state:
            set_python_state(step.random_state)

        def look_up(reference: int | tuple[Any, ...]) -> Any:
            if isinstance(reference, int):
                return call.given[reference]
            description = Description(*reference)
            return self._results.stand_in(description, call.name, self._path, not self.is_replaying)

        output, edits = load(step.outcome, look_up)
        replay_edits(edits, call.given, call.modules, undoing)
        for path in step.left:
            assert self._leftovers is not None
            self._leftovers.set_tripwire(path, call.name, undoing)
        return output

    def divergence(self, instead: str) -> AnyzeroError:
        return AnyzeroError(
            f"The model's forward took another path on this stage: it {instead} where an earlier "
            f"stage came to {self.steps[self._taken].name}. Outside the layers, its path may "
            "depend on the batch, on tensors and on random numbers, but not on the rank."
        )

    def _compare_arguments(self, step: Step, call: Call) -> None:
        is_alike = (step.arguments, step.numbers) == (len(call.given), call.numbers) and all(
            math.isclose(_checksum(call.given[at]), checksum, rel_tol=1e-4, abs_tol=1e-4)
            for at, checksum in step.checksums.items()
            if _is_plain(call.given[at])
        )
        if not is_alike:
            where = call.name if call.modules else f"{call.name}, after {self._last_layer},"
            raise AnyzeroError(
                f"The model's forward gives {where} other arguments on this stage than on the one "
                "that ran it. They may come from the rank, or from state that the end of the "
                "previous forward left, which a pipeline's first stages cannot wait for. Put them "
                "in the batch, or set them on every rank between batches."
            )

    def _advance(self, call: Call) -> None:
        self._taken += 1
        self._path = zlib.crc32(call.name.encode(), self._path)
        self._last_layer = call.name if call.modules else self._last_layer

    def _is_everyones(self, tensor: torch.Tensor) -> bool:
        is_weight = isinstance(tensor, nn.Parameter) or id(tensor) in self._weights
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


def _is_plain(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout is not torch.strided:
        return False
    return not (value.is_nested or value.is_meta or value.is_quantized)


def _checksum(tensor: torch.Tensor) -> float:
    """It depends on the values and on their order. It waits for the device."""
    values = torch.real(tensor.detach()).flatten()
    stride = len(values) // _SAMPLED_ELEMENTS | 1  # odd, or it might stay in one column
    values = values[::stride].float().nan_to_num().clamp(-1e6, 1e6).asinh()  # masks are huge
    return (values * torch.linspace(1, 2, len(values), device=values.device)).sum().item()


def _map(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Only tuples are rebuilt, since the model may rely on which list or dict it has."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return tuple([_map(function, item) for item in value]) if type(value) is tuple else value
