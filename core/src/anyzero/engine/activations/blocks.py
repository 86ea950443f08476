"""`recompute_blocks`: make each block of an unmodified model an activation checkpoint."""

from collections.abc import Callable, Iterator
from functools import update_wrapper
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import version
from anyzero.config.schema import ActivationCheckpointing
from anyzero.engine.activations.region import run_region
from anyzero.errors import ConfigError
from anyzero.parallel.pipeline.layers import LayerSequence
from anyzero.parallel.pipeline.layout.blocks import repeated_blocks

_KEY = "activation_checkpointing.recompute_blocks"
_HAS_OWN_WAY = "supports_gradient_checkpointing"  # every transformers class says yes or no
_ENABLERS = ("activation_checkpointing_enable", "gradient_checkpointing_enable")  # new, and old
_SMALL = 1 << 16  # a norm's kernel updates its statistics without raising their versions


def modules_to_recompute(model: nn.Module, section: ActivationCheckpointing) -> list[nn.Module]:
    """The transformers models inside it, or else its blocks. It changes nothing."""
    if not section.recompute_blocks:
        return []
    if isinstance(model, LayerSequence):
        raise ConfigError(
            f"{_KEY} is not for a PipelineModule. Set pipeline.activation_checkpoint_interval."
        )
    pretrained = [module for module in model.modules() if hasattr(type(module), _HAS_OWN_WAY)]
    if pretrained:
        if able := [module for module in pretrained if getattr(module, _HAS_OWN_WAY)]:
            return able
        raise ConfigError(
            f"{_KEY} is true, but transformers says that {type(pretrained[0]).__name__} cannot "
            "recompute its layers. Switch it off."
        )
    listed = (block for blocks in repeated_blocks(model).values() for block in blocks)
    if found := [module for block in listed for module in _callable_parts(block)]:
        return found
    raise ConfigError(
        f"{_KEY} is true, but the model has no ModuleList or Sequential of blocks. Switch it off, "
        "and call anyzero.checkpointing.checkpoint in the model's forward."
    )


def recompute(modules: list[nn.Module], section: ActivationCheckpointing) -> None:
    """`modules` are from `modules_to_recompute`. Those that already recompute stay as they are."""
    for module in modules:
        if not hasattr(type(module), _HAS_OWN_WAY):
            if not isinstance(vars(module).get("forward"), _RecomputedForward):
                vars(module)["forward"] = _RecomputedForward(module, section.cpu_checkpointing)
        elif not recomputes_by_itself(module):  # its own way knows of its caches
            enable = next(getattr(module, name) for name in _ENABLERS if hasattr(module, name))
            enable({"use_reentrant": False})


def recomputes_by_itself(model: nn.Module) -> bool:
    """Whether transformers' gradient checkpointing is on."""
    return any(vars(module).get("gradient_checkpointing") is True for module in model.modules())


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """A block may itself be only a list, of an attention and a feed-forward, say."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        for child in module.children():
            yield from _callable_parts(child)
    elif not isinstance(module, torch.jit.ScriptModule):
        yield module


class _RecomputedForward:
    """A block's `forward`, which keeps only its inputs and runs again in backward."""

    def __init__(self, block: nn.Module, inputs_on_host: bool) -> None:
        update_wrapper(self, block.forward, updated=())
        self._block, self._forward, self._inputs_on_host = block, block.forward, inputs_on_host
        self._with_buffers = [m for m in block.modules() if list(m.buffers(recurse=False))]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward: Callable[..., Any] = self._forward
        if self._with_buffers and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            forward = _ReplayOnOldBuffers(forward, self._with_buffers)
        return run_region(forward, args, kwargs, self._inputs_on_host)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[nn.Module, str]]:
        """A copy of the block has its own, plain forward."""
        return getattr, (self._block, "forward")


class _ReplayOnOldBuffers:
    """One call of a block, whose replay sees the buffers that the call saw, and updates none.

    A batch norm would otherwise count each batch twice.
    """

    def __init__(self, forward: Callable[..., Any], modules: list[nn.Module]) -> None:
        self._forward, self._modules = forward, modules
        self._old: dict[tuple[nn.Module, str], torch.Tensor] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._old is None:
            return self._first_call(args, kwargs)
        present = {place: getattr(*place) for place in self._old}
        for place, old in self._old.items():
            setattr(*place, old.clone())
        try:
            return self._forward(*args, **kwargs)
        finally:  # torch ends a replay with an exception, as soon as it has what it needs
            for place, buffer in present.items():
                setattr(*place, buffer)

    def _first_call(self, args: Any, kwargs: Any) -> Any:
        before = {
            (module, name): (buffer, version(buffer), buffer.detach().clone())
            for module in self._modules
            for name, buffer in module.named_buffers(recurse=False)
        }
        output = self._forward(*args, **kwargs)
        self._old = {
            place: old
            for place, (buffer, count, old) in before.items()
            if old.numel() <= _SMALL or getattr(*place) is not buffer or version(buffer) != count
        }
        return output
