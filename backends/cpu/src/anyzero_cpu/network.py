"""Collectives between hosts. An all-gather and a reduce-scatter cross each link once."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from anyzero.hal.collectives import Call, Group, Handle, Kind, Reduction, TorchCollectives
from anyzero_cpu import host, native
from anyzero_cpu.messages import Message, Messages, Relay, is_gloo, post, post_batch
from anyzero_cpu.rendezvous import Placement
from anyzero_cpu.storage import RecyclingPool


class Network(TorchCollectives):
    """gloo's collectives, but for those that carry a step's bytes, which are made of messages."""

    def __init__(self, placement: Callable[[Group], Placement]) -> None:
        self._placement, self._scratch = placement, _Scratch()

    def launch(self, call: Call) -> Handle | None:
        if call.input.is_cpu and call.input.numel():
            is_sum = call.reduction is Reduction.SUM and call.input.is_floating_point()
            if call.kind is Kind.REDUCE_SCATTER and is_sum:
                return self._reduce_scatter(call)
            if call.kind is Kind.ALL_GATHER and is_gloo(call.group):
                return self._all_gather(call)
        return super().launch(call)

    def start_batch(self, calls: Sequence[Call]) -> Handle:
        group = calls[0].group
        if not (is_gloo(group) and all(call.input.is_cpu for call in calls)):
            return super().start_batch(calls)
        receives, sends = (
            [Message(call.peer, _bytes_of(call.input)) for call in calls if call.kind is kind]
            for kind in (Kind.RECEIVE, Kind.SEND)
        )
        return post_batch(group, Messages(receives, sends))

    def close(self) -> None:
        self._scratch.clear()

    def _all_gather(self, call: Call) -> Handle:
        hosts, rank = self._placement(call.group).hosts, dist.get_rank(call.group)
        routes = _routes(hosts, rank)
        own, parts = _bytes_of(call.input), _bytes_of(call.output).view(len(hosts), -1)
        messages = Messages(
            [Message(peer, parts[owner]) for peer, owner in routes.incoming],
            [Message(peer, own) for peer in routes.outgoing],
            [Relay(Message(owner, parts[owner]), routes.neighbours) for owner in routes.relayed],
        )
        exchange = post(call.kind, call.group, messages)
        if parts[rank].data_ptr() != own.data_ptr():
            parts[rank].copy_(own)
        return exchange

    def _reduce_scatter(self, call: Call) -> Handle:
        shard, neighbours = call.output.detach().view(-1), self._placement(call.group).neighbours
        rank, ranks = dist.get_rank(call.group), dist.get_world_size(call.group)
        per_host = neighbours.ranks if neighbours and neighbours.can_run(call) else 1
        hosts, (here, place) = ranks // per_host, divmod(rank, per_host)
        sent, borrowed = call.input.detach().view(hosts, -1), []
        if neighbours and per_host > 1:
            borrowed.append(self._scratch.take(hosts, shard))
            for for_host, total in zip(sent, borrowed[0], strict=True):
                neighbours.run(Kind.REDUCE_SCATTER, total, for_host)
            sent = borrowed[0]
        # The shard itself takes one host's term, unless it holds this host's.
        arriving = [shard] if hosts > 1 and shard.data_ptr() != sent[here].data_ptr() else []
        if missing := hosts - 1 - len(arriving):
            borrowed.append(self._scratch.take(missing, shard))
            arriving += borrowed[-1].unbind()
        terms = [*arriving[:here], sent[here], *arriving[here:]]
        # A rank deals only with those that have the same place on their own hosts.
        peers = [(other, other * per_host + place) for other in _after(here, hosts)]
        messages = Messages(
            [Message(peer, _bytes_of(terms[other])) for other, peer in peers],
            [Message(peer, _bytes_of(sent[other])) for other, peer in peers],
        )
        return _Sum(post(call.kind, call.group, messages), shard, terms, borrowed, self._scratch)


class _Routes(NamedTuple):
    """One rank's messages in an all-gather, where a shard enters each host by one of its ranks."""

    outgoing: list[int]
    """The ranks that are sent this one's shard."""
    relayed: list[int]
    """The ranks whose shards this one passes on to its neighbours."""
    neighbours: list[int]
    """The other ranks on its host."""
    incoming: list[tuple[int, int]]
    """For each other shard, the rank that sends it and the rank that owns it."""


@lru_cache
def _routes(hosts: tuple[int, ...], rank: int) -> _Routes:
    ranks_on: dict[int, list[int]] = {}
    for other, its_host in enumerate(hosts):
        ranks_on.setdefault(its_host, []).append(other)

    def entrance(owner: int, into: int) -> int:
        return ranks_on[into][owner % len(ranks_on[into])]

    here = hosts[rank]
    neighbours = [other for other in ranks_on[here] if other != rank]
    outgoing = [
        other
        for other in _after(rank, len(hosts))
        if hosts[other] == here or other == entrance(rank, hosts[other])
    ]
    incoming, relayed = [(other, other) for other in neighbours], []
    for owner in (other for other, its_host in enumerate(hosts) if its_host != here):
        if (through := entrance(owner, here)) != rank:
            incoming.append((through, owner))
        elif neighbours:
            relayed.append(owner)
        else:
            incoming.append((owner, owner))
    return _Routes(outgoing, relayed, neighbours, incoming)


def _after(first: int, count: int) -> list[int]:
    """All the others, from the next one on, so that the senders do not all start with the same."""
    return [(first + offset) % count for offset in range(1, count)]


class _Scratch:
    """Recycled buffers. One thread may start a call while another waits for one."""

    def __init__(self) -> None:
        self._pool, self._lock = RecyclingPool(), threading.Lock()

    def take(self, rows: int, like: torch.Tensor) -> torch.Tensor:
        storage = torch.UntypedStorage(0, device="cpu")
        with self._lock:
            self._pool.allocate(storage, rows * like.nbytes)
        return like.new_empty(0).set_(storage)[: rows * len(like)].view(rows, -1)

    def give_back(self, buffer: torch.Tensor) -> None:
        with self._lock:
            self._pool.free(buffer.untyped_storage())

    def clear(self) -> None:
        with self._lock:
            self._pool.clear()


@dataclass
class _Sum:
    """The handle of a reduce-scatter, which adds up the hosts' terms when it is waited for."""

    exchange: Handle
    shard: torch.Tensor
    terms: list[torch.Tensor]
    borrowed: list[torch.Tensor]
    scratch: _Scratch

    def wait(self) -> None:
        self.exchange.wait()
        terms, self.terms = self.terms, []
        if terms:
            _add_up(self.shard, terms)
            for buffer in self.borrowed:
                self.scratch.give_back(buffer)


def _add_up(total: torch.Tensor, terms: Sequence[torch.Tensor]) -> None:
    """In order, and in fp32 at least, as shared memory does. `total` may be one of the terms."""
    if (kernel := _sum_kernel(total.dtype)) is not None:
        kernel(total.data_ptr(), [term.data_ptr() for term in terms], len(total))
        return
    wide = terms[0].to(torch.promote_types(total.dtype, torch.float32), copy=True)
    for term in terms[1:]:
        wide += term
    total.copy_(wide)


@lru_cache
def _sum_kernel(dtype: torch.dtype) -> Callable[[int, list[int], int], None] | None:
    with suppress(ImportError, AttributeError, KeyError):  # no kernels, old ones, or none for it
        code = native.dtype_codes()[dtype]
        return partial(native.load().sum, native.kernels(), host.threads_per_rank(), code)
    return None


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """It is contiguous, but a single element counts as that whatever its stride."""
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
