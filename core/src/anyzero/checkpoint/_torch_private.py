"""Every private torch name that checkpoints rely on."""

from torch import nn

INNER_SCHEDULERS = "_schedulers"
"""Where the state of a `SequentialLR` or a `ChainedScheduler` has those of its parts."""


def has_own_loading(module: nn.Module) -> bool:
    """Whether it may adapt to what it loads. The overrides in `torch.nn` only handle old names."""
    home = getattr(module._load_from_state_dict, "__module__", None) or ""
    return bool(module._load_state_dict_pre_hooks) or not home.startswith("torch.nn.")
