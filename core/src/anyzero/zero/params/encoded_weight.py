"""A weight that keeps its own records, for a model that no engine has.

It shows the shape and the dtype of its values, and each function that is given it gets them
decoded. So any layer can use it, and a tied one stays tied. Its own memory is a single NaN.
What would share its memory, as `.data` or a slice does, is a decoded copy that passes writes on.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from anyzero._torch_private import map_tensors, never_compiled, without_subclass_dispatch
from anyzero.errors import AnyzeroError
from anyzero.hal.ops.checks import FLOATS
from anyzero.hal.ops.codec import BlockFormat
from anyzero.zero.format_mark import mark_format
from anyzero.zero.offload.arrays import EncodedArray
from anyzero.zero.params.copies import WeightCopy, is_plain_view, protect_array
from anyzero.zero.params.encoded_layers import Product, look_up
from anyzero.zero.params.lost_change import warn_if_mostly_lost
from anyzero.zero.params.placeholder import DATA
from anyzero.zero.params.torch_calls import changed_by, name_of, needs_no_values
from anyzero.zero.records import encode

_ARRAY, _COPY = "_encoded_array", "_decoded_copy"
_CHANGING = frozenset("add_ sub_ addmm_ __iadd__ __isub__".split())
"""How adapters are merged."""
_RESHAPING = frozenset(
    "t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_ resize_as_ as_strided_ "
    "set_".split()
)


def encode_in_place(parameter: torch.Tensor, format: BlockFormat) -> None:
    """Round the parameter to the format, and freeze it. It stays the same object."""
    values = parameter.detach()
    _hold(parameter, EncodedArray(encode(values, format), format, values.dtype), values.shape)


def array_of(parameter: torch.Tensor) -> EncodedArray | None:
    """Its records, if it keeps its own."""
    return vars(parameter)[_ARRAY] if isinstance(parameter, _Encoded) else None


def give_up_records(parameter: torch.Tensor) -> None:
    """Make it an ordinary parameter, which has no values until the caller gives it some."""
    del vars(parameter)[_ARRAY]
    parameter.__class__ = type(parameter).__bases__[1]


def decode_in_place(parameter: torch.Tensor) -> None:
    """Give it whole values again, if it has records. It keeps the mark of their format."""
    if isinstance(parameter, _Encoded):
        values = _decoded(parameter)
        give_up_records(parameter)
        DATA.__set__(parameter, values)


def _hold(parameter: torch.Tensor, array: EncodedArray, shape: torch.Size) -> None:
    with without_subclass_dispatch():
        parameter.requires_grad_(False)
        nan = torch.full((), torch.nan, dtype=array.dtype, device=array.device)
        DATA.__set__(parameter, nan.expand(shape))
    if not isinstance(parameter, _Encoded):
        parameter.__class__ = _encoded_class(type(parameter))
    vars(parameter)[_ARRAY] = array
    mark_format(parameter, array.format)


@cache
def _encoded_class(original: type[torch.Tensor]) -> type[torch.Tensor]:
    return type(original.__name__, (_Encoded, original), {})


class _Intercepting:
    """A tensor whose uses all go through `_call`."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = _call_between_graphs if torch.compiler.is_compiling() else _call
        return call(func, args, kwargs or {})


class _Encoded(_Intercepting):
    """What a parameter's class gains while it keeps its own records."""

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _rebuilt, (type(self).__bases__[1], self.shape, vars(self))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        attributes = copy.deepcopy(vars(self), memo)
        return memo.setdefault(id(self), _rebuilt(type(self).__bases__[1], self.shape, attributes))


@dataclass(eq=False)
class _Copy:
    """A span of a weight's values, decoded from the records that it had then."""

    weight: torch.Tensor
    array: EncodedArray
    span: slice
    values: torch.Tensor

    @classmethod
    def of(cls, weight: torch.Tensor, span: slice) -> "_Copy":
        array = vars(weight)[_ARRAY]
        return cls(weight, array, span, array[span])

    def refuse_if_stale(self) -> None:
        if array_of(self.weight) is not self.array:
            raise AnyzeroError(
                "A quantised weight has changed since this view of it was taken, so a write to the "
                "view would be lost. Take the view again, or write to a clone."
            )

    @torch.no_grad()
    def write_back(self, *, is_a_change: bool) -> None:
        """Round the values into the weight. `is_a_change` says that they build on the old ones."""
        old, self.array = self.array, _copied(self.array, self.values)
        self.array[self.span] = self.values.detach()
        vars(self.weight)[_ARRAY] = self.array
        rounded = self.array[self.span]
        if is_a_change and not rounded.is_meta:
            warn_if_mostly_lost(old[self.span], self.values, rounded)
        self.values.copy_(rounded)


class _View(_Intercepting, WeightCopy):
    """A view of a `_Copy`, which passes writes on to the weight."""


def _rebuilt(kind: type[nn.Parameter], shape: torch.Size, attributes: dict[str, Any]) -> Any:
    array = attributes[_ARRAY]
    parameter = nn.Parameter(torch.empty(0, device=array.device), requires_grad=False)
    parameter.__class__ = kind
    vars(parameter).update(attributes)
    _hold(parameter, copy.copy(array), shape)
    return parameter


