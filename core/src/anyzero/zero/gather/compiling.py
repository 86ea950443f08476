"""Compile a model block by block, so that gathering and reducing happen between the graphs."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from anyzero.zero.plan.policy import Policy
from anyzero.zero.plan.units import blocks_of


def compile_blocks(module: nn.Module, policy: Policy, **options: Any) -> None:
    """Compile in place, with `torch.compile`'s options. Blocks of one kind share one graph."""
    for block in blocks_of(module, policy):
        compile_block(block, options)


def compile_block(block: nn.Module, options: dict[str, Any]) -> None:
    is_one_operator = type(block).__module__.startswith("torch.") and not [*block.children()]
    if not (is_one_operator or isinstance(block, torch.jit.ScriptModule)):
        vars(block)["forward"] = _CompiledForward(block, options)


class _CompiledForward:
    """A block's compiled `forward`.

    `Module.compile` would pass over torch's own blocks, and would compile the user's hooks.
    """

    def __init__(self, block: nn.Module, options: dict[str, Any]) -> None:
        update_wrapper(self, block.forward, updated=())
        self._block = block
        if "forward" in vars(block):
            self._compiled = torch.compile(block.forward, **options)
        else:  # unbound, or older torch would compile each of its own blocks apart
            self._compiled = partial(torch.compile(type(block).forward, **options), block)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[nn.Module, str]]:
        """A copy of the block has its own, uncompiled forward."""
        return getattr, (self._block, "forward")
