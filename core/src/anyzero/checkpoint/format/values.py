"""Python values as JSON and tensors, so that reading them back runs no code."""

import io
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xxhash

from anyzero.checkpoint.format.bounded_json import finite_number
from anyzero.checkpoint.format.manifest import ITEM_SIZES, damaged
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.format.tensor_file import dtype_name, memory_of
from anyzero.errors import CheckpointError
from anyzero.hal.host import env_flag
from anyzero.zero.params.copies import WeightCopy
from anyzero.zero.params.placeholder import is_placeholder

VARIABLE = "ANYZERO_ALLOW_PICKLE"
OPT_IN = f"pass allow_pickle=True to load_checkpoint, or set {VARIABLE}=1"
MAX_DEPTH = 200
"""How deep a saved value's containers may nest. Reading it back then has stack to spare."""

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
        return self.document(self.encode(value, path))

    def entries(self, values: Mapping[str, Any]) -> str:
        """The name of a document whose entries can be decoded one by one."""
        return self.document({name: self.encode(value, name) for name, value in values.items()})

    def document(self, encoded: Any) -> str:
        """The name of one that holds what has been encoded already."""
        return self._store_bytes(json.dumps(encoded, separators=(",", ":")).encode())

    def encode(self, value: Any, path: str) -> Any:
        try:
            return self._encode(value, path)
        except RecursionError:
            raise CheckpointError(
                f"{path} contains itself, or is nested more than {MAX_DEPTH} deep."
            ) from None

    def _encode(self, value: Any, path: str, depth: int = 0) -> Any:
        cls = type(value)
        if isinstance(value, dict) and hasattr(
            cls, "for_saving"
        ):  # a view of the optimizer's state
            return self._encode(cls.for_saving(value), path, depth)
        if value is None or cls in (bool, int, str):
            return value
        if cls is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if depth > MAX_DEPTH:
            raise RecursionError
        if cls is list:
            return [self._encode(item, f"{path}[{i}]", depth + 1) for i, item in enumerate(value)]
        if (kind := _KINDS.get(cls)) in _SEQUENCES:
            return {kind: self._encode(list(value), path, depth)}
        if kind in _MAPPINGS:
            pairs = ((f"{path}[{key!r}]", (key, item)) for key, item in value.items())
            return {kind: [[self._encode(x, at, depth + 1) for x in pair] for at, pair in pairs]}
        if cls is complex:
            return {"complex": self._encode([value.real, value.imag], path)}
        if cls is bytes:
            return {"bytes": self._store_bytes(value)}
        if cls is torch.device:
            return {"device": str(value)}
        if cls is torch.dtype and dtype_name(value) in ITEM_SIZES:
            return {"dtype": dtype_name(value)}
        if is_placeholder(value):
            raise CheckpointError(
                f"{path} is a sharded parameter, which is empty here. The checkpoint has the "
                "model's weights already. To save a copy too, take it inside GatheredParameters."
            )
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
        (type(value) in (torch.Tensor, torch.nn.Parameter) or isinstance(value, WeightCopy))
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

    def entries(self, name: str) -> dict[str, Any]:
        """The values, still encoded, of a document that `Encoder.entries` made."""
        with self._refusing_malformed():
            return {**self._document(name)}

    def value(self, name: str) -> Any:
        """What a document encodes."""
        with self._refusing_malformed():
            return self._decode(self._document(name))

    def decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, list | dict):
            return encoded
        with self._refusing_malformed():
            return self._decode(encoded)

    def _decode(self, encoded: Any) -> Any:
        if isinstance(encoded, list):
            return list(map(self._decode, encoded))
        if isinstance(encoded, dict):
            ((kind, content),) = encoded.items()
            return self._forms[kind](self._decode(content))
        return encoded

    def _document(self, name: str) -> Any:
        may_go_on = True

        def check(found: dict[str, Any]) -> dict[str, Any]:
            """Stop early: only the outermost object, which ends last, may be no value's form."""
            nonlocal may_go_on
            if not may_go_on:
                raise ValueError("an object is not one of the format's values")
            may_go_on = len(found) == 1 and next(iter(found)) in self._forms
            return found

        numbers: Any = {"parse_float": finite_number, "parse_constant": finite_number}
        return json.loads(self._bytes(name), object_hook=check, **numbers)

    @contextmanager
    def _refusing_malformed(self) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, OSError, MemoryError):
            raise
        except Exception as error:  # each form's maker has its own errors for wrong content
            cause = f"a stored value is malformed ({type(error).__name__}: {error})"
            raise damaged(self._reader.folder, cause) from error

    def _bytes(self, name: str) -> bytes:
        return bytes(memory_of(self._reader.whole(name)))

    def _unpickle(self, description: str, name: str) -> Any:
        if not self._allow_pickle:
            raise CheckpointError(
                f"{self._reader.folder} holds {description[:500]}, as a pickle, and loading a "
                f"pickle can run any code. If you trust this checkpoint, {OPT_IN}."
            )
        stream = io.BytesIO(self._bytes(name))
        try:
            return torch.load(stream, map_location="cpu", weights_only=False)
        except Exception as error:  # such as a class that has moved, which is no damage
            raise CheckpointError(f"{description[:500]}, cannot be loaded: {error!r}") from error


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = {known: getattr(torch, known) for known in ITEM_SIZES}[name]
    return dtype
