"""Let a checkpoint's inputs wait in host memory until backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from anyzero._torch_private import version
from anyzero.errors import AnyzeroError
from anyzero.hal.accelerator import Accelerator

_Fetch = Callable[[], torch.Tensor]


@contextmanager
def inputs_on_host(accelerator: Accelerator) -> Iterator[None]:
    """Copy one checkpoint's inputs to the host, on a side stream, while its function runs."""
    side = _side_stream(accelerator, accelerator.current_device())
    originals: list[_Fetch] = []

    def pack(tensor: torch.Tensor) -> _Fetch:
        if not (accelerator.on_accelerator(tensor) and _is_activation(tensor)):
            return _unchanged(tensor)
        originals.append(_unchanged(tensor))
        return _download(tensor, accelerator, side)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda fetch: fetch()):
            yield
        for require_unchanged in originals:  # the body may have written to one during its copy
            require_unchanged()
    finally:
        # Compute may reuse the inputs' memory only once the copies are done.
        accelerator.current_stream().wait_stream(side)
        originals.clear()


@cache
def _side_stream(accelerator: Accelerator, device_index: int) -> Any:
    return accelerator.Stream()


def _is_activation(tensor: torch.Tensor) -> bool:
    """Weights and masks stay on the device whatever we do, so copying them would free nothing."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_plain and not tensor.is_nested and not tensor.is_leaf and tensor.numel() > 0


def _unchanged(tensor: torch.Tensor) -> _Fetch:
    """A function that returns the tensor, or raises if it has been changed in place since now.

    torch makes this check itself only for tensors that are saved without hooks.
    """
    saved_version = version(tensor)

    def fetch() -> torch.Tensor:
        if version(tensor) != saved_version:
            raise AnyzeroError(
                f"A checkpoint's input of shape {tuple(tensor.shape)} was changed in place, "
                "so the checkpoint cannot be recomputed. Change a clone of it."
            )
        return tensor

    return fetch


def _download(tensor: torch.Tensor, accelerator: Accelerator, side: Any) -> _Fetch:
    # Strides choose among kernels, so the replay must get the same ones: copy all that they span.
    shape, strides, device = tensor.shape, tensor.stride(), tensor.device
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    host = accelerator.allocate_pinned([span], tensor.dtype)
    is_pinned = accelerator.has_pinned_memory()  # pageable memory could be freed during a copy
    side.wait_stream(accelerator.current_stream())
    with accelerator.stream(side):
        host.copy_(tensor.detach().as_strided([span], [1]), non_blocking=is_pinned)

    def upload() -> torch.Tensor:
        accelerator.current_stream().wait_stream(side)  # the body itself may call backward
        return host.to(device, non_blocking=is_pinned).as_strided(shape, strides)

    return upload