def _call(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    with without_subclass_dispatch():
        if args and isinstance(args[0], _Encoded):
            if name in ("requires_grad", "requires_grad_") and _unfreezes(name, args, kwargs):
                raise AnyzeroError("A quantised weight cannot be trained. Leave it frozen.")
            if name == "data=":
                return _assign(args[0], _decoded(args[1]))
        if needs_no_values(name):
            return func(*args, **kwargs)
        if (shortcut := _SHORTCUTS.get(func)) and (result := shortcut(*args, **kwargs)) is not None:
            return result
        return _call_on_copies(func, name, args, kwargs)


_call_between_graphs = never_compiled(_call)


def _call_on_copies(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Decode the arguments, write back those that the call writes to, and mark the views."""
    copies: dict[torch.Tensor, _Copy] = {}

    def values_of(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, _View):
            copies[tensor] = vars(tensor)[_COPY]
        elif isinstance(tensor, _Encoded):
            if tensor not in copies:
                copies[tensor] = _Copy.of(tensor, slice(0, tensor.numel()))
            return copies[tensor].values.view(tensor.shape)
        return tensor

    target = changed_by(func, args, kwargs)
    if isinstance(target, _Encoded) and name in _RESHAPING:
        raise AnyzeroError(f"{name} cannot change a quantised weight. Assign to its .data instead.")
    args, kwargs = map_tensors(values_of, (args, kwargs))
    targets = target if isinstance(target, list | tuple) else [target]
    written = {copies[t] for t in targets if isinstance(t, torch.Tensor) and t in copies}
    for each in written:
        each.refuse_if_stale()
    result = func(*args, **kwargs)
    if written and isinstance(result, dist.Work):
        result.wait()
    for each in written:
        each.write_back(is_a_change=name in _CHANGING)
    if written and isinstance(result, torch.Tensor):
        return target
    protect_array(name, result)
    if isinstance(result, torch.Tensor | tuple):
        for each in copies.values():
            map_tensors(partial(_mark_if_view, each), result)
    return result


def _mark_if_view(source: _Copy, tensor: torch.Tensor) -> torch.Tensor:
    if is_plain_view(tensor, of=source.values):
        vars(tensor)[_COPY] = source
        tensor.__class__ = _View
    return tensor


def _unfreezes(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    given = args[1] if len(args) > 1 else kwargs.get("requires_grad", name == "requires_grad_")
    return bool(given)


def _decoded(tensor: Any) -> Any:
    if (array := array_of(tensor)) is None:
        return tensor
    return array[: tensor.numel()].view(tensor.shape)


@torch.inference_mode(False)
def _assign(weight: Any, values: torch.Tensor) -> None:
    """As by `Module.to`, which gives it its own values on another device or in another dtype."""
    if values.dtype not in FLOATS:
        raise AnyzeroError(f"A quantised weight is fp32, bf16 or fp16, and not {values.dtype}.")
    old, values = vars(weight)[_ARRAY], values.detach()
    if values.shape == weight.shape and not (weight.is_meta or values.is_meta):
        array = _copied(old, values)
        array[:] = values.reshape(-1)
    else:
        array = EncodedArray(encode(values, old.format), old.format, values.dtype)
    _hold(weight, array, values.shape)


@torch.inference_mode(False)
def _copied(array: EncodedArray, like: torch.Tensor) -> EncodedArray:
    """Records are never changed where they lie, since a graph or a view may still need them."""
    return EncodedArray(array.records[:].to(like.device, copy=True), array.format, like.dtype)


# ---- Uses that need less memory than a decoded copy. Each gives `None` if it does not apply ------


def _product(inputs: Any, weight: Any, bias: Any, is_linear: bool) -> torch.Tensor | None:
    if not (torch.is_grad_enabled() and inputs.requires_grad and weight.ndim == 2):
        return None
    if (array := array_of(weight)) is None or (bias is not None and bias.ndim != 1):
        return None
    result: torch.Tensor = Product.apply(inputs, _decoded(bias), array, weight.shape, is_linear)  # type: ignore[no-untyped-call]
    return result


def _linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
    return _product(input, weight, bias, is_linear=True)


def _addmm(*operands: Any, **factors: Any) -> torch.Tensor | None:
    """As GPT-2's layers call it."""
    if factors or len(operands) != 3:
        return None
    bias, inputs, weight = operands
    return _product(inputs, weight, bias, is_linear=False)


def _embedding(input: Any, weight: Any, *options: Any, **named: Any) -> torch.Tensor | None:
    """Only the rows that are looked up are decoded, if each is a run of whole blocks."""
    if named.get("max_norm") is not None or (len(options) > 1 and options[1] is not None):
        raise AnyzeroError("max_norm writes to the weight in forward, so it cannot be quantised.")
    if (array := array_of(weight)) is None or weight.shape[-1] % array.format.block_size:
        return None
    return look_up(input, array, weight.shape)


def _one_of_a_stack(weight: Any, index: Any) -> torch.Tensor | None:
    """As a layer takes one expert's matrix."""
    if array_of(weight) is None:
        return None
    if isinstance(index, torch.Tensor) and not index.ndim and index.dtype == torch.int64:
        index = int(index)
    if type(index) is not int or not weight.ndim or not 0 <= index < len(weight):
        return None
    shape = weight.shape[1:]
    part = _Copy.of(weight, slice(index * shape.numel(), (index + 1) * shape.numel()))
    return _mark_if_view(part, part.values.view(shape))


_SHORTCUTS: dict[object, Callable[..., torch.Tensor | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.embedding: _embedding,
    torch.Tensor.__getitem__: _one_of_a_stack,
}
