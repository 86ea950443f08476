"""Collectives that autograd can differentiate, which a split model's layers are made of."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from anyzero._torch_private import in_dispatch_mode, never_compiled
from anyzero.hal.accelerator import Accelerator, get_accelerator, get_host_accelerator
from anyzero.hal.accelerator.interface import priority_stream
from anyzero.hal.collectives import DONE, Collectives, Group, Handle
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.mesh import RankGroup

_Move: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

_LEAST_ROUND_BYTES, _MOST_ROUNDS = 1 << 20, 8

# For each world, by process group. Ranks collect garbage at different times, and connecting is
# collective, so a connection lasts as long as its world.
_connections = weakref.WeakKeyDictionary[Any, dict[Group, "_Connection"]]()


class Communicator:
    """The differentiable collectives of one group of ranks. Making one is collective.

    All ranks make the same calls in the same order, in backward too. So a tensor must require a
    gradient on all of them or on none, and each must use the result, even if it is empty.
    No call changes its argument unless told that it may. In a group of one, each returns it.
    """

    def __init__(self, group: RankGroup) -> None:
        self.rank, self.size, self.process_group = group.rank, group.size, group.process_group
        self._connection = _connection_of(group)
        self.collectives = self._connection.collectives
        """The HAL's calls, which are to be given `process_group`."""

    def __deepcopy__(self, memo: object) -> "Communicator":
        return self  # a copy of a model talks to the same ranks

    def copy_in(self, x: torch.Tensor, *, in_place: bool = False) -> torch.Tensor:
        """`x`, which all ranks have and each uses in its own way. Backward sums the gradients.

        It may sum them `in_place` if every use of the result makes a new tensor for its gradient.
        """
        return self._apply(x, _same, self._summing(in_place)) if x.requires_grad else x

    def sum(self, x: torch.Tensor, *, in_place: bool = False) -> torch.Tensor:
        """The ranks' sum, which they all use in the same way. Backward passes the gradient on.

        It may be made `in_place` if nothing else has `x`, and autograd has not saved it.
        """
        return self._apply(x, self._summing(in_place), _same)

    def gather(
        self, x: torch.Tensor, dim: int, sizes: Sequence[int], *, sums_gradients: bool = False
    ) -> torch.Tensor:
        """The ranks' parts, which have those `sizes` along `dim`, joined.

        Backward keeps this rank's part of the gradient. `sums_gradients` first sums it over the
        ranks, for when each uses the result in its own way.
        """
        parts = self._parts(x, dim, sizes, is_whole=False)
        backward = partial(self._sum_scatter if sums_gradients else self._own_part, parts)
        return self._apply(x, partial(self._gather, parts), backward)

    def scatter(self, x: torch.Tensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
        """This rank's part of `x`, which all ranks have. Backward gathers the gradients."""
        parts = self._parts(x, dim, sizes, is_whole=True)
        return self._apply(x, partial(self._own_part, parts), partial(self._gather, parts))

    def sum_scatter(self, x: torch.Tensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
        """This rank's part of the ranks' sum. Backward gathers the gradients."""
        parts = self._parts(x, dim, sizes, is_whole=True)
        return self._apply(x, partial(self._sum_scatter, parts), partial(self._gather, parts))

    def exchange(
        self, x: torch.Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> torch.Tensor:
        """Send rank i the next `send_sizes[i]` rows, and return the rows that the ranks send here.

        Backward sends the gradients the way that the rows came.
        """
        there = partial(self._exchange, tuple(send_sizes), tuple(receive_sizes))
        back = partial(self._exchange, tuple(receive_sizes), tuple(send_sizes))
        return self._apply(x, there, back)

    @never_compiled
    def start_exchange(
        self, x: torch.Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]
    ) -> Callable[[], torch.Tensor]:
        """Start `exchange`. Call the result once, to wait for the rows, and till then leave `x` be.

        What is computed in between overlaps the exchange, and its backward overlaps the gradients'.
        """
        if self.size == 1:
            return lambda: x
        start = partial(_Transfer, self._connection, self.process_group)
        trip = _RoundTrip(
            partial(start, tuple(send_sizes), tuple(receive_sizes)),
            partial(start, tuple(receive_sizes), tuple(send_sizes)),
        )
        return partial(_wait_for_rows, _Departure.apply(x, trip), trip)  # type: ignore[no-untyped-call]

    @never_compiled
    def exchange_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers, of which all have as many. It never waits for the device."""
        if self.size == 1:
            return [list(numbers)]
        with torch.inference_mode(False):
            if (host := self._connection.host_collectives) is None:
                return Coordinator.of(self.process_group).exchange(list(numbers))
            table = torch.tensor([numbers] * self.size, dtype=torch.int64, device="cpu")
            host.all_gather(table, table[self.rank], self.process_group).wait()
        return table.tolist()

    @never_compiled
    def _apply(self, x: torch.Tensor, forward: _Move, backward: _Move) -> torch.Tensor:
        return x if self.size == 1 else _Collective.apply(x, forward, backward)  # type: ignore[no-untyped-call]

    def _parts(self, x: torch.Tensor, dim: int, sizes: Sequence[int], is_whole: bool) -> "_Parts":
        if len(sizes) != self.size or x.size(dim) != (sum(sizes) if is_whole else sizes[self.rank]):
            raise ValueError(
                f"The sizes {list(sizes)} do not fit dimension {dim} of the shape {list(x.shape)}, "
                f"on rank {self.rank} of a group of {self.size}."
            )
        return _Parts(dim % x.dim(), sizes)

    def _summing(self, in_place: bool) -> _Move:
        return _FirstInPlace(self._sum) if in_place else self._sum

    def _sum(self, x: torch.Tensor, in_place: bool = False) -> torch.Tensor:
        if in_place and _may_overwrite(x):
            total = x.detach()
        else:  # autograd gives one gradient to several nodes, and may have saved an input
            total = x.clone(memory_format=torch.contiguous_format)
        if total.numel():
            self.collectives.all_reduce(total, self.process_group).wait()
        return total

    def _own_part(self, parts: "_Parts", whole: torch.Tensor) -> torch.Tensor:
        # A view would keep the whole alive.
        return parts.of(whole)[self.rank].clone(memory_format=torch.contiguous_format)

    def _gather(self, parts: "_Parts", part: torch.Tensor) -> torch.Tensor:
        whole = part.new_empty(parts.shape_like(part, sum(parts.sizes)))
        if not whole.numel():
            return whole
        if parts.are_equal_blocks(whole):
            self.collectives.all_gather(whole, part.contiguous(), self.process_group).wait()
            return whole
        # The blocks are a second copy, so a large tensor, such as logits, goes in several rounds.
        rounds = min(max(whole.nbytes // _LEAST_ROUND_BYTES, 1), _MOST_ROUNDS)
        rows, in_rows = whole.shape[: parts.dim].numel(), _Parts(1, parts.sizes)
        wholes, own = (x.reshape(rows, *x.shape[parts.dim :]).chunk(rounds) for x in (whole, part))
        for pair in zip(wholes, own, strict=True):
            self._gather_in_blocks(in_rows, *pair)
        return whole

    def _gather_in_blocks(self, parts: "_Parts", whole: torch.Tensor, part: torch.Tensor) -> None:
        blocks = parts.new_blocks(part)
        parts.within(blocks)[self.rank].copy_(part)
        self.collectives.all_gather(blocks, blocks[self.rank], self.process_group).wait()
        for place, gathered in zip(parts.of(whole), parts.within(blocks), strict=True):
            place.copy_(gathered)

    def _sum_scatter(self, parts: "_Parts", whole: torch.Tensor) -> torch.Tensor:
        size, longest = parts.sizes[self.rank], max(parts.sizes)
        total = whole.new_empty(parts.shape_like(whole, longest))
        if parts.are_equal_blocks(whole):
            blocks = whole.contiguous()
        else:
            blocks = parts.new_blocks(whole)
            for place, part in zip(parts.within(blocks), parts.of(whole), strict=True):
                place.copy_(part)
        if total.numel():
            self.collectives.reduce_scatter(total, blocks, self.process_group).wait()
        if size == longest:
            return total
        return total.narrow(parts.dim, 0, size).clone(memory_format=torch.contiguous_format)

    def _exchange(
        self, send_sizes: Sequence[int], receive_sizes: Sequence[int], rows: torch.Tensor
    ) -> torch.Tensor:
        received = rows.new_empty(sum(receive_sizes), *rows.shape[1:])
        self.collectives.all_to_all_uneven(
            received, rows.contiguous(), receive_sizes, send_sizes, self.process_group
        ).wait()
        return received


def _same(x: torch.Tensor) -> torch.Tensor:
    return x


def _may_overwrite(x: torch.Tensor) -> bool:
    is_plain = type(x) is torch.Tensor and x.is_contiguous() and not x.is_inference()
    return is_plain and not in_dispatch_mode()


class _FirstInPlace:
    """A sum whose first call is in place. Later ones, for higher derivatives, get any tensor."""

    def __init__(self, add_up: Callable[[torch.Tensor, bool], torch.Tensor]) -> None:
        self._add_up, self._is_first = add_up, True

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        in_place, self._is_first = self._is_first, False
        return self._add_up(x, in_place)


class _Parts:
    """A tensor's division between the ranks, along one dimension.

    Libraries move equal, contiguous blocks, so a part travels in a block as long as the longest.
    """

    def __init__(self, dim: int, sizes: Sequence[int]) -> None:
        self.dim, self.sizes = dim, list(sizes)
        self._are_equal = len(set(sizes)) == 1

    def shape_like(self, tensor: torch.Tensor, size: int) -> list[int]:
        return [*tensor.shape[: self.dim], size, *tensor.shape[self.dim + 1 :]]

    def of(self, whole: torch.Tensor) -> Sequence[torch.Tensor]:
        return whole.split_with_sizes(self.sizes, self.dim)

    def are_equal_blocks(self, whole: torch.Tensor) -> bool:
        """Whether a contiguous tensor of that shape is laid out as the blocks are."""
        return self._are_equal and whole.shape[: self.dim].numel() == 1

    def new_blocks(self, like: torch.Tensor) -> torch.Tensor:
        make = like.new_empty if self._are_equal else like.new_zeros
        return make([len(self.sizes), *self.shape_like(like, max(self.sizes))])

    def within(self, blocks: torch.Tensor) -> Sequence[torch.Tensor]:
        return [blocks[rank].narrow(self.dim, 0, size) for rank, size in enumerate(self.sizes)]


class _Connection:
    """A group's collectives, which have their own channel and so cannot pair with ZeRO's.

    Where the two share a process group, the ranks' lockstep keeps their calls in one order.
    """

    def __init__(self, accelerator: Accelerator, group: RankGroup) -> None:
        self.accelerator, self._process_group = accelerator, group.process_group
        self.collectives: Collectives = accelerator.create_collectives()
        self.side_stream = priority_stream(accelerator)
        if group.size > 1:  # a group's first call takes all its ranks, and a send takes only two
            greeting = torch.zeros(1, device=accelerator.current_device_name())
            self.collectives.all_reduce(greeting, group.process_group).wait()

    @cached_property
    def host_collectives(self) -> Collectives | None:
        """Those for tensors on the host, or `None` if the group's library serves only a device."""
        if torch.device(self.accelerator.current_device_name()).type == "cpu":
            return self.collectives
        if "cpu:" in dist.get_backend_config(self._process_group):
            return get_host_accelerator().create_collectives()
        return None


def _connection_of(group: RankGroup) -> _Connection:
    made = _connections.setdefault(dist.group.WORLD, {})
    if group.process_group not in made:
        with torch.inference_mode(False):
            made[group.process_group] = _Connection(get_accelerator(), group)
    return made[group.process_group]


class _Collective(torch.autograd.Function):
    """A linear map between ranks. Its backward is its transpose, whose backward is itself."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, forward: _Move, backward: _Move) -> torch.Tensor:
        ctx.transposed = backward, forward
        if not torch.is_inference_mode_enabled():
            return forward(x)
        with torch.inference_mode(False):  # gloo's threads may not write to what is made in it
            return forward(x.detach())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _Collective.apply(gradient, *ctx.transposed), None, None  # type: ignore[no-untyped-call]


class _Transfer:
    """An all-to-all of rows that runs beside compute, on the connection's side stream."""

    def __init__(
        self,
        connection: _Connection,
        group: Group,
        send_sizes: Sequence[int],
        receive_sizes: Sequence[int],
        rows: torch.Tensor,
    ) -> None:
        accelerator, stream = connection.accelerator, connection.side_stream
        with torch.inference_mode(False):
            sent = rows.detach().contiguous()
            self._received = sent.new_empty(sum(receive_sizes), *sent.shape[1:])
            stream.wait_event(accelerator.current_stream().record_event())
            with accelerator.stream(stream):
                handle = connection.collectives.all_to_all_uneven(
                    self._received, sent, receive_sizes, send_sizes, group
                )
        self._finish: Callable[[], object] = lambda: None
        if handle is not DONE or accelerator.has_streams():
            # Recomputation stops as soon as it has what backward needs, and may never wait. The
            # tensors must outlive the call all the same.
            finish = weakref.finalize(self, _finish, connection, handle, (sent, self._received))
            finish.atexit = False
            self._finish = finish

    def result(self) -> torch.Tensor:
        self._finish()
        return self._received


def _finish(connection: _Connection, handle: Handle, kept_alive: object) -> None:
    accelerator, stream = connection.accelerator, connection.side_stream
    with accelerator.stream(stream):
        handle.wait()
    accelerator.current_stream().wait_event(stream.record_event())


class _RoundTrip:
    """What the two ends of a non-blocking exchange share: the rows or gradients on their way."""

    def __init__(
        self, there: Callable[[torch.Tensor], _Transfer], back: Callable[[torch.Tensor], _Transfer]
    ) -> None:
        self.there, self.back = there, back
        self.under_way: _Transfer | None = None

    def arrive(self) -> torch.Tensor:
        transfer, self.under_way = self.under_way, None
        if transfer is None:
            raise RuntimeError("This exchange has been waited for already.")
        return transfer.result()


@never_compiled
def _wait_for_rows(ticket: torch.Tensor, trip: _RoundTrip) -> torch.Tensor:
    rows: torch.Tensor = _Arrival.apply(ticket, trip)  # type: ignore[no-untyped-call]
    return rows


class _Departure(torch.autograd.Function):
    """It starts the rows' transfer, and waits for the gradients'. Its result only orders nodes."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, trip: _RoundTrip) -> torch.Tensor:
        ctx.trip, trip.under_way = trip, trip.there(rows)
        return rows.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, ticket: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.trip.arrive(), None


class _Arrival(torch.autograd.Function):
    """It waits for the rows' transfer, and starts the gradients'."""

    @staticmethod
    def forward(ctx: Any, ticket: torch.Tensor, trip: _RoundTrip) -> torch.Tensor:
        ctx.trip = trip
        return trip.arrive()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.trip.under_way = ctx.trip.back(gradient)
        return gradient.new_empty(0), None
