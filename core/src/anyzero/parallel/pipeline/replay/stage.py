"""One stage of an unmodified model, and what it sends to the next."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero._torch_private import COMPILED_CALL
from anyzero.parallel.pipeline.packing import pack, unpack
from anyzero.parallel.pipeline.random_streams import (
    python_state,
    random_stream_of,
    reseed_python,
    set_python_state,
)
from anyzero.parallel.pipeline.replay.effects import set_for_now
from anyzero.parallel.pipeline.replay.escapes import EscapeWatch
from anyzero.parallel.pipeline.replay.forward import StageForward, StageLayout
from anyzero.parallel.pipeline.replay.leftovers import Leftovers
from anyzero.parallel.pipeline.replay.reach import Path, Reach
from anyzero.parallel.pipeline.replay.results import Result, Results, has_values, plain
from anyzero.parallel.pipeline.replay.state import StateGuard
from anyzero.parallel.pipeline.replay.trail import Step, Trail
from anyzero.parallel.pipeline.stage import Tensors

_CHECKED_EVERY = 256


class _Message(NamedTuple):
    """What passes between two stages. Its tensors travel beside the rest."""

    batch: Tensors
    """It comes from the first stage, so that all agree even if their loaders would not."""
    steps: list[Step]
    results: dict[int, torch.Tensor]
    aliases: list[list[int]]
    """The numbers of results that shared their memory."""
    random_state: Any
    """That of Python and NumPy when the forward began, if it has drawn from them."""
    is_checked: bool
    """Whether this forward makes the checks that are too slow for every one."""


class ReplayingStage:
    """A `Stage` that runs its part of the model's own forward."""

    def __init__(
        self,
        number: int,
        model: nn.Module,
        opened: Sequence[nn.Module],
        layout: Callable[[], StageLayout],
        state: StateGuard,
    ) -> None:
        self._model, self._opened, self._layout, self._state = model, opened, layout, state
        self.needs_batch = number == 0
        self.arrived: set[int] = set()
        """The keys of the results that it has been sent."""
        self.read: set[int] = set()
        """Those of them that it has read."""
        self.unwanted: set[int] = set()
        """The keys of the results that it need not send."""
        self._varying: dict[nn.Module, set[str]] = {}
        self._written: set[Path] = set()
        self._forwards = Counter[bool]()
        """How many it has run with gradients, and how many without."""

    def forward(self, batch: Any, received: Tensors) -> Any:
        layout = self._layout()
        if layout.number == 0 and layout.is_last:
            return _call(self._model, batch)
        message = unpack(received) if layout.number else self._first_message(layout)
        batch = unpack(message.batch) if layout.number else batch
        # The model may change its batch in place.
        onward = (
            [] if layout.is_last else [t.detach().clone() for t in pack(batch) if t is not None]
        )
        results = Results(message.results, self.read)
        path, is_checked = _path_of(batch, self._model.training), message.is_checked
        leftovers = None
        if is_checked:
            leftovers = Leftovers(Reach(self._model, layout.layers), layout.tensors, self._written)
        trail = Trail(message.steps, results, path, layout.tensors, self._varying, leftovers)
        with (
            self._state.guarding(layout.number, reads_values=is_checked),
            random_stream_of(layout.number),
            ExitStack() as undoing,
        ):
            self._prepare_opened(undoing)
            start = python_state()
            if message.random_state:
                undoing.callback(set_python_state, start)
                set_python_state(message.random_state)
            if leftovers:
                undoing.callback(leftovers.check)
            watch = EscapeWatch(self._model) if is_checked else None
            forward = StageForward(layout, trail, results, watch)
            output = forward.run(partial(_call, self._model, batch))
            drawn = message.random_state or (start if start != python_state() else None)
        self.arrived.update(forward.arrived)
        results.check_aliases(message.aliases)
        if forward.alive is None:
            return output
        sent = self._worth_sending(forward.alive)
        if drawn and not message.random_state:
            reseed_python()
        aliases = message.aliases + _aliases(sent)
        return pack(_Message(onward, trail.steps, sent, aliases, drawn, is_checked))

    def _first_message(self, layout: StageLayout) -> _Message:
        """Checks come in pairs, since the second meets what the first left behind."""
        is_checked = False
        if not layout.clock:  # they would be timed too
            is_checked = self._forwards[torch.is_grad_enabled()] % _CHECKED_EVERY < 2
            self._forwards[torch.is_grad_enabled()] += 1
        return _Message([], [], {}, [], None, is_checked)

    def _prepare_opened(self, undoing: ExitStack) -> None:
        for module in self._opened:
            # The compiler cannot trace a forward that stops half way.
            if vars(module).get(COMPILED_CALL):
                set_for_now(vars(module), COMPILED_CALL, None, undoing)
            # transformers' cache of keys and values would be sent from stage to stage, unread.
            if getattr(config := vars(module).get("config"), "use_cache", None) is True:
                set_for_now(vars(config), "use_cache", False, undoing)

    def _worth_sending(self, alive: list[tuple[Result, torch.Tensor]]) -> dict[int, torch.Tensor]:
        return {
            result.number: plain(tensor)
            for result, tensor in alive
            if has_values(tensor) and (result.was_overwritten or result.key not in self.unwanted)
        }


def _call(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _path_of(batch: Any, is_training: bool) -> int:
    """A checksum of what usually decides which way the forward goes after a stage has ended."""
    items: Iterable[tuple[Any, Any]] = enumerate(batch) if isinstance(batch, tuple | list) else ()
    items = batch.items() if isinstance(batch, Mapping) else items
    flags = [(key, value if isinstance(value, bool | None) else "given") for key, value in items]
    return zlib.crc32(repr((flags, is_training)).encode())


def _aliases(sent: Mapping[int, torch.Tensor]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}
    for number, tensor in sent.items():
        if tensor.layout is torch.strided:
            groups.setdefault(id(tensor.untyped_storage()), []).append(number)
    return [group for group in groups.values() if len(group) > 1]
