"""The choke point: every collective that the engine makes passes through here."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from anyzero.accelerator import Accelerator
from anyzero.comm import Group, Handle
from anyzero.errors import CommunicationError
from anyzero.zero.lane import Lane


class Transport:
    def __init__(self, accelerator: Accelerator, group: Group = None) -> None:
        self.accelerator = accelerator
        self.device = torch.device(accelerator.current_device_name())
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        self._group = group
        self._collectives = accelerator.create_collectives()
        self._gathers, self._reductions = Lane(accelerator), Lane(accelerator)
        self._history = 0

    @property
    def overlaps(self) -> bool:
        return self._collectives.overlaps(self._group)

    @torch.inference_mode(False)  # gloo's threads may not write to views made in inference mode
    def gather(self, subject: str, whole: torch.Tensor, shard: torch.Tensor) -> Handle:
        self._note("gather", subject)
        return self._gathers.start(
            lambda: self._collectives.all_gather(_bytes(whole), _bytes(shard), self._group)
        )

    def reduce(self, subject: str, shard: torch.Tensor, whole: torch.Tensor) -> Handle:
        """Sum `whole` over the ranks into `shard`, which is one part of it or is all of it."""
        self._note("reduce", subject)
        if shard is whole:
            return self._reductions.start(lambda: self._collectives.all_reduce(whole, self._group))
        return self._reductions.start(
            lambda: self._collectives.reduce_scatter(shard, whole, self._group)
        )

    def broadcast(self, subject: str, tensor: torch.Tensor, source: int) -> None:
        self._note("broadcast", subject)
        self._collectives.broadcast(_bytes(tensor), source, self._group).wait()

    def share(self, value: Any, source: int) -> Any:
        """Give every rank the source's value, which is anything that JSON can hold."""
        encoded = bytearray(json.dumps(value).encode())
        length = torch.tensor([len(encoded)], device=self.device)
        self.broadcast("a length", length, source)
        text = torch.empty(int(length), dtype=torch.uint8, device=self.device)
        if self.rank == source:
            text.copy_(torch.frombuffer(encoded, dtype=torch.uint8))
        self.broadcast("a message", text, source)
        return json.loads(text.cpu().numpy().tobytes())

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, which is anything that JSON can hold."""
        return [self.share(value, source) for source in range(self.ranks)]

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """A call that every rank makes. Ranks that are in different ones all raise, naming both."""
        calls = self.exchange(call)
        for rank, other in enumerate(calls):
            if other != calls[0]:
                raise CommunicationError(f"Rank 0 is in {calls[0]}, but rank {rank} is in {other}.")
        yield

    def take_fingerprint(self) -> int:
        """A digest of the calls since the last one. It is short enough to be exact in fp32."""
        fingerprint, self._history = self._history % (1 << 24), 0
        return fingerprint

    def close(self) -> None:
        self._collectives.close()

    def _note(self, action: str, subject: str) -> None:
        self._history = zlib.crc32(f"{action} {subject}".encode(), self._history)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Copies go as bytes, so that they work for dtypes that the library does not know."""
    return tensor.view(-1).view(torch.uint8)
