"""What autograd knows of a loss, and has no public name for."""

import torch

_MEAN = 1


def terms_of_cross_entropy(loss: torch.Tensor) -> int | None:
    """How many terms it is the mean of, if it comes straight from `cross_entropy`."""
    node = loss.grad_fn
    if getattr(node, "_saved_reduction", None) != _MEAN or not hasattr(node, "_saved_total_weight"):
        return None
    has_class_weights = getattr(node, "_saved_weight", None) is not None
    return None if has_class_weights else round(float(node._saved_total_weight))  # type: ignore[union-attr]
