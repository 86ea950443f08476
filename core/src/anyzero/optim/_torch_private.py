"""The private torch names that the step relies on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "Operator",
    "TorchDispatchMode",
    "describe",
    "norm_of_each",
    "step_hooks",
    "tensors_in",
    "without_compiler",
]


class Operator(NamedTuple):
    """What torch declares about one of its operators."""

    namespace: str
    name: str
    arguments: list[str]
    written: list[str]
    """The arguments that it changes in place."""
    is_pointwise: bool
    is_view: bool

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arguments, args, strict=False), **kwargs)


def describe(func: Any) -> Operator:
    schema = func._schema
    namespace, name = schema.name.split("::")
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    is_pointwise = torch.Tag.pointwise in func.tags
    if namespace == "aten" and not is_pointwise:
        # torch tags neither its operators on lists nor all of those that work in place.
        plain = getattr(torch.ops.aten, name.removeprefix("_foreach_").rstrip("_"), None)
        tags = [getattr(plain, form).tags for form in plain.overloads()] if plain else []
        is_variant = name.startswith("_foreach_") or name.endswith("_")
        is_pointwise = is_variant and any(torch.Tag.pointwise in each for each in tags)
        is_pointwise &= name not in ("_foreach_max", "_foreach_min")
    arguments = [argument.name for argument in schema.arguments]
    return Operator(namespace, name, arguments, written, is_pointwise, func.is_view)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from tensors_in(member)


def without_compiler() -> AbstractContextManager[Any]:
    """Functions under `torch.compile` run as they are written, where torch can do that."""
    set_stance = getattr(torch.compiler, "set_stance", None)
    return set_stance("force_eager") if set_stance else nullcontext()


def norm_of_each(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """In fp32, and in a few launches however many they are."""
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float32))


def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    """Those that run before and after its step, the global ones included."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    every = _global_optimizer_pre_hooks, *own, _global_optimizer_post_hooks
    return [hook for hooks in every for hook in hooks.values()]
