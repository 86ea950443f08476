"""Turn any value into bytes and the tensors that it holds, and back."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from anyzero.parallel.pipeline.stage import Tensors


def dump(value: Any, refer_to: Callable[[Any], Any]) -> bytes:
    """Pickle it. Where `refer_to` gives a reference for an object, that is stored instead."""
    file = io.BytesIO()
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.refer_to = refer_to
    pickler.dump(value)
    return file.getvalue()


def load(dumped: bytes, look_up: Callable[[Any], Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(dumped))
    unpickler.look_up = look_up
    return unpickler.load()


def pack(value: Any) -> Tensors:
    """What a stage sends for it: its structure, as bytes in host memory, and then its tensors."""
    tensors: list[torch.Tensor] = []

    def refer_to(item: Any) -> int | None:
        if not isinstance(item, torch.Tensor):
            return None
        tensors.append(item)
        return len(tensors)

    return [torch.frombuffer(bytearray(dump(value, refer_to)), dtype=torch.uint8), *tensors]


def unpack(received: Tensors) -> Any:
    assert received[0] is not None
    return load(received[0].cpu().numpy().tobytes(), received.__getitem__)


class _Pickler(pickle.Pickler):
    refer_to: Callable[[Any], Any]

    def persistent_id(self, item: Any) -> Any:
        return self.refer_to(item)


class _Unpickler(pickle.Unpickler):
    look_up: Callable[[Any], Any]

    def persistent_load(self, reference: Any) -> Any:
        return self.look_up(reference)
