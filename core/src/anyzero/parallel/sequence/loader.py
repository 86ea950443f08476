"""A loader that turns each rank's own batches into slices of the whole group's."""

import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn.functional import pad

from anyzero._torch_private import map_tensors
from anyzero.errors import AnyzeroError, ConfigError
from anyzero.hal.accelerator import get_accelerator
from anyzero.parallel.communication import Communicator
from anyzero.parallel.sequence.attention import mark_as_slice
from anyzero.parallel.sequence.batches import Arguments, is_per_token, shifted
from anyzero.parallel.sequence.groups import communicator_of
from anyzero.parallel.splitting import shares


class UlyssesSPDataLoaderAdapter:
    """An iterator over this rank's slices of the batches that all the group's ranks load.

    Each rank loads a batch of its own. All then get a slice of the first rank's, a slice of the
    second's, and so on. `labels` become `shift_labels`, and `position_ids` are added if need be.
    """

    def __init__(
        self, dl: Iterable[Any], sp_rank: int, sp_group: Any, sp_world_size: int, device: Any
    ) -> None:
        found = torch.distributed.get_rank(sp_group), torch.distributed.get_world_size(sp_group)
        if found != (sp_rank, sp_world_size):
            raise ConfigError(
                f"sp_rank and sp_world_size are {sp_rank} and {sp_world_size}, but this is rank "
                f"{found[0]} of the {found[1]} in sp_group."
            )
        self.dl: Any = dl
        self.sp_rank, self.sp_group, self.sp_world_size = sp_rank, sp_group, sp_world_size
        self.device = device
        self._batches: Iterator[Any] | None = None
        self._slices = deque[Arguments]()

    def __len__(self) -> int:
        return len(self.dl) * self.sp_world_size

    def __iter__(self) -> "UlyssesSPDataLoaderAdapter":
        return self

    def __next__(self) -> Arguments:
        if not self._slices:
            self._load()
        if not self._slices:
            self._batches = None
            raise StopIteration
        batch: Arguments = map_tensors(lambda x: x.to(self.device), self._slices.popleft())
        mark_as_slice(batch["position_ids"])
        return batch

    def set_epoch(self, epoch: int) -> None:
        """Start that epoch, and tell the loader or its sampler, which may shuffle by it."""
        self._batches = None
        self._slices.clear()
        told: Any = self.dl if hasattr(self.dl, "set_epoch") else getattr(self.dl, "sampler", None)
        # accelerate's loader does not tell a batch sampler that it has wrapped.
        wrapped = getattr(getattr(self.dl, "batch_sampler", None), "batch_sampler", None)
        for each in (told, wrapped):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    # To resume within an epoch, accelerate makes a new DataLoader from these parts of the old one,
    # and skips some of what the batch sampler yields. So the slices take the place of indices.

    sampler = prefetch_factor = None

    @property
    def batch_sampler(self) -> "UlyssesSPDataLoaderAdapter":
        return self

    @property
    def dataset(self) -> "_Unchanged":
        return _Unchanged(self.dl)

    @staticmethod
    def collate_fn(batch: Arguments) -> Arguments:
        return batch

    def _load(self) -> None:
        """A rank that has run out sends nothing, and one whose loader fails tells the others."""
        communicator, failure = communicator_of(self.sp_group), None
        try:
            if self._batches is None:
                self._batches = iter(self.dl)
            batch = next(self._batches, None)
            parts = [None] * communicator.size if batch is None else _cut(batch, communicator.size)
            messages = [pickle.dumps(part) for part in parts]
        except Exception as error:
            failure, messages = error, [pickle.dumps(repr(error))] * communicator.size
        received = [pickle.loads(message) for message in _exchange(communicator, messages)]
        if failure:
            raise failure
        for rank, part in enumerate(received):
            if isinstance(part, str):
                raise AnyzeroError(f"Rank {rank} of the group could not load a batch: {part}")
        self._slices.extend(part for part in received if part is not None)


class _Unchanged:
    """A data set, as long as the loader's, in which a batch looks itself up."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader.dataset)

    def __getitems__(self, batch: Arguments) -> Arguments:
        return batch


def _cut(given: Any, ranks: int) -> list[Arguments]:
    if not isinstance(given, Mapping) or getattr(given.get("input_ids"), "ndim", 0) != 2:
        raise ConfigError(
            "UlyssesSPDataLoaderAdapter needs each batch to be a dict, with input_ids of the shape "
            "[samples, length]."
        )
    batch: Arguments = map_tensors(torch.Tensor.cpu, dict(given))
    samples, length = batch["input_ids"].shape
    if (labels := batch.pop("labels", None)) is not None:
        if not is_per_token(labels, samples, length):
            raise ConfigError("UlyssesSPDataLoaderAdapter needs a label for each token.")
        batch.setdefault("shift_labels", shifted(labels))
    positions = batch.pop("position_ids", None)
    if positions is None:
        positions = torch.arange(length).repeat(samples, 1)
    per_token = {n: x for n, x in batch.items() if is_per_token(x, samples, length)}
    if (missing := ranks - length) > 0:  # every rank needs a token, so add some that count for none
        for name, x in per_token.items():
            sides = (0, 0) * (x.dim() - 2) + (0, missing)
            per_token[name] = pad(x, sides, value=-100 if name == "shift_labels" else 0)
        positions = torch.cat([positions, positions[..., -1:] + 1 + torch.arange(missing)], -1)
    # A view would be pickled with all that it views.
    return [
        batch
        | {name: x[:, run.start : run.stop].clone() for name, x in per_token.items()}
        | {"position_ids": positions[..., run.start : run.stop].clone()}
        for run in shares(max(length, ranks), ranks)
    ]


def _exchange(communicator: Communicator, messages: list[bytes]) -> list[bytes]:
    """Send each rank its message, and return each rank's for this one."""
    device = torch.device(get_accelerator().current_device_name())
    sent = [len(message) for message in messages]
    coming = [sizes[communicator.rank] for sizes in communicator.exchange_numbers(sent)]
    outgoing = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8).to(device)
    buffer = bytearray(sum(coming))
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(communicator.exchange(outgoing, sent, coming))
    ends = list(accumulate(coming, initial=0))
    return [bytes(buffer[start:stop]) for start, stop in pairwise(ends)]
