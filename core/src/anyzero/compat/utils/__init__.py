"""Helpers under DeepSpeed's names."""

from anyzero.optim.access import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from anyzero.zero.full_values import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_set_full_fp32_param,
    safe_set_full_grad,
)

__all__ = [
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
]
