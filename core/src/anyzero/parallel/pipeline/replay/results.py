"""The tensors that a forward's steps have made, which a later stage cannot make for itself."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from anyzero._torch_private import in_custom_function, view_base, without_subclass_dispatch
from anyzero.errors import AnyzeroError
from anyzero.parallel.pipeline.replay.operations import (
    READS_NO_VALUES,
    name_of,
    tensors_in,
    version_of,
)

_SOURCE, _ON_READ = "_pipeline_source", "_pipeline_on_read"


class Description(NamedTuple):
    """What a trail says of a result."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str


@dataclass(slots=True)
class Result:
    """One tensor's record."""

    number: int
    key: int
    """It is the same in each micro-batch that comes to the tensor by the same steps."""
    origin: str
    """The layer or the operation that made it."""
    tensor: weakref.ref[torch.Tensor]
    was_overwritten: bool
    """Whether every stage made the tensor for itself, and then a step wrote to it."""


class Results:
    """The results of one forward on one stage, each under a number that all stages give it."""

    def __init__(self, received: Mapping[int, torch.Tensor], read: set[int]) -> None:
        """`read` gains the key of each received tensor that this stage reads."""
        self._received, self._read = received, read
        self._by_id: dict[int, Result] = {}
        self._by_number: list[Result] = []
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}

    def of(self, tensor: torch.Tensor) -> Result | None:
        result = self._by_id.get(id(tensor))
        return result if result and result.tensor() is tensor else None

    def alive(self) -> Iterator[tuple[Result, torch.Tensor]]:
        """Those that the model's code still refers to."""
        for result in self._by_number:
            if (tensor := result.tensor()) is not None:
                yield result, tensor

    def add(
        self, tensor: torch.Tensor, origin: str, path: int, was_overwritten: bool = False
    ) -> Result:
        number = len(self._by_number)
        result = Result(number, path << 20 | number, origin, weakref.ref(tensor), was_overwritten)
        self._by_number.append(result)
        self._by_id[id(tensor)] = result
        return result

    # ---- Replaying -------------------------------------------------------------------------------

    def stand_in(
        self, description: Description, origin: str, path: int, is_last_step: bool
    ) -> torch.Tensor:
        """It needs no gradient yet, so that a custom autograd function cannot claim it."""
        number, shape, dtype, device = description
        is_known = number < len(self._by_number)
        if is_known and (tensor := self._by_number[number].tensor()) is not None:
            return tensor
        if (received := self._received.get(number)) is None:
            tensor = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
        elif not received.requires_grad:
            tensor = received.data
        elif in_custom_function() and not is_last_step:
            # torch would not let a view that such a function returns be connected afterwards.
            tensor = received.data
            vars(tensor)[_SOURCE] = received.data
        else:
            with torch.enable_grad():
                tensor = _handle(received.data)
        if is_known:
            self._by_number[number].tensor = weakref.ref(tensor)
            self._by_id[id(tensor)] = self._by_number[number]
        else:
            self.add(tensor, origin, path)
        return tensor

    def connect(self) -> list[int]:
        """The trail has ended. Join the stand-ins to what was received, and return those keys."""
        for result, tensor in self.alive():
            if (received := self._received.get(result.number)) is not None:
                with torch.set_grad_enabled(received.requires_grad):
                    if result.was_overwritten:
                        tensor.copy_(received)
                    elif received.requires_grad:
                        _Connect.apply(source_of(tensor), received)  # type: ignore[no-untyped-call]
                        _ = tensor.grad_fn  # a view takes up its base's new node when it is asked
            if not result.was_overwritten:
                self._versions[result.number] = tensor.detach(), version_of(tensor)
                vars(tensor)[_ON_READ] = _OnRead(result, self._read, received is not None)
                tensor.__class__ = _Unread
        return [self._by_number[number].key for number in self._received]

    def check_aliases(self, groups: list[list[int]]) -> None:
        """Raise if the stage relied on received tensors to share their memory, as they once did."""
        for group in groups:
            results = [self._by_number[number] for number in group if number in self._versions]
            read = [result for result in results if result.key in self._read]
            versions = [self._versions[result.number] for result in read]
            if len(read) > 1 and any(version_of(tensor) != was for tensor, was in versions):
                raise AnyzeroError(
                    f"The results of {read[0].origin} and of {read[1].origin} are views of each "
                    "other, and a later stage changes one in place. Change a copy instead."
                )


def handle_for(tensor: torch.Tensor) -> torch.Tensor:
    """A view for the model's code to hold, while steps get the tensor itself.

    Autograd keeps the tensor alive, so only the view's life shows whether the code still has it.
    """
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    needs_one = tensor.requires_grad and torch.is_grad_enabled() and not tensor.is_nested
    return _handle(tensor) if is_plain and needs_one else tensor


def source_of(tensor: torch.Tensor) -> torch.Tensor:
    source: torch.Tensor = vars(tensor).get(_SOURCE, tensor)
    return source


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """A result's values and graph, in a tensor whose use counts as no read."""
    with without_subclass_dispatch():
        return tensor.detach() if type(source := source_of(tensor)) is _Unread else source


def is_cut_off(tensor: torch.Tensor) -> bool:
    """Whether it is a stand-in whose gradient would not reach its source."""
    if _SOURCE not in vars(tensor):
        return False
    return tensor.grad_fn is None or isinstance(tensor.grad_fn, BackwardCFunction)


def note_read(tensor: torch.Tensor) -> None:
    """Raise if it is a stand-in that has no values."""
    if type(tensor) is _Unread:
        vars(tensor)[_ON_READ]()
        del vars(tensor)[_ON_READ]
        tensor.__class__ = torch.Tensor  # type: ignore[assignment]


def has_values(tensor: torch.Tensor) -> bool:
    return type(tensor) is not _Unread or bool(vars(tensor)[_ON_READ].was_sent)


def written_to(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What a write to it changes: itself, and the tensor that it is a view of."""
    base = view_base(tensor)
    return [tensor] if base is None else [base, tensor]


def _handle(source: torch.Tensor) -> torch.Tensor:
    handle = source.view_as(source)
    vars(handle)[_SOURCE] = source
    return handle


class _Connect(torch.autograd.Function):
    """Makes a received tensor the origin of another that has its values."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, received: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


class _OnRead(NamedTuple):
    """What happens when a stand-in is first read."""

    result: Result
    read: set[int]
    was_sent: bool

    def __call__(self) -> None:
        if not self.was_sent:
            raise AnyzeroError(
                f"This stage reads a result of {self.result.origin} that it was not sent, because "
                "no earlier batch read it. Set pipeline.send_unused to true."
            )
        self.read.add(self.result.key)


class _Unread(torch.Tensor):
    """A stand-in's class until its first use, which it notices even deep inside a layer."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if name_of(func) not in READS_NO_VALUES:
            for tensor in tensors_in([*args, *kwargs.values()]):
                note_read(tensor)
        with without_subclass_dispatch():
            return func(*args, **kwargs)
