"""`torch.compile` for a whole model, in place of DeepSpeed's injected kernels and CUDA graphs."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import update_wrapper
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from anyzero.engine.inference._torch_private import (
    GRAPH_OPTIONS,
    leaves_of,
    running_eagerly_on_errors,
)

_LONGEST_REASON = 300
_PLAIN = (torch.Tensor, bool, int, float, str, type(None))


def why_it_cannot_compile(backend: str, device: str) -> str | None:
    """The error that a trivial function meets, as where there is no C++ compiler or no Triton."""
    try:
        with torch.no_grad():
            torch.compile(_trivial, backend=backend, fullgraph=True)(torch.ones(8, device=device))
    except Exception as error:
        return " ".join(str(error).partition("\n\n")[0].split())[:_LONGEST_REASON]
    return None


def _trivial(values: torch.Tensor) -> torch.Tensor:
    return values * 2 + 1


class CompiledForward:
    """A model's compiled `forward`, which takes the place of its own, so that `generate` uses it.

    The model is compiled whole. Its blocks could not share a graph, since each has its own place
    in the cache of keys and values.
    """

    def __init__(
        self,
        module: nn.Module,
        options: dict[str, Any],
        *,
        is_optional: bool = False,
        replays: bool = False,
    ) -> None:
        """If it `is_optional`, what fails to compile runs eagerly. `replays` captures graphs."""
        self._eager: Callable[..., Any] = module.forward
        self._is_patched: bool = "forward" in vars(module)
        if isinstance(earlier := self._eager, CompiledForward):
            self._eager, self._is_patched = earlier._eager, earlier._is_patched
        update_wrapper(self, self._eager, updated=())  # `generate` reads its signature
        self._module = module
        self._compiled = torch.compile(self._eager, **options)
        self._on_errors = running_eagerly_on_errors if is_optional else nullcontext
        self._replayed: Callable[..., Any] | None = None
        if replays:  # the first shapes are captured, and any others share a graph that is not
            self._replayed = torch.compile(self._eager, options=dict(GRAPH_OPTIONS))

    def install(self) -> None:
        vars(self._module)["forward"] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # as transformers does itself, for a static cache
            return self._eager(*args, **kwargs)
        with self._on_errors():
            if self._replayed is None or not _can_replay(args, kwargs):
                return self._compiled(*args, **kwargs)
            torch.compiler.cudagraph_mark_step_begin()
            return copy.deepcopy(self._replayed(*args, **kwargs))  # the next replay overwrites it

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A copy of the model has its own, uncompiled forward."""
        if self._is_patched:
            return itemgetter(0), ([self._eager],)
        return getattr, (self._module, "forward")


def _can_replay(*arguments: object) -> bool:
    """An object among them, such as a cache, could keep tensors that a replay overwrites."""
    is_plain = all(isinstance(value, _PLAIN) for value in leaves_of(arguments))
    return is_plain and not torch.is_grad_enabled()
