"""What a parameter is while its weights are not gathered: an empty tensor that notices its use."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import nn

from anyzero._torch_private import (
    is_foreign_operator,
    never_compiled,
    unwrapped,
    without_subclass_dispatch,
)
from anyzero.errors import AnyzeroError, warn
from anyzero.zero.owners import owner_of
from anyzero.zero.params.copies import ReadOnlyCopy, make_read_only
from anyzero.zero.params.marks import ZeroParamStatus
from anyzero.zero.params.torch_calls import (
    ABOUT_SHAPE,
    CONVERSIONS,
    INDIFFERENT,
    WANT_NO_VALUES,
    name_of,
    tensors_among,
    written_by,
)

_CURE = "inside `with anyzero.zero.GatheredParameters(parameters, modifier_rank=0):`"
_EMPTY = f"it is empty outside the model's forward, and before initialize. Use it there, or {_CURE}"

_UNREAD = (
    "A sharded parameter was read outside the model's forward, where it is empty, so the result "
    "has none of its values. Read it inside `with anyzero.zero.GatheredParameters(parameters):`, "
    "on every rank, or with anyzero.utils.safe_get_full_fp32_param."
)

DATA: Any = torch.Tensor.data
GRAD: Any = torch.Tensor.grad
"""torch's own descriptors, which bypass the properties of `zero/attributes.py`."""

_set_data = DATA.__set__
_arguments: list[torch.Tensor] = []


def make_placeholder(parameter: nn.Parameter, empty: torch.Tensor) -> None:
    set_values(parameter, empty)
    parameter.__class__ = _placeholder_class(type(parameter))


