"""Read a batch's micro-batches before any stage starts, so that all ranks start or none does."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from anyzero._torch_private import map_tensors
from anyzero.engine.data.loader import ResumableLoader
from anyzero.errors import AnyzeroError, CommunicationError, warn
from anyzero.mesh.mesh import Mesh
from anyzero.zero.agreement.interface import describe_error, describe_mismatch
from anyzero.zero.transport import Transport

_DIGESTED_ELEMENTS = 4096


class EndOfDataError(AnyzeroError, StopIteration):
    """A rank's data has run out. Scripts for DeepSpeed end an epoch by catching `StopIteration`."""


def read_together(
    call: str, data: Any, count: int, convert: Callable[[Any], Any] | None, transport: Transport
) -> list[Any]:
    """That many micro-batches of the iterator. If any rank cannot, all raise. Collective."""
    batches, own = [], None
    try:
        if not isinstance(data, Iterator):
            raise AnyzeroError(
                f"This rank's stage reads the batch, so {call} needs an iterator over "
                f"micro-batches, such as iter(loader), and not {type(data).__name__}."
            )
        for batch in itertools.islice(data, count):
            batches.append(_own_copy(convert(batch) if convert else batch, transport))
    except Exception as error:
        own = error
    failure = own and describe_error(own, f"reading the data of {call}")
    notes = transport.coordinator.exchange([f"{call} of {count}", failure, len(batches)])
    if own:
        raise own
    for rank, (other, failure, _) in enumerate(notes):
        if other != notes[0][0]:
            raise CommunicationError(describe_mismatch(notes[0][0], rank, other))
        if failure:
            raise CommunicationError(f"Rank {rank} {failure}")
    for rank, (_, _, found) in enumerate(notes):
        if found < count:
            raise EndOfDataError(
                f"The data of rank {rank} ended after {found} of the {count} micro-batches that "
                f"{call} needs. No rank has run any of them."
            )
    return batches


def to_device(batch: Any, transport: Transport) -> Any:
    is_pinned = transport.accelerator.has_pinned_memory()
    return map_tensors(lambda t: t.to(transport.device, non_blocking=is_pinned), batch)


def repeated(loader: Iterable[Any]) -> Iterator[Any]:
    """Epoch after epoch, each in a new order. An empty loader gives nothing."""
    if isinstance(loader, ResumableLoader):
        yield from loader.repeat()
        return
    for epoch in itertools.count():
        if set_epoch := getattr(getattr(loader, "sampler", None), "set_epoch", None):
            set_epoch(epoch)
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch
        if is_empty:
            return


def _own_copy(batch: Any, transport: Transport) -> Any:
    """An iterator may fill the same tensors again. Pinned, they reach a device with no wait."""
    accelerator = transport.accelerator
    is_pinned = accelerator.has_pinned_memory() and transport.device.type != "cpu"

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if is_pinned and tensor.is_cpu and tensor.layout is torch.strided:
            return accelerator.pin_empty_like(tensor).copy_(tensor)
        return tensor.clone()

    return map_tensors(copy, dict(batch) if isinstance(batch, Mapping) else batch)


def warn_of_other_samples(batch: Any, mesh: Mesh) -> None:
    """If the inputs and the labels come from different samples, nothing else would tell.

    Collective.
    """
    own: list[int] = []

    def digest(tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.to_dense().flatten()
        some = values[:: 1 + len(values) // _DIGESTED_ELEMENTS].tolist()
        own.append(zlib.crc32(str(some).encode()))
        return tensor

    map_tensors(digest, batch)
    digests = mesh.coordinator.exchange(own)
    for ranks in mesh.shape.groups_along(["pp"]):
        for first, second in itertools.pairwise(rank for rank in ranks if digests[rank]):
            is_alike = len(digests[first]) == len(digests[second]) > 1
            if is_alike and set(digests[first]).isdisjoint(digests[second]):
                warn(
                    f"Ranks {first} and {second} are stages of one pipeline, but their first "
                    "micro-batches have nothing in common. Divide the data by engine.dp_rank and "
                    "engine.dp_world_size, and seed its order alike on all the stages."
                )
                return
