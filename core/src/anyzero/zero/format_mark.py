"""The mark of a weight that is to be kept encoded, by whatever owns it and under any config."""

import torch

from anyzero.hal.ops.codec import BlockFormat

_MARK = "_block_format"


def mark_format(parameter: torch.Tensor, format: BlockFormat) -> None:
    vars(parameter)[_MARK] = format


def marked_format(parameter: torch.Tensor) -> BlockFormat | None:
    return vars(parameter).get(_MARK)
