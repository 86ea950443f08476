"""The private torch names that the ops rely on."""

import torch


def has_pending_sign(tensor: torch.Tensor) -> bool:
    """`is_neg() or is_conj()`. Those let go of the GIL, which can abort a daemon thread at exit."""
    keys = torch._C._dispatch_keys(tensor)
    return keys.has(torch._C.DispatchKey.Negative) or keys.has(torch._C.DispatchKey.Conjugate)
