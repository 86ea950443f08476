"""The private torch names that the monitors rely on."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import sdpa_backward_flop_count, sdpa_flop_count

_FUSED_ATTENTION = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_fused_attention_overrideable",
)


def uncounted_attention() -> dict[Any, Callable[..., int]]:
    """Formulas, over shapes, for the fused attention operators that torch's counter omits."""
    formulas: dict[Any, Callable[..., int]] = {}
    for name in _FUSED_ATTENTION:
        formulas[getattr(torch.ops.aten, name)] = _forward
        formulas[getattr(torch.ops.aten, f"{name}_backward")] = _backward
    return formulas


def _forward(query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> int:
    return int(sdpa_flop_count(query, *_with_heads_of(query, key, value)))


def _backward(gradient: Any, query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> int:
    return int(sdpa_backward_flop_count(gradient, query, *_with_heads_of(query, key, value)))


def _with_heads_of(query: Any, *shapes: Any) -> list[tuple[int, ...]]:
    """Heads that share keys and values still each multiply by them."""
    return [(*query[:2], *shape[2:]) for shape in shapes]
