"""Read a file that `torch.save` wrote, without importing or calling anything that it names."""

import pickle
import sys
import warnings
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anyzero.checkpoint.deepspeed import pickle_limits
from anyzero.checkpoint.format.manifest import ITEM_SIZES
from anyzero.checkpoint.progress import Progress
from anyzero.errors import CheckpointError, warn

_MOST_EXPANDED_BYTES = 16 << 20


class Foreign:
    """A stand-in for an object of any class, which keeps only the data that would have made it."""

    origin = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Foreign":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __call__(self, *_: Any) -> "Foreign":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *_: Any) -> None:
        """Pickle fills a container's subclass through these methods."""

    __setitem__ = append = extend = add = _ignore


def _tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> torch.Tensor:
    """`rest` has a dtype if it is one that came after typed storages."""
    dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
    values = torch.empty(0, dtype=torch.uint8).set_(storage.untyped()).view(dtype)
    values = values.as_strided(shape, strides, offset)
    if values.nbytes > max(storage.untyped().nbytes(), _MOST_EXPANDED_BYTES):
        raise ValueError(f"a tensor of shape {list(shape)} is far larger than its data")
    return values


def _numpy_scalar(dtype: Foreign, data: bytes) -> Any:
    return np.frombuffer(data, dtype.arguments[0])[0]  # which refuses arrays of objects


_MAKERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda make, _, arguments, __: make(*arguments),
}


class Unpickler(pickle.Unpickler):
    """An unpickler that builds only tensors and plain containers, and `Foreign` for the rest.

    `torch.load` looks for this name in the module that it is given.
    """

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if module == "torch" and name in ITEM_SIZES:
            return getattr(torch, name)
        if make := _MAKERS.get(origin):
            # A wrapper, because a pickle can set attributes on what it gets.
            return lambda *arguments: make(*arguments)
        return type("Foreign", (Foreign,), {"origin": origin})


def load(path: Path, progress: Progress) -> dict[str, Any]:
    """Its tensors are mapped, and so take no memory until they are read."""
    try:
        allowance = 0
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
                raise ValueError("it was compressed after it was saved, or its parts overlap")
            for member in archive.infolist():
                if member.filename.lower().endswith("constants.pkl"):
                    raise ValueError("it is a TorchScript program")  # which torch would run
                if member.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it was compressed after it was saved")
                with archive.open(member) as stream:  # reading checks its CRC
                    while member.CRC and (data := stream.read(1 << 20)):
                        progress.advance(len(data))
                if member.filename.lower().endswith("data.pkl"):
                    allowance += pickle_limits.check_program(archive.read(member))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")
            state = torch.load(path, "cpu", sys.modules[__name__], weights_only=False, mmap=True)
        pickle_limits.check_result(state, allowance)
        return dict(state)
    except Exception as error:
        cause = str(error)[:400]
        raise CheckpointError(f"{path} is damaged, or is not DeepSpeed's: {cause}") from error


def foreign_in(value: Any) -> str | None:
    """The class of something in it that could not be rebuilt."""
    if isinstance(value, Foreign) or (isinstance(value, type) and issubclass(value, Foreign)):
        return value.origin
    if isinstance(value, dict | list | tuple | set | frozenset):
        members = value.items() if isinstance(value, dict) else value
        return next(filter(None, map(foreign_in, members)), None)
    return "a function" if callable(value) else None


def rebuilt(values: dict[str, Any], path: str) -> dict[str, Any]:
    """The entries that could be unpickled without running code. It warns of the others."""
    kept = {}
    for key, value in values.items():
        if origin := foreign_in([key, value]):
            warn(f"{path}[{key!r}] is left out: it holds {origin}, which only code could rebuild.")
        else:
            kept[key] = value
    return kept