def set_values(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Make it an ordinary parameter that views `values`."""
    if isinstance(parameter, _Placeholder):
        parameter.__class__ = type(parameter).__bases__[1]
    _set_data(parameter, values)


def forget_gradient_node(parameter: nn.Parameter) -> None:
    """An old graph may keep alive the node that takes its gradient, which expects the old shape."""
    values = DATA.__get__(parameter)
    if values.is_floating_point():  # torch drops that node when the dtype changes
        other = torch.float16 if values.dtype == torch.float32 else torch.float32
        DATA.__set__(parameter, values.new_empty(0, dtype=other))
        DATA.__set__(parameter, values)


def is_placeholder(parameter: torch.Tensor) -> bool:
    return isinstance(parameter, _Placeholder)


def is_in_use(parameter: torch.Tensor) -> bool:
    """Whether it is an argument of the call that others are being gathered for."""
    return any(parameter is argument for argument in _arguments)


def refuse_transformed(module: nn.Module) -> None:
    """Raise if `functional_call` has given the module placeholders that a transform has wrapped."""
    for name, parameter in module.named_parameters():
        if not is_placeholder(parameter) and is_placeholder(unwrapped(parameter)):
            raise AnyzeroError(
                f"torch.func was given {name}, which is sharded, and so empty. To transform a "
                "function of the parameters, take them and call it inside "
                "`with anyzero.zero.GatheredParameters(model.parameters()):`."
            )


def guard_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """A `state_dict` hook. Taking one is harmless, but its placeholders must not reach a file."""
    for name, parameter in module.named_parameters(recurse=False):
        if isinstance(state.get(prefix + name), _PlaceholderData):
            state[prefix + name].__class__ = _PlaceholderState
            vars(state[prefix + name]).update(parameter=parameter, thread=threading.get_ident())
            if getattr(owner_of(parameter), "is_taken_for_whole", False):
                vars(state[prefix + name])["convert"] = partial(
                    _whole_alone, weakref.ref(parameter)
                )


def _whole_alone(parameter: Callable[[], Any]) -> torch.Tensor:
    owner = owner_of(parameter())
    values = owner.values_alone() if owner else None
    return _refuse_saving() if values is None else values


def guard_load_state_dict(module: nn.Module) -> None:
    """Make the module refuse to load into placeholders.

    It is not a hook, which would also stop transformers from loading one gathered module at a time.
    """
    vars(module)["load_state_dict"] = partial(_load_state_dict, module)


def _load_state_dict(
    module: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in state_dict and is_placeholder(parameter) and _source_of(parameter) is None:
            raise AnyzeroError(
                f"{name} is sharded, so nothing was loaded. Call load_state_dict inside "
                "`with anyzero.zero.GatheredParameters(model.parameters(), modifier_rank=0):`, "
                "or use engine.load_module_state_dict."
            )
    return type(module).load_state_dict(module, state_dict, *args, **kwargs)


@cache
def keep_from_compiler() -> None:
    """Using a placeholder then breaks the graph. `zero.Init` is spared importing the compiler."""
    method = vars(_Placeholder)["__torch_function__"].__func__
    _Placeholder.__torch_function__ = classmethod(never_compiled(method))  # type: ignore[method-assign,assignment]


@cache
def _placeholder_class(original: type[nn.Parameter]) -> type[nn.Parameter]:
    return type(original.__name__, (_Placeholder, original), {})


class _Placeholder:
    """What a parameter's class gains while it is empty. It gathers on use, or explains why not."""

    @property
    def ds_status(self) -> ZeroParamStatus:
        return ZeroParamStatus.NOT_AVAILABLE

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in ABOUT_SHAPE and args:
            if (shape := _shape_to_show(args[0], name)) is not None:
                args = (torch.empty(shape, device="meta"), *args[1:])
        elif name not in INDIFFERENT:
            _unshard_if_running([*args, *kwargs.values()])
            if _needs_values(name, args):
                _read([*args, *kwargs.values()])
            _refuse(written_by(name, args, kwargs), f"a write would be lost. Write {_CURE}")
            if is_foreign_operator(func):
                _refuse([*args, *kwargs.values()], _EMPTY)
        with without_subclass_dispatch():
            try:
                result = func(*args, **kwargs)
            except RuntimeError:
                _refuse(args, _EMPTY)
                raise
            if name in CONVERSIONS and (source := _source_of(args[0])) is not None:
                return _put_off(result, source, partial(func, *args, **kwargs))
            if name in ("data", "detach") and isinstance(args[0], _Placeholder):
                return result.as_subclass(_PlaceholderData)
            if isinstance(result, torch.Tensor) and result.grad_fn is not None:
                _refuse(args, _EMPTY)
            is_read = not any(name in names for names in (INDIFFERENT, ABOUT_SHAPE, WANT_NO_VALUES))
            if is_read and any(map(is_placeholder, tensors_among([*args, *kwargs.values()]))):
                warn(_UNREAD)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        _refuse_saving()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _unshard_if_running([self])
        _read([self])
        return _refuse_saving() if isinstance(self, _Placeholder) else copy.deepcopy(self, memo)


class _PlaceholderData(_Placeholder, torch.Tensor):
    """A placeholder's `.data`, which is as little use for writing or saving."""


class _PlaceholderState(_PlaceholderData, torch.Tensor):  # `set_values` leaves it the second
    """A placeholder in a state dict. Pickling it gathers the weights, and any other use raises.

    But any use reads that of a parameter which the script takes for an ordinary one.
    """

    parameter: nn.Parameter
    thread: int
    """The one that took the state dict. Another's gathers would race with this one's training."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        _read([self])
        if not is_placeholder(self):
            return self.__reduce_ex__(protocol)
        owner = owner_of(self.parameter) if self.thread == threading.get_ident() else None
        if owner is None or (values := owner.values_alone()) is None:
            _refuse_saving()
        return values.__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if name_of(func) in ABOUT_SHAPE and args and "convert" in vars(args[0]):
            if owner := owner_of(args[0].parameter):  # as `load_state_dict` asks before it reads
                return func(torch.empty(owner.shape, device="meta"), *args[1:], **(kwargs or {}))
        elif name_of(func) not in (*INDIFFERENT, *ABOUT_SHAPE):
            tensors = list(tensors_among([*args, *(kwargs or {}).values()]))
            entries = [tensor for tensor in tensors if isinstance(tensor, _PlaceholderState)]
            _read(entries)
            if not entries or any(map(is_placeholder, entries)):
                _refuse_saving()
            if any(isinstance(entry, ReadOnlyCopy) for entry in entries):  # so its rules apply
                return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a sharded parameter>"


def _unshard_if_running(values: list[Any]) -> None:
    outer = len(_arguments)
    _arguments.extend(tensors_among(values))
    try:
        for parameter in filter(is_placeholder, _arguments[outer:]):
            if owner := owner_of(parameter):
                owner.unshard_if_running()
    finally:
        del _arguments[outer:]


def _shape_to_show(tensor: torch.Tensor, name: str) -> torch.Size | None:
    """Scripts choose what to decay by `ndim`, and take a `numel` of 0 to mean sharded."""
    source = _source_of(tensor)
    if not (owner := owner_of(tensor if source is None else source)):
        return None
    shown = ("ndim", "dim") if source is None else ("ndim", "dim", "shape", "size")
    return owner.shape if owner.is_running or name in shown else None


# ---- Parameters that the script takes for ordinary ones ------------------------------------------
# Their owner has an `on_read`, which makes them so. A cast or a move only puts that off, since
# libraries apply those to every parameter, and assign the result to its `.data`.


def _source_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """If it is such a placeholder, or a conversion of one, that parameter."""
    if not is_placeholder(tensor):
        return None
    source: torch.Tensor = vars(tensor).get("source", tensor)
    return source if getattr(owner_of(source), "on_read", None) else None


def _put_off(result: Any, source: torch.Tensor, convert: "partial[torch.Tensor]") -> Any:
    if not isinstance(result, torch.Tensor) or result is convert.args[0]:
        return result
    if result.grad_fn is not None:
        _read(convert.args)
        return convert()
    result = result.as_subclass(_PlaceholderData)
    vars(result).update(source=source, convert=convert)
    return result


def _needs_values(name: str, args: Any) -> bool:
    if name == "data=":
        return _source_of(args[1]) is not args[0] and bool(
            is_placeholder(args[1]) or args[1].numel()
        )
    return name not in WANT_NO_VALUES


def _read(values: Iterable[Any]) -> None:
    for tensor in filter(is_placeholder, tensors_among(values)):
        if convert := vars(tensor).get("convert"):
            _read(convert.args)
            if not is_placeholder(converted := convert()):
                vars(tensor).clear()
                device = tensor.device
                set_values(tensor, converted)  # type: ignore[arg-type]
                if convert.func is _whole_alone:
                    make_read_only(tensor, device)
        elif on_read := getattr(owner_of(tensor), "on_read", None):
            on_read()


def _refuse(tensors: Any, consequence: str) -> None:
    """Raise if any of the tensors is still a placeholder."""
    for parameter in filter(is_placeholder, tensors_among([tensors])):
        name = owner.name if (owner := owner_of(parameter)) else "This parameter"
        raise AnyzeroError(f"{name} is sharded, so {consequence}.")


def _refuse_saving() -> NoReturn:
    raise AnyzeroError(
        "A sharded parameter is empty here, so a saved or copied one would have no weights. "
        "Take the copy or the state_dict inside "
        "`with anyzero.zero.GatheredParameters(model.parameters()):`."
    )
