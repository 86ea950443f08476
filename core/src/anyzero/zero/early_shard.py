"""A parameter that `zero.Init` has sharded by itself, until `initialize` puts it in a flat."""

import itertools
import weakref
from collections.abc import Callable

import torch
from torch import nn

from anyzero.hal.accelerator import get_host_accelerator
from anyzero.mesh.mesh import RankGroup
from anyzero.zero import owners
from anyzero.zero.format_mark import marked_format
from anyzero.zero.offload import arrays
from anyzero.zero.offload.arrays import Array, EncodedArray
from anyzero.zero.params import marks, placeholder
from anyzero.zero.params.encoded_weight import decode_in_place
from anyzero.zero.params.write_tracker import WriteTracker
from anyzero.zero.transport import Transport

_WORTH_RETURNING = 1 << 18  # bytes
_SMALLEST_PIECE, _MOST_PIECES = 1 << 20, 16  # elements that are gathered at once, and gathers
_serial_numbers = itertools.count()


class EarlyShard:
    """The `ParamOwner` of a parameter that is sharded by itself, over the ranks of `copies`.

    The parameter starts whole, and stays so until `shard` is first called.
    """

    is_sharded = True
    _is_moved = False

    def __init__(
        self,
        parameter: nn.Parameter,
        name: str,
        transport: Transport,
        copies: RankGroup,
        allocate: Callable[[int, torch.dtype], Array],
        on_use: Callable[["EarlyShard"], None] | None = None,
    ) -> None:
        """While a constructor runs, `on_use` is called to unshard the parameter for it."""
        self.name, self.transport, self.copies = name, transport, copies
        self.key = (-1, f"{next(_serial_numbers):012}")
        self._on_use = on_use
        self.on_read: Callable[[], None] | None = None
        """If the script takes the parameter for an ordinary one: what makes it so, when read."""
        self.summons = 0
        self._writes: WriteTracker | None = None
        self._parameter = weakref.ref(parameter)
        self._allocate = allocate
        self._shard: Array = torch.empty(0, device="cpu")
        self._shape = parameter.shape
        decode_in_place(parameter)  # its shard is encoded instead
        owners.register(parameter, lambda: self)

    @property
    def parameter(self) -> nn.Parameter:
        parameter = self._parameter()
        assert parameter is not None  # only the parameter keeps this alive
        return parameter

    @property
    def shape(self) -> torch.Size:
        return self._shape if placeholder.is_placeholder(self.parameter) else self.parameter.shape

    @property
    def is_running(self) -> bool:
        return self._on_use is not None

    def unshard_if_running(self) -> bool:
        if self._on_use:
            self._on_use(self)
        return self.is_running

    def end_construction(self) -> None:
        self._on_use = None

    def summon(self) -> None:
        self.unshard()
        self._writes = self._writes or WriteTracker(self.parameter)
        self.summons += 1

    def dismiss(self) -> bool:
        self.summons -= 1
        if self.summons or not self._writes:
            return False
        was_written, self._writes = self._writes.was_written, None
        self._reshard_and_free()
        return was_written

    def note_alias(self, alias: torch.Tensor) -> None:
        if self._writes:
            self._writes.add(alias)

    @torch.no_grad()
    def overwrite(self, values: torch.Tensor) -> None:
        self._keep_part_of(values)
        if not placeholder.is_placeholder(self.parameter):
            self.parameter.copy_(values)

    def exact_values(self) -> torch.Tensor:
        if not placeholder.is_placeholder(self.parameter):
            return self.parameter.detach().clone()
        transport, copies, shard = self.transport, self.copies, self._shard
        whole = torch.empty(copies.size, len(shard), dtype=shard.dtype, device=transport.device)
        own = arrays.read_into(whole[copies.rank], shard)
        transport.gather(self.name, whole, own, copies).wait()
        # `Module.to` changes only the placeholder's dtype.
        return whole.view(-1)[: self._shape.numel()].view(self._shape).to(self.parameter.dtype)

    def move_into(self, whole: torch.Tensor) -> None:
        """Give up the shard, as its values are gathered a piece at a time. Collective."""
        if not placeholder.is_placeholder(self.parameter):
            whole.copy_(self.parameter)
            return
        ranks, length, flat = self.copies.size, len(self._shard), whole.view(-1)
        step = max(-(-_SMALLEST_PIECE // ranks), -(-length // _MOST_PIECES))
        full = len(flat) // max(length, 1)  # the ranks whose shards have no padding
        rows, last = flat[: full * length].view(full, length), flat[full * length :]
        buffer = whole.new_empty(ranks * min(step, length), dtype=self._shard.dtype)
        for start in range(0, length, step):
            span = slice(start, min(start + step, length))
            piece = buffer[: ranks * (span.stop - start)].view(ranks, -1)
            own = arrays.read_into(piece[self.copies.rank], self._shard, start)
            self.transport.gather(self.name, piece, own, self.copies).wait()
            piece = piece.to(self.parameter.dtype)
            rows[:, span] = piece[:full]
            last[span] = piece[min(full, ranks - 1), : len(last[span])]
        in_host_memory, self._shard = arrays.in_host_memory(self._shard), torch.empty(0)
        if in_host_memory and whole.nbytes >= _WORTH_RETURNING:
            get_host_accelerator().empty_cache()

    def values_alone(self) -> None:
        """The ranks do not agree on their gathers until `initialize`."""

    @property
    def shard_device(self) -> torch.device:
        return getattr(self._shard, "device", None) or torch.device("cpu")

    def move_shard(self, device: torch.device) -> None:
        # One that the config has offloaded stays where it is.
        if isinstance(self._shard, torch.Tensor) and (self._is_moved or not self._shard.is_cpu):
            self._is_moved = device.type == "cpu"
            self._shard = self._shard.to(device if self._is_moved else self.transport.device)

    @torch.inference_mode(False)
    def unshard(self) -> None:
        """Make the parameter whole. Collective."""
        if placeholder.is_placeholder(self.parameter):
            placeholder.set_values(self.parameter, self.exact_values().to(self.parameter.device))

    def shard(self) -> None:
        """Keep a part of the values that the whole parameter has on rank 0. Collective."""
        self._keep_part_of(self._rank_zeros_values())
        self._reshard_and_free()

    def _reshard_and_free(self) -> None:
        is_large = self.parameter.nbytes >= _WORTH_RETURNING
        self.reshard(self.parameter.device)
        if is_large and (self.parameter.is_cpu or arrays.in_host_memory(self._shard)):
            get_host_accelerator().empty_cache()  # the hole among the shards would stay resident

    def give_back(self) -> None:
        """Make it an ordinary parameter again. Collective."""
        self.unshard()
        self.let_go()

    def let_go(self) -> None:
        """Stop being its owner, and free the shard. The caller gives it other values."""
        self._shard = torch.empty(0, device="cpu")
        owners.unregister(self.parameter)
        marks.unmark(self.parameter)
        self.on_read = None

    def shard_beside(self, other: nn.Parameter, name: str) -> None:
        """Shard another parameter over the same ranks, and in the same place. Collective."""
        EarlyShard(other, name, self.transport, self.copies, self._allocate).shard()

    def _rank_zeros_values(self) -> torch.Tensor:
        values = self.parameter.detach().to(self.transport.device).contiguous()
        if self.copies.rank and not values.untyped_storage().resizable():
            values = torch.empty_like(values)  # a write to a mapped file would keep its pages
        self.transport.broadcast(values, self.copies)
        return values

    def reshard(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        parameter = self.parameter
        if dtype and parameter.is_floating_point():
            if dtype != self._shard.dtype:
                values, self._shard = self._shard[:], self._new_shard(len(self._shard), dtype)
                arrays.write(self._shard, 0, values)
        else:
            dtype = parameter.dtype
        placeholder.make_placeholder(parameter, torch.empty(0, dtype=dtype, device=device))

    def _keep_part_of(self, values: torch.Tensor) -> None:
        self._shape, rank, ranks = values.shape, self.copies.rank, self.copies.size
        format = marked_format(self.parameter)
        block = format.block_size if format else 1
        length = -(-values.numel() // (ranks * block)) * block
        if (len(self._shard), self._shard.dtype) != (length, values.dtype):
            self._shard = self._new_shard(length, values.dtype)
        part = values.reshape(-1)[rank * length : (rank + 1) * length]
        arrays.write(self._shard, 0, part)
        marks.mark(self.parameter, self._shape, ranks)

    def _new_shard(self, length: int, dtype: torch.dtype) -> Array:
        format = marked_format(self.parameter)
        if not format or length % format.block_size:  # or it was marked after it was sharded
            return self._allocate(length, dtype)
        records = self._allocate(format.nbytes(length), torch.uint8)
        arrays.fill(records, slice(None), 0)
        return EncodedArray(records, format, dtype)


def early_shard_of(parameter: torch.Tensor) -> EarlyShard | None:
    owner = owners.owner_of(parameter)
    return owner if isinstance(owner, EarlyShard) else None
