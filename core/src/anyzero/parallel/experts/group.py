"""The ranks that share a model's experts, and how they make sure that all are in the same layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import torch

from anyzero._torch_private import never_compiled
from anyzero.errors import CommunicationError
from anyzero.mesh.mesh import Mesh
from anyzero.parallel.communication import Communicator
from anyzero.parallel.experts.meetings import WIDTH, MeetingPoint

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
"""Those in which tokens can be sent."""

_ADVICE = (
    "Each of these ranks has some of the experts, so all must call the model and its backward the "
    "same number of times, in evaluation too. A rank that has no data can repeat a batch."
)


class Place(IntEnum):
    """Where in its program a rank is."""

    MODEL = 0
    FORWARD = 1
    BACKWARD = 2
    EXPERT = 3
    """Between a layer's calls of single experts."""
    DONE_GENERATING = 4


class Note(NamedTuple):
    """What a rank says at a meeting."""

    place: Place
    layer: int = 0
    input_needs_grad: bool = False
    weights_need_grad: bool = False
    expert: int = -1
    dtype: torch.dtype = torch.float32
    shape: tuple[int, ...] = ()


class _Message(NamedTuple):
    """A note, with what the group adds to every one."""

    model: int
    records_graph: bool
    note: Note

    def encode(self) -> list[int]:
        *numbers, dtype, shape = self.note
        return [self.model, self.records_graph, *numbers, DTYPES.index(dtype), *shape]

    @staticmethod
    def decode(numbers: list[int]) -> "_Message":
        model, records_graph, place, layer, inputs, weights, expert, dtype, *shape = numbers
        flags = bool(inputs), bool(weights)
        note = Note(Place(place), layer, *flags, expert, DTYPES[dtype], tuple(shape))
        return _Message(model, bool(records_graph), note)

    @property
    def position(self) -> tuple[int, ...]:
        return self.model, self.records_graph, self.note.place, self.note.layer


MOST_DIMENSIONS = WIDTH - len(_Message(0, False, Note(Place.MODEL)).encode())


class ExpertGroup:
    """One model's view of the ranks along an axis of the experts' grid. Making it is collective."""

    def __init__(self, mesh: Mesh, axis: str = "ep") -> None:
        self.communicator = Communicator(mesh.group([axis]))
        self.rank, self.size = self.communicator.rank, self.communicator.size
        self.names: list[str] = []
        """Of the layers, by number."""
        self._stand_ins: list[Callable[[Note], object]] = []
        self._point = MeetingPoint.of(mesh, axis)
        self._model = self._point.models
        self._point.models += 1
        self._held_already: list[Note] | None = None
        self._is_generating = False

    def enrol(self, name: str, stand_in: Callable[[Note], object]) -> int:
        """A new layer's number. Every rank enrols the same layers in the same order.

        `stand_in` is to run the layer with no tokens, for the rank that wrote the note.
        """
        self.names.append(name)
        self._stand_ins.append(stand_in)
        return len(self.names) - 1

    @never_compiled
    def meet(self, note: Note) -> list[Note]:
        """Each rank's note. Unless all are at the same place, all that have come raise."""
        if self._held_already is not None:
            notes, self._held_already = self._held_already, None
            return notes
        own = _Message(self._model, torch.is_grad_enabled(), note)
        try:
            answers = self._point.meet(own.encode())
        except CommunicationError as error:
            raise CommunicationError(f"{self._describe(self.rank, own)}. {error}") from error
        messages = {rank: _Message.decode(each) for rank, each in enumerate(answers) if each}
        busy = [r for r, each in messages.items() if each.note.place is not Place.DONE_GENERATING]
        first = busy[0] if busy else min(messages)
        for rank in range(self.size):
            if not _can_join(messages[first], messages.get(rank)):
                there, here = (self._describe(r, messages.get(r)) for r in (first, rank))
                raise CommunicationError(f"{there}. {here}. {_ADVICE}")
        self._point.note_agreement()
        return [message.note for message in messages.values()]

    @contextmanager
    def generating(self) -> Iterator[None]:
        """After the body, this rank's experts go on serving until every rank has finished."""
        if not self._is_generating:
            self.meet(Note(Place.MODEL))
        was_generating, self._is_generating = self._is_generating, True
        try:
            yield
        finally:
            self._is_generating = was_generating
        if not was_generating:
            self._serve()

    @torch.no_grad()
    def _serve(self) -> None:
        while True:
            notes = self.meet(Note(Place.DONE_GENERATING))
            if not (busy := [note for note in notes if note.place is not Place.DONE_GENERATING]):
                return
            if busy[0].place is Place.FORWARD:
                self._held_already = notes
                try:
                    self._stand_ins[busy[0].layer](busy[0])
                finally:
                    self._held_already = None

    def _describe(self, rank: int, message: _Message | None) -> str:
        who = f"Rank {self._point.members[rank]}"
        if message is None:
            return f"{who} is waiting for it somewhere else, as in a barrier"
        if message.model != self._model:
            return f"{who} is in another model"
        name, place = self.names[message.note.layer], message.note.place
        if place is Place.BACKWARD:
            return f"{who} is in the backward of {name}"
        if place is Place.DONE_GENERATING:
            return f"{who} is at the end of generate, which uses {name}"
        where = f"on its way to {name}" if place is Place.MODEL else f"in {name}"
        return f"{who} is {where}, {'with' if message.records_graph else 'without'} gradients"


def _can_join(first: _Message, other: _Message | None) -> bool:
    if other is None:
        return False
    if other.note.place is Place.DONE_GENERATING and first.note.place in (
        Place.MODEL,
        Place.FORWARD,
    ):
        return other.model == first.model and not first.records_graph
    return other.position == first.position
