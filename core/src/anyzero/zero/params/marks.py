"""The attributes by which scripts and libraries know DeepSpeed's stage-3 parameters."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NoReturn

import torch

from anyzero.errors import AnyzeroError
from anyzero.zero.owners import ParamOwner, owner_of

_NO_VALUES = (
    "It tells only the size and the place of this rank's share. Read or write the parameter inside "
    "zero.GatheredParameters, or with the safe_get and safe_set calls of anyzero.utils."
)


class ZeroParamStatus(Enum):
    """A parameter's `ds_status`: whether its weights are whole on this rank."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


@dataclass(eq=False)
class ShareData:
    """A `ds_tensor.data`. It has no values, but can be sent to a device and assigned back."""

    share: "Share"
    empty: torch.Tensor
    """It has the device and the dtype."""

    @property
    def device(self) -> torch.device:
        return self.empty.device

    @property
    def dtype(self) -> torch.dtype:
        return self.empty.dtype

    def to(self, *args: Any, **kwargs: Any) -> "ShareData":
        return ShareData(self.share, self.empty.to(*args, **kwargs))

    def cpu(self) -> "ShareData":
        return self.to("cpu")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"ds_tensor.data has no {name}. {_NO_VALUES}")

    def __reduce__(self) -> NoReturn:
        raise AnyzeroError(f"ds_tensor.data cannot be saved or copied. {_NO_VALUES}")


@dataclass(unsafe_hash=True)
class Share:
    """A parameter's `ds_tensor`. It has no values, since flats are sharded and parameters not."""

    ds_numel: int
    parameter: Callable[[], torch.Tensor | None] = field(default=type(None), compare=False)
    """A weak reference. A copy has none."""

    def numel(self) -> int:
        return self.ds_numel

    nelement = numel

    @property
    def shape(self) -> torch.Size:
        """That of the values of the `safe_get_local` and `safe_set_local` calls."""
        return torch.Size([self.ds_numel])

    @property
    def dtype(self) -> torch.dtype:
        return self._find()[0].dtype

    def element_size(self) -> int:
        return self.dtype.itemsize

    @property
    def device(self) -> torch.device:
        return self._find()[1].shard_device

    @property
    def data(self) -> ShareData:
        return ShareData(self, torch.empty(0, dtype=self.dtype, device=self.device))

    @data.setter
    def data(self, moved: object) -> None:
        owner = self._find()[1]
        if not isinstance(moved, ShareData) or moved.share is not self or moved.dtype != self.dtype:
            raise AnyzeroError(
                f"The ds_tensor.data of {owner.name} can be given only itself on another device, "
                f"as by `ds_tensor.data.to('cpu')`. {_NO_VALUES}"
            )
        if moved.device.type != "cpu" and moved.device != owner.transport.device:
            raise AnyzeroError(
                f"{owner.name} can move between host memory and {owner.transport.device}, which "
                f"is this rank's device, but not to {moved.device}."
            )
        owner.move_shard(moved.device)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"ds_tensor has no {name}. {_NO_VALUES}")

    def __reduce__(self) -> tuple[type["Share"], tuple[int]]:
        return Share, (self.ds_numel,)

    def _find(self) -> tuple[torch.Tensor, ParamOwner]:
        if (parameter := self.parameter()) is None or not (owner := owner_of(parameter)):
            raise AnyzeroError("This ds_tensor is a copy, or its parameter is no longer sharded.")
        return parameter, owner


_MARKS = (
    "ds_id ds_numel ds_shape ds_status ds_persist ds_tensor ds_active_sub_modules partition_numel"
).split()
_ids = itertools.count()


def mark(parameter: torch.Tensor, shape: torch.Size, ranks: int, resident: bool = False) -> None:
    share = Share(-(-shape.numel() // ranks), weakref.ref(parameter))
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
