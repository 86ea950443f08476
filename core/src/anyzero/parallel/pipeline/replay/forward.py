"""One micro-batch's forward on one stage."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from anyzero._torch_private import CALL, COMPILED_CALL, in_custom_function, next_node_number
from anyzero.errors import AnyzeroError
from anyzero.parallel.pipeline._torch_private import enclosing_region, outside_mode
from anyzero.parallel.pipeline.layout.timing import LayerClock
from anyzero.parallel.pipeline.replay import operations
from anyzero.parallel.pipeline.replay.effects import collected_outputs, set_for_now
from anyzero.parallel.pipeline.replay.escapes import EscapeWatch
from anyzero.parallel.pipeline.replay.reach import variables_of_the_forward
from anyzero.parallel.pipeline.replay.results import Result, Results, is_cut_off, note_read
from anyzero.parallel.pipeline.replay.trail import Call, Trail


class Placed(NamedTuple):
    """A layer, a parameter or a buffer, and the stages that may use it."""

    name: str
    stages: Collection[int]
    shape: Sequence[int] = ()
    """A tensor's, on the ranks that have it."""
    modules: Sequence[nn.Module] = ()
    """A layer's, from itself down."""


@dataclass(frozen=True)
class StageLayout:
    """What a forward must know of its stage."""

    number: int
    is_last: bool
    layers: Mapping[nn.Module, Placed]
    tensors: Mapping[int, Placed]
    """By their ids."""
    clock: LayerClock | None


class _StageEndError(Exception):
    """What takes a stage out of the model's forward."""


class StageForward(TorchFunctionMode):
    """What stands between the model's forward and its steps, and replays, runs or stops each."""

    def __init__(
        self, layout: StageLayout, trail: Trail, results: Results, watch: EscapeWatch | None
    ) -> None:
        super().__init__()
        self._layout, self._trail, self._results, self._watch = layout, trail, results, watch
        self.arrived: list[int] = []
        """The keys of the results that the stage was sent."""
        self.alive: list[tuple[Result, torch.Tensor]] | None = None
        """Once it has ended, the results that later stages might read."""
        self._running: Call | None = None
        self._last_region: FrameType | None = None
        self._undoing = ExitStack()

    def run(self, forward: Callable[[], Any]) -> Any:
        """The model's output, if the stage gets that far."""
        output = None
        with self._undoing:
            if self._layout.clock:
                self._undoing.callback(self._layout.clock.stop)
            for layer, placed in self._layout.layers.items():
                # A module's call looks here first, so this is outside its hooks, and outside ZeRO.
                call = partial(self._call_layer, layer, placed, vars(layer).get(COMPILED_CALL))
                set_for_now(vars(layer), COMPILED_CALL, call, self._undoing)
            try:
                with self:
                    output = forward()
            except _StageEndError:
                return None
            finally:
                self._last_region = None
            if self._trail.is_replaying:
                raise self._trail.divergence("ended")
            if not self._layout.is_last:
                self._end()
                return None
            for tensor in operations.tensors_in([output]):
                note_read(tensor)
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operations.name_of(func)
        if self._running:
            return func(*args, **kwargs)
        if name in operations.READS_NO_VALUES:
            placed = self._layout.tensors.get(id(args[0])) if args else None
            if placed and name in operations.ABOUT_SHAPE and self._lacks(args[0], placed):
                args = (torch.empty(placed.shape, device="meta"), *args[1:])
            return func(*args, **kwargs)
        given = operations.tensors_in([*args, *kwargs.values()])
        is_step = any(map(self._makes_a_step, given)) or operations.is_random(name)
        if not is_step or operations.is_the_engines():
            return func(*args, **kwargs)
        if name in operations.GIVES_MEMORY and self._trail.is_replaying:
            result = self._results.of(given[0])
            self._refuse_native(f"a result of {result.origin}" if result else "a weight")
        return self._take(Call(name, func, args, kwargs, given))

    def _call_layer(
        self, layer: nn.Module, placed: Placed, compiled: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        function = compiled or getattr(layer, CALL)
        if self._running:
            if self._layout.number not in placed.stages:
                self._refuse(placed, f"{self._running.name} calls")
            return function(*args, **kwargs)
        with outside_mode(self):
            arguments = operations.contents([*args, *kwargs.values()])
            given = [*arguments, *operations.contents([collected_outputs()])]
            call = Call(placed.name, function, args, kwargs, given, placed.modules)
            return self._take(call, placed, arguments)

    def _take(
        self, call: Call, layer: Placed | None = None, arguments: list[Any] | None = None
    ) -> Any:
        if self.alive is not None:  # the model's code has caught the exception
            raise _StageEndError
        self._running = call
        try:
            if self._trail.is_replaying:
                output = self._trail.replay(call, self._undoing)
                if not self._trail.is_replaying:
                    self.arrived = self._results.connect()
                return output
            tensors = list(
                filter(torch.is_tensor, call.given if layer is None else arguments or [])
            )
            for placed in (layer, *(self._layout.tensors.get(id(tensor)) for tensor in tensors)):
                if placed and self._layout.number not in placed.stages:
                    self._stop_at(placed)
            for tensor in tensors:
                self._check_argument(tensor, call)
            if layer and self._layout.clock:
                self._layout.clock.start(layer.name)
            return call.run() if self._layout.is_last else self._record(call, layer)
        finally:
            self._running = None

    def _record(self, call: Call, layer: Placed | None) -> Any:
        first_node = next_node_number()
        output = self._trail.record(call)
        self._last_region = enclosing_region()
        if self._watch and layer:
            self._watch.note_call(layer.name, first_node)
        return output

    def _makes_a_step(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, nn.Parameter) or id(tensor) in self._layout.tensors:
            return True
        return self._results.of(tensor) is not None or tensor.requires_grad

    def _lacks(self, tensor: torch.Tensor, placed: Placed) -> bool:
        return not (operations.is_the_engines() or tensor.numel()) and all(placed.shape)

    def _check_argument(self, tensor: torch.Tensor, call: Call) -> None:
        note_read(tensor)
        if result := self._results.of(tensor):
            if in_custom_function() and is_cut_off(tensor):
                self._refuse_native(f"a result of {result.origin}")
        elif tensor.grad_fn is not None and not self._layout.is_last:
            self._refuse_native(f"an argument of {call.name}")

    def _stop_at(self, placed: Placed) -> NoReturn:
        if max(placed.stages) < self._layout.number:
            self._refuse(placed, "the model's forward uses")
        if self._last_region and self._last_region is enclosing_region():
            raise AnyzeroError(
                f"A stage begins at {placed.name}, inside an activation checkpoint or a custom "
                "autograd function that began on the stage before. Checkpoint each block by itself."
            )
        self._end()
        raise _StageEndError

    def _end(self) -> None:
        if self.alive is None:
            if self._watch:
                variables_of_the_forward()  # frames keep what they last showed, until asked again
            self.alive = list(self._results.alive())
            if self._watch:
                self._watch.check(self._results.of)

    def _refuse(self, placed: Placed, user: str) -> NoReturn:
        raise AnyzeroError(
            f"On stage {self._layout.number}, {user} {placed.name}, which belongs to stage "
            f"{min(placed.stages)}. If it is used in several places, add {placed.name!r} to "
            "pipeline.shared. If the modules run in another order than they are written in, share "
            "those that come too soon, or name the stages' first modules in pipeline.split."
        )

    def _refuse_native(self, what: str) -> NoReturn:
        raise AnyzeroError(
            f"Between the model's layers, {what} passes through native code or a custom autograd "
            "function that later stages cannot follow. Move that into one of the layers."
        )
