"""A sum over ranks whose terms travel encoded.

Codes cannot be added on their way, as a ring adds. So each rank sends every other the records of
that rank's part, in an all-to-all, and then decodes and adds what it has received, in fp32. A value
is rounded once in each such *hop*, however many ranks there are.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from anyzero.hal.collectives import Handle
from anyzero.hal.ops import BlockFormat
from anyzero.mesh.mesh import RankGroup
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.encoded.decoding import Decoding
from anyzero.zero.encoded.feedback import FedBackError, Feedback, chunk_length, chunks_of
from anyzero.zero.encoded.gather import records_of
from anyzero.zero.links import Links
from anyzero.zero.transport import Transport


class _Hop(NamedTuple):
    """One exchange, in which each of some ranks encodes that many values."""

    among: RankGroup
    length: int
    gathers: bool
    """Whether all ranks get those values side by side. If not, each gets the sum of its part."""
    error: FedBackError | None


class EncodedReduction:
    """The reduction of one flat tensor, with the errors that it feeds back.

    Where groups of ranks each keep all the weights, it sums within each group first, so that only
    the groups' sums cross the slower link between them. With `to_all`, a last hop gives every rank
    all of the sum.
    """

    def __init__(
        self,
        transport: Transport,
        group: ShardGroup,
        length: int,
        format: BlockFormat,
        *,
        to_all: bool = False,
        feedback: Feedback | None = None,
        padding: Sequence[int] = (),
    ) -> None:
        """Each rank's part of `length` must be whole blocks.

        Those positions of the result that are `padding` stay zeros. An overflow would spread to
        them with the rest of their block, and no script could then mend it.
        """
        self._padding = torch.tensor(padding, dtype=torch.int64, device=transport.device)
        self._transport, self._group, self._format = transport, group, format
        self._codec, self._hops = transport.codec, list[_Hop]()
        levels = [among for among in (group.within, group.across) if among and among.size > 1]
        for among, gathers in [(level, False) for level in levels] + [(group.ranks, True)] * to_all:
            error = None
            if feedback:
                error = FedBackError(length, feedback, self._codec, transport.device)
            self._hops.append(_Hop(among, length, gathers, error))
            length //= among.size
        self.errors = [hop.error for hop in self._hops if hop.error]

    @torch.inference_mode(False)  # gloo's threads may not write to tensors made in it
    @torch.no_grad()
    def start(
        self, subject: str, result: torch.Tensor, whole: torch.Tensor, *, feeds_back: bool = True
    ) -> Handle:
        """Start summing the ranks' `whole` into `result`, which may be all or a part of it.

        Unless it `feeds_back`, it leaves the errors alone, and so any thread may call it.
        """
        # All that passes from one side stream to the other is allocated here, on compute's.
        new = partial(torch.empty, device=self._transport.device)
        hops, summed, buffers = self._hops, self._group.summed, list[torch.Tensor]()
        for hop in hops:
            nbytes = self._format.nbytes(hop.length)
            lengths = nbytes, nbytes * (hop.among.size if hop.gathers else 1)
            buffers += (new(length, dtype=torch.uint8) for length in lengths)
        between = [new(hop.length, dtype=torch.float32) for hop in hops[1:]]
        values, kept = [whole, *between, result], [*buffers, *between]

        def start(links: Links) -> Handle:
            for index, hop in enumerate(hops):
                sent, received = buffers[2 * index : 2 * index + 2]
                if hop.error and feeds_back:
                    hop.error.encode(values[index], sent, self._format)
                else:
                    self._codec.encode(values[index], sent, self._format)
                exchange = links.all_gather if hop.gathers else links.all_to_all
                add_up = self._finish if hop is hops[-1] else self._add_up
                decode = partial(add_up, received, values[index + 1])
                handle = Decoding(exchange(received, sent, hop.among), decode, kept)
                if hop is not hops[-1] or summed:
                    handle.wait()
            if summed:
                return Decoding(links.all_reduce(result, summed), lambda: None, kept)
            return handle

        return self._transport.reduce_with(subject, self._group.ranks, start)

    def _finish(self, received: torch.Tensor, result: torch.Tensor) -> None:
        self._add_up(received, result)
        if len(self._padding):
            result.index_fill_(0, self._padding, 0)

    def _add_up(self, received: torch.Tensor, total: torch.Tensor) -> None:
        """`received` has one or more terms as long as `total`. They are added in their order."""
        codec, format = self._codec, self._format
        terms = received.split(format.nbytes(len(total)))
        if len(terms) == 1 or total.dtype == torch.float32:
            for index, term in enumerate(terms):
                codec.decode(term, total, format, add=index > 0)
            return
        scratch = torch.empty_like(total[: chunk_length(total.is_cpu)], dtype=torch.float32)
        for span in chunks_of(total):
            wide = scratch[: span.stop - span.start]
            for index, term in enumerate(terms):
                codec.decode(records_of(term, span, format), wide, format, add=index > 0)
            total[span].copy_(wide)
