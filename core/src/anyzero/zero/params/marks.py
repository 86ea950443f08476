"""The attributes by which scripts and libraries know DeepSpeed's stage-3 parameters."""

import itertools
from dataclasses import dataclass
from enum import Enum
from typing import NoReturn

import torch


class ZeroParamStatus(Enum):
    """A parameter's `ds_status`: whether its weights are whole on this rank."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


@dataclass(frozen=True)
class Share:
    """A parameter's `ds_tensor`. It has only a size, since flats are sharded and parameters not."""

    ds_numel: int

    def numel(self) -> int:
        return self.ds_numel

    @property
    def shape(self) -> torch.Size:
        """That of the values which the `safe_get_local` and `safe_set_local` calls give and take."""
        return torch.Size([self.ds_numel])

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"ds_tensor has only a size, and no {name}. Read or write the parameter inside "
            "zero.GatheredParameters, or with the safe_get and safe_set calls of anyzero.utils."
        )


_MARKS = (
    "ds_id ds_numel ds_shape ds_status ds_persist ds_tensor ds_active_sub_modules partition_numel"
).split()
_ids = itertools.count()


def mark(parameter: torch.Tensor, shape: torch.Size, ranks: int, resident: bool = False) -> None:
    share = Share(-(-shape.numel() // ranks))
    vars(parameter).setdefault("ds_id", next(_ids))
    vars(parameter).update(
        ds_numel=shape.numel(),
        ds_shape=shape,
        ds_status=ZeroParamStatus.AVAILABLE,  # a placeholder's class overrides it
        ds_persist=resident,
        ds_active_sub_modules=set(),
        ds_tensor=share,
        partition_numel=share.numel,
    )


def unmark(parameter: torch.Tensor) -> None:
    for name in _MARKS:
        vars(parameter).pop(name, None)
