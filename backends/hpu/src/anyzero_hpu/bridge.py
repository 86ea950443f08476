"""What the Gaudi bridge keeps outside `torch.hpu`."""

from importlib import import_module


def is_lazy() -> bool:
    """Not PT_HPU_LAZY_MODE, which is read only once, and whose default differs by release."""
    return bool(import_module("habana_frameworks.torch.utils.internal").is_lazy())


def mark_step() -> None:
    import_module("habana_frameworks.torch.core").mark_step()
