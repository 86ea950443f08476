"""Fill state that is kept encoded from a stored tensor, which may be encoded or not."""

import torch

from anyzero.checkpoint.format.boxes import Runs
from anyzero.checkpoint.format.reader import Reader
from anyzero.zero.params.local_slice import LocalSlice


def fill_encoded(local: LocalSlice, reader: Reader, tensor: str, box: Runs | None) -> None:
    """Records of the same blocks are copied as they are. Anything else is rounded, once."""
    assert local.format is not None
    if reader.format(tensor) == local.format and reader.has_box(tensor, box):
        records = local.records()
        for start, chunk in reader.records(tensor, records.span, box):
            records.write(start, chunk)
        return
    # A stored chunk may end anywhere, so what is left of its last block waits for the next.
    start, waiting = local.span.start, torch.empty(0, dtype=reader.dtype(tensor), device="cpu")
    for _, chunk in reader.chunks(tensor, local.span, box):
        values = torch.cat([waiting, chunk])
        length = len(values) - len(values) % local.format.block_size
        local.write(start, values[:length])
        start, waiting = start + length, values[length:]
    local.write(start, waiting)
