"""Intel's retired extension for PyTorch, for those who still have it."""

from functools import cache
from importlib import import_module, metadata

import torch

from anyzero.hal.ops import AdamGroup, OperatorAdam


def installed_version() -> str | None:
    try:
        return metadata.version("intel-extension-for-pytorch")
    except metadata.PackageNotFoundError:
        return None


@cache
def load() -> str | None:
    """Import it if that is safe. Returns why it is not in use, or `None` if it is."""
    if (version := installed_version()) is None:
        return "not installed"
    if "+xpu" not in version:
        return f"{version} is not used, because it is not a +xpu build"
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:  # it would end the process
        return f"{version} is not used, because it does not match torch {torch.__version__}"
    try:
        import_module("intel_extension_for_pytorch")
    except (Exception, SystemExit) as error:
        return f"{version} is not used, because importing it raised {error!r}"
    return None


def has_fused_adam() -> bool:
    return load() is None and hasattr(torch.ops.torch_ipex, "adamw_fused_step")


class IpexAdam(OperatorAdam):
    """An Adam op on the fused operator of Intel's extension for PyTorch."""

    def update(
        self,
        master: torch.Tensor,
        gradient: torch.Tensor,
        mean: torch.Tensor,
        square: torch.Tensor,
        step: int,
        group: AdamGroup,
    ) -> None:
        # It writes low-precision weights only from a gradient of their dtype, and ours is fp32.
        no_maximum = no_weights = master.new_empty(0)
        tensors = (master, mean, square, no_maximum, gradient, no_weights)
        settings = (group.beta1, group.beta2, group.lr, group.weight_decay, group.eps)
        amsgrad = False
        torch.ops.torch_ipex.adamw_fused_step(*tensors, amsgrad, float(step), *settings)
