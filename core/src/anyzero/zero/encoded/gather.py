"""An all-gather of values that travel encoded."""

import torch

from anyzero.hal.collectives import Handle
from anyzero.hal.ops import BlockFormat, CodecOp
from anyzero.mesh.mesh import RankGroup
from anyzero.zero.encoded.decoding import Decoding
from anyzero.zero.links import Links
from anyzero.zero.transport import Transport


@torch.inference_mode(False)  # gloo's threads may not write to tensors made in it
def start_gather(
    transport: Transport,
    subject: str,
    whole: torch.Tensor,
    own: torch.Tensor,
    among: RankGroup,
    format: BlockFormat,
    *,
    keeps_own: bool = False,
) -> Handle:
    """Start filling `whole` with each rank's `own`, which may be its slice of `whole`.

    A rank's own part is rounded like the rest, so that all have the same values, unless it
    `keeps_own`.
    """
    codec = transport.codec
    records = torch.empty(format.nbytes(len(whole)), dtype=torch.uint8, device=transport.device)
    own_records = records.view(among.size, -1)[among.rank]

    def decode() -> None:
        spans = [(0, len(whole))]
        if keeps_own:
            spans = [(0, among.rank * len(own)), ((among.rank + 1) * len(own), len(whole))]
        for start, stop in spans:
            codec.decode(records_of(records, slice(start, stop), format), whole[start:stop], format)

    def start(links: Links) -> Handle:
        codec.encode(own, own_records, format)
        return Decoding(links.all_gather(records, own_records, among), decode, [records])

    return transport.gather_with(subject, among, start)


def records_of(records: torch.Tensor, span: slice, format: BlockFormat) -> torch.Tensor:
    """Those that hold a span of whole blocks."""
    return records[format.nbytes(span.start) : format.nbytes(span.stop)]


def round_in_place(codec: CodecOp, values: torch.Tensor, format: BlockFormat) -> torch.Tensor:
    """Make the values what a gather would make of them."""
    records = torch.empty(format.nbytes(len(values)), dtype=torch.uint8, device=values.device)
    codec.encode(values, records, format)
    codec.decode(records, values, format)
    return values
