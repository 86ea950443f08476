"""What a parameter is while its weights are not gathered: an empty tensor that notices its use."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NoReturn

import torch
from torch import nn

from anyzero._torch_private import without_subclass_dispatch
from anyzero.errors import AnyzeroError
from anyzero.zero.registry import placement_of

# These give the same answer, or have the same effect, whether or not the weights are there.
_INDIFFERENT = frozenset(
    "dtype device layout grad grad_fn requires_grad requires_grad_ is_leaf is_floating_point "
    "is_complex is_cpu is_meta is_nested is_quantized is_sparse element_size get_device "
    "new_empty new_full new_ones new_tensor new_zeros register_hook "
    "register_post_accumulate_grad_hook __hash__ _base _version".split()
)
_WRITING_OPERATORS = frozenset(
    f"__{name}__" for name in "setitem iadd isub imul idiv itruediv ifloordiv imod ipow".split()
)


def hide(parameter: nn.Parameter, empty: torch.Tensor) -> None:
    if not isinstance(parameter, _Hidden):
        parameter.data = empty
        parameter.__class__ = _hidden_class(type(parameter))


def show(parameter: nn.Parameter, values: torch.Tensor) -> None:
    if isinstance(parameter, _Hidden):
        parameter.__class__ = type(parameter).__bases__[1]
    parameter.data = values


@cache
def _hidden_class(original: type[nn.Parameter]) -> type[nn.Parameter]:
    return type(original.__name__, (_Hidden, original), {})


class _Hidden:
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_setter = name == "__set__"
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name not in _INDIFFERENT:
            for parameter in _hidden_among([*args, *kwargs.values()]):
                if placement := placement_of(parameter):
                    placement.model.gather_if_running(placement.flat)
            if is_setter and name == "data" and args[1].numel():
                _refuse_if_hidden(args[0])
            _refuse_if_hidden(_written_by(name, args, kwargs))
        with without_subclass_dispatch():
            result = func(*args, **kwargs)
            if name in ("data", "detach") and not is_setter and isinstance(args[0], _Hidden):
                return result.as_subclass(_HiddenData)
            return result

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise AnyzeroError(
            "A sharded parameter is empty here, so a saved or copied one would have no weights. "
            "Take the copy or the state_dict inside "
            "`with anyzero.zero.GatheredParameters(model.parameters()):`."
        )

    __deepcopy__ = __reduce_ex__


class _HiddenData(_Hidden, torch.Tensor):
    """A hidden parameter's `.data`, which is as little use for writing or saving."""


def _written_by(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if in_place:
        return args[0] if args else kwargs.get("tensor")  # how torch.nn.init passes it
    return kwargs.get("out")


def _hidden_among(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, _Hidden):
            yield value  # type: ignore[misc]
        elif isinstance(value, list | tuple):
            yield from _hidden_among(value)


def _refuse_if_hidden(written: Any) -> None:
    for parameter in _hidden_among([written]):
        placement = placement_of(parameter)
        raise AnyzeroError(
            f"{placement.segment.name if placement else 'This parameter'} is sharded, so a write "
            "to it here would be lost. Write inside "
            "`with anyzero.zero.GatheredParameters(parameters, modifier_rank=0):`."
        )
