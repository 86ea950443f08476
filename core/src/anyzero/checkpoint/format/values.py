"""Python values as JSON and tensors, so that reading them back runs no code."""

import io
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from anyzero.checkpoint.format.manifest import ITEM_SIZES
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.format.tensor_file import dtype_name, memory_of
from anyzero.errors import CheckpointError
from anyzero.hal.host import env_flag

VARIABLE = "ANYZERO_ALLOW_PICKLE"
OPT_IN = f"pass allow_pickle=True to load_checkpoint, or set {VARIABLE}=1"

_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_KINDS = {container: kind for kind, container in (_SEQUENCES | _MAPPINGS).items()}


class Encoder:
    """A converter of Python values into JSON documents and the tensors that those refer to.

    Tensors and documents are named by their content, so equal ones are stored once.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.pickled: list[str] = []
        """What had to be pickled, in words."""

    def value(self, value: Any, path: str) -> str:
        """The name of a document that holds it."""
        return self._document(self.encode(value, path))

    def entries(self, values: Mapping[str, Any]) -> str:
        """The name of a document whose entries can be decoded one by one."""
        return self._document({name: self.encode(value, name) for name, value in values.items()})

    def encode(self, value: Any, path: str) -> Any:
        try:
            return self._encode(value, path)
        except RecursionError:
            raise CheckpointError(f"{path} contains itself, or is nested too deep.") from None

    def _encode(self, value: Any, path: str) -> Any:
        cls = type(value)
        if value is None or cls in (bool, int, str):
            return value
        if cls is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if cls is list:
            return [self._encode(item, f"{path}[{i}]") for i, item in enumerate(value)]
        if (kind := _KINDS.get(cls)) in _SEQUENCES:
            return {kind: self._encode(list(value), path)}
        if kind in _MAPPINGS:
            pairs = value.items()
            return {kind: [[self._encode(x, f"{path}[{p[0]!r}]") for x in p] for p in pairs]}
        if cls is complex:
            return {"complex": self._encode([value.real, value.imag], path)}
        if cls is bytes:
            return {"bytes": self._store_bytes(value)}
        if cls is torch.device:
            return {"device": str(value)}
        if cls is torch.dtype and dtype_name(value) in ITEM_SIZES:
            return {"dtype": dtype_name(value)}
        if _is_plain_tensor(value):
            if value.dim():
                return {"tensor": self._store(value)}
            return {"scalar": [dtype_name(value.dtype), self._encode(value.item(), path)]}
        if (cls is np.ndarray or isinstance(value, np.generic)) and str(value.dtype) in ITEM_SIZES:
            tensor = self._encode(torch.from_numpy(np.array(value, order="C")), path)
            return {"ndarray" if cls is np.ndarray else "numpy_scalar": tensor}
        return self._pickle(value, f"{path}, of type {cls.__qualname__}")

    def _pickle(self, value: Any, description: str) -> Any:
        try:
            torch.save(value, stream := io.BytesIO())
        except Exception as error:
            raise CheckpointError(f"{description}, cannot be saved: {error}") from error
        self.pickled.append(description)
        return {"pickle": [description, self._store_bytes(stream.getvalue())]}

    def _document(self, encoded: Any) -> str:
        return self._store_bytes(json.dumps(encoded, separators=(",", ":")).encode())

    def _store_bytes(self, data: bytes) -> str:
        return self._store(torch.from_numpy(np.frombuffer(bytearray(data), dtype=np.uint8)))

    def _store(self, tensor: torch.Tensor) -> str:
        tensor = tensor.detach().cpu()
        digest = xxhash.xxh3_128(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(memory_of(tensor))
        name = f"values/{digest.hexdigest()}"
        self.tensors[name] = tensor
        return name


def _is_plain_tensor(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta)
        and dtype_name(value.dtype) in ITEM_SIZES
    )


class Decoder:
    """A converter of a checkpoint's documents back into Python values."""

    def __init__(self, reader: Reader, allow_pickle: bool = False) -> None:
        self._reader = reader
        asked = env_flag(VARIABLE)
        self._allow_pickle = allow_pickle or asked
        self._forms: dict[str, Callable[[Any], Any]] = {
            "float": float,
            "complex": lambda parts: complex(*parts),
            "bytes": self._bytes,
            "device": torch.device,
            "dtype": _dtype,
            "tensor": reader.whole,
            "scalar": lambda pair: torch.tensor(pair[1], dtype=_dtype(pair[0]), device="cpu"),
            "ndarray": lambda tensor: tensor.numpy(),
            "numpy_scalar": lambda tensor: tensor.numpy()[()],
            "pickle": lambda pair: self._unpickle(*pair),
            **_SEQUENCES,
            **{kind: lambda pairs, cls=cls: cls(dict(pairs)) for kind, cls in _MAPPINGS.items()},
        }

    def document(self, name: str) -> Any:
        return json.loads(self._bytes(name))

    def value(self, name: str) -> Any:
        """What a document encodes."""
        return self.decode(self.document(name))

    def decode(self, encoded: Any) -> Any:
        if isinstance(encoded, list):
            return [self.decode(item) for item in encoded]
        if isinstance(encoded, dict):
            ((kind, content),) = encoded.items()
            return self._forms[kind](self.decode(content))
        return encoded

    def _bytes(self, name: str) -> bytes:
        return bytes(memory_of(self._reader.whole(name)))

    def _unpickle(self, description: str, name: str) -> Any:
        if not self._allow_pickle:
            raise CheckpointError(
                f"{self._reader.folder} holds {description}, as a pickle, and loading a pickle can "
                f"run any code. If you trust this checkpoint, {OPT_IN}."
            )
        return torch.load(io.BytesIO(self._bytes(name)), map_location="cpu", weights_only=False)


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = {known: getattr(torch, known) for known in ITEM_SIZES}[name]
    return dtype
