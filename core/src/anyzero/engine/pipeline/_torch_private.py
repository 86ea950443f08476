"""The private torch names that the pipeline's runtime relies on."""

import torch

GROUPED_PRODUCTS = [torch._grouped_mm] if hasattr(torch, "_grouped_mm") else []
"""The product of stacked experts, which older releases lack."""


def count_gradient_hooks(parameter: torch.Tensor) -> int:
    """Those that see its gradient, before or after that is accumulated."""
    return len(parameter._backward_hooks or ()) + len(parameter._post_accumulate_grad_hooks or ())


def may_hook_saved_tensors() -> bool:
    """Whether autograd hands what it saves to a hook, as in a checkpoint. Older torch can't say."""
    innermost = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return innermost is None or innermost(True) is not None


def parameter_slots(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    """Its own parameters. To write here calls no registration hook."""
    return module._parameters
