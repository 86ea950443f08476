"""Argument checks. Kernels take raw pointers, so nothing reaches one without passing these."""

from collections.abc import Collection

import torch

from anyzero.hal.ops._torch_private import has_pending_sign

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    *,
    device: torch.device,
    dtypes: Collection[torch.dtype],
    length: int | None = None,
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}.")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not on {tensor.device}.")
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        raise ValueError(f"{name} must be dense and contiguous; call .contiguous() on it.")
    if has_pending_sign(tensor):
        raise ValueError(
            f"{name} is a view whose sign torch has yet to apply; call .clone() on it."
        )
    count = tensor.numel()
    if length is not None and count != length:
        raise ValueError(f"{name} must have {length} elements, not {count}.")
    needed = (tensor.storage_offset() + count) * tensor.element_size()
    if count and tensor.untyped_storage().nbytes() < needed:
        raise ValueError(f"{name} has no memory behind it: its storage was freed.")
    if count and tensor.is_cpu and not tensor.data_ptr():
        raise ValueError(f"{name} has no memory behind it; call .clone() on it.")
