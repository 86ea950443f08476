"""Every private torch name that checkpoints rely on."""

from torch import nn
from torch.nn.modules.module import _WrappedHook

INNER_SCHEDULERS = "_schedulers"
"""Where the state of a `SequentialLR` or a `ChainedScheduler` has those of its parts."""


def has_own_loading(module: nn.Module) -> bool:
    """Whether it may adapt to what it loads. The overrides in `torch.nn` only handle old names."""
    home = getattr(module._load_from_state_dict, "__module__", None) or ""
    hooks = map(_unwrapped, module._load_state_dict_pre_hooks.values())
    has_hooks = any(getattr(hook, "adapts_to_shapes", True) for hook in hooks)
    return has_hooks or not home.startswith("torch.nn.")


def remove_state_dict_hooks(module: nn.Module, kinds: tuple[type, ...]) -> None:
    """Those of these classes, which run after `state_dict` or before `load_state_dict`."""
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(_unwrapped(hook), kinds)]:
            del hooks[key]


def _unwrapped(hook: object) -> object:
    return hook.hook if isinstance(hook, _WrappedHook) else hook
