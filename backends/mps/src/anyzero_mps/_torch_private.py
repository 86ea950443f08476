"""The package's private torch calls."""

from typing import Any

import torch


def default_generator(mps: Any) -> torch.Generator:
    generator: torch.Generator = mps._get_default_mps_generator()
    return generator


def can_swap_memory() -> bool:
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: Any, second: torch.UntypedStorage) -> None:
    """Exchange the memory of two storages, of which one is empty."""
    first._swap_data_ptr_(second)
