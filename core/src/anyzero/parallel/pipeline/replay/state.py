"""Guard what a model keeps from one forward to the next, where several stages have a hand in it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from anyzero.errors import AnyzeroError
from anyzero.parallel.pipeline._torch_private import buffer_slots, saved_buffers
from anyzero.parallel.pipeline.holdings import ranks_using
from anyzero.parallel.pipeline.layout.division import Division
from anyzero.parallel.pipeline.replay.operations import version_of
from anyzero.parallel.pipeline.stage import Placement


class _Buffer(NamedTuple):
    """A buffer's tensor may be replaced, so it is found by its module and its key."""

    name: str
    module: nn.Module
    key: str
    is_saved: bool

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = buffer_slots(self.module)[self.key]
        return tensor


class _Counter(NamedTuple):
    """An attribute that is a number, or how often one that is a tensor has changed in place."""

    value: float
    tensor: torch.Tensor | None

    def differs_from(self, earlier: "_Counter") -> bool:
        return self.tensor is earlier.tensor and repr(self.value) != repr(earlier.value)


class StateGuard:
    """What keeps one rank's buffers and counters as they would be in one process, or raises."""

    def __init__(
        self,
        division: Division,
        users: Mapping[torch.Tensor, Collection[int]],
        placement: Placement,
    ) -> None:
        """`users` has the stages that use each saved buffer."""
        callers: dict[nn.Module, set[int]] = {}
        for layer, stages in division.layers.items():
            for module in layer.modules():
                callers.setdefault(module, set()).update(stages)
        self._copied: list[_Buffer] = []
        """The buffers of which several ranks each use a copy."""
        self._assignable: list[tuple[_Buffer, Collection[int]]] = []
        """Those that a stage may assign to while it replays, with the stages that use them."""
        for module in division.model.modules():
            saved = saved_buffers(module)
            for key, tensor in module.named_buffers(recurse=False):
                buffer = _Buffer(division.names[tensor], module, key, key in saved)
                using = users[tensor] if buffer.is_saved else callers.get(module, ())
                if len(ranks_using(using, placement)) > 1:
                    self._copied.append(buffer)
                elif buffer.is_saved and module not in callers:
                    self._assignable.append((buffer, using))
        self._repeated = {
            module: name or type(module).__name__
            for name, module in division.model.named_modules()
            if module not in callers and placement.stages_per_rank > 1
        }
        """The modules whose forward this rank runs several times for each micro-batch."""
        self._changers: dict[str, int] = {}
        """The stage that has changed each of their attributes."""

    @contextmanager
    def guarding(self, stage: int, reads_values: bool) -> Iterator[None]:
        """Around a stage's forward. Only reading the values shows an edit through `.data`."""
        copies = [(b, b.tensor, version_of(b.tensor)) for b in self._copied]
        values = {b: b.tensor.clone() for b in self._copied if reads_values}
        others = [(b, b.tensor) for b, stages in self._assignable if stage not in stages]
        counters = self._counters()
        try:
            yield
        finally:
            for buffer, tensor in others:
                buffer_slots(buffer.module)[buffer.key] = tensor
        for buffer, tensor, was in copies:
            is_replaced = buffer.is_saved and buffer.tensor is not tensor  # any other is a cache
            is_edited = buffer in values and not _are_equal(tensor, values[buffer])
            if is_replaced or is_edited or version_of(tensor) != was:
                raise AnyzeroError(
                    f"The forward changes the buffer {buffer.name}, which the stages of several "
                    "ranks use, so their copies would drift apart. Use it in one place, or change "
                    "it between batches."
                )
        for name, now in self._counters().items():
            was_changed = name in counters and now.differs_from(counters[name])
            if was_changed and self._changers.setdefault(name, stage) != stage:
                raise AnyzeroError(
                    f"The forward changes {name} between the layers, and this rank has several "
                    "stages, each of which runs that code. Change it between batches, or use a "
                    "schedule with one stage on each rank."
                )

    def _counters(self) -> dict[str, _Counter]:
        counters = {}
        for module, name in self._repeated.items():
            saved = saved_buffers(module)
            for key, value in (*vars(module).items(), *buffer_slots(module).items()):
                if type(value) in (int, float):
                    counters[f"{name}.{key}"] = _Counter(value, None)
                elif type(value) is torch.Tensor and key not in saved:
                    counters[f"{name}.{key}"] = _Counter(version_of(value), value)
        return counters


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.allclose(first.to_dense(), second.to_dense(), rtol=0, atol=0, equal_nan=True)
