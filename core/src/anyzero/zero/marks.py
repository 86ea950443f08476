"""The attributes by which scripts and libraries know DeepSpeed's stage-3 parameters."""

import itertools
from enum import Enum
from functools import partial

import torch


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


_MARKS = "ds_id ds_numel ds_shape ds_status ds_active_sub_modules partition_numel".split()
_ids = itertools.count()


def mark(parameter: torch.Tensor, shape: torch.Size, ranks: int) -> None:
    vars(parameter).setdefault("ds_id", next(_ids))
    vars(parameter).update(
        ds_numel=shape.numel(),
        ds_shape=shape,
        ds_status=ZeroParamStatus.AVAILABLE,  # a placeholder's class overrides it
        ds_active_sub_modules=set(),
        partition_numel=partial(int, -(-shape.numel() // ranks)),
    )


def unmark(parameter: torch.Tensor) -> None:
    for name in _MARKS:
        vars(parameter).pop(name, None)
