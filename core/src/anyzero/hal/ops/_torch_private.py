"""The private torch names that the ops rely on."""

from collections.abc import Sequence
from typing import Any

import torch


def has_pending_sign(tensor: torch.Tensor) -> bool:
    """`is_neg() or is_conj()`. Those let go of the GIL, which can abort a daemon thread at exit."""
    keys = torch._C._dispatch_keys(tensor)
    return keys.has(torch._C.DispatchKey.Negative) or keys.has(torch._C.DispatchKey.Conjugate)


def fused_adam(
    tensors: Sequence[torch.Tensor], step: torch.Tensor, *, decoupled: bool, **settings: Any
) -> None:
    """One launch on weights, gradient, mean and square. The public function adds two more."""
    operator = torch._fused_adamw_ if decoupled else torch._fused_adam_
    weights, gradient, mean, square = ([tensor] for tensor in tensors)
    operator(weights, gradient, mean, square, [], [step], amsgrad=False, maximize=False, **settings)
