"""A weight that keeps its own records, for a model that no engine has.

It shows the shape and the dtype of its values, and each function that is given it gets them
decoded. So any layer can use it, and a tied one stays tied. Its own memory is a single NaN.
"""

import copy
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from anyzero._torch_private import map_tensors, never_compiled, without_subclass_dispatch
from anyzero.errors import AnyzeroError
from anyzero.hal.ops.checks import FLOATS
from anyzero.hal.ops.codec import BlockFormat
from anyzero.zero.format_mark import mark_format
from anyzero.zero.offload.arrays import EncodedArray
from anyzero.zero.params.placeholder import DATA, name_of, needs_no_values, written_by
from anyzero.zero.records import decode, encode

_ARRAY = "_encoded_array"
_VIEWING = frozenset(
    "__getitem__ view view_as reshape flatten unflatten t T mT transpose permute narrow select "
    "squeeze unsqueeze diagonal chunk split unbind".split()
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


class _View(_Intercepting, torch.Tensor):
    """What would be a view of an encoded weight. It is a decoded copy, so it refuses writes."""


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
        if name in ("requires_grad", "requires_grad_") and _unfreezes(name, args, kwargs):
            raise AnyzeroError("A quantised weight cannot be trained. Leave it frozen.")
        if name == "data":  # so that a write through it is seen
            return args[0]
        if name == "data=" and isinstance(args[0], _Encoded):
            return _assign(args[0], _decoded(args[1]))
        if needs_no_values(name):
            return func(*args, **kwargs)
        if (shortcut := _SHORTCUTS.get(func)) and (result := shortcut(*args, **kwargs)) is not None:
            return result
        target = written_by(name, args, kwargs)
        if isinstance(target, _View):
            raise AnyzeroError(
                "A write to a view of a quantised weight would be lost. Write to the weight "
                "itself, as in `weight[rows] = values`, or to a clone."
            )
        if array_of(target) is None:
            is_viewing = name in _VIEWING and args and isinstance(args[0], _Intercepting)
            args, kwargs = map_tensors(_decoded, (args, kwargs))
            result = func(*args, **kwargs)
            return map_tensors(partial(_guarded, args[0]), result) if is_viewing else result
        values = _decoded(target)
        args, kwargs = map_tensors(lambda t: values if t is target else _decoded(t), (args, kwargs))
        func(*args, **kwargs)
        _assign(target, values)
        return target


_call_between_graphs = never_compiled(_call)


def _guarded(source: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    is_view = result.untyped_storage() is source.untyped_storage()
    return result.as_subclass(_View) if is_view else result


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
        array = EncodedArray(old.records.to(values.device, copy=True), old.format, values.dtype)
        array[:] = values.reshape(-1)
    else:
        array = EncodedArray(encode(values, old.format), old.format, values.dtype)
    _hold(weight, array, values.shape)


# ---- Uses that need less memory than a decoded copy ----------------------------------------------


class _Product(torch.autograd.Function):
    """A layer's product with its weight, which backward decodes again instead of keeping it."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Any, bias: Any, array: EncodedArray, shape: torch.Size, is_linear: bool
    ) -> Any:
        ctx.weight = array, shape, is_linear
        return F.linear(inputs, _matrix(*ctx.weight), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        for_inputs, for_bias = ctx.needs_input_grad[:2]
        return (
            gradient @ _matrix(*ctx.weight).to(gradient.dtype) if for_inputs else None,
            gradient.reshape(-1, gradient.shape[-1]).sum(0) if for_bias else None,
            *[None] * 3,
        )


def _matrix(array: EncodedArray, shape: torch.Size, is_linear: bool) -> torch.Tensor:
    """With a row for each output."""
    values = array[: shape.numel()].view(shape)
    return values if is_linear else values.T


def _product(inputs: Any, weight: Any, bias: Any, is_linear: bool) -> torch.Tensor | None:
    if not (torch.is_grad_enabled() and inputs.requires_grad and weight.ndim == 2):
        return None
    if (array := array_of(weight)) is None or (bias is not None and bias.ndim != 1):
        return None
    result: torch.Tensor = _Product.apply(inputs, _decoded(bias), array, weight.shape, is_linear)  # type: ignore[no-untyped-call]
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
    array, (rows, width) = array_of(weight), weight.shape
    if array is None or width % array.format.block_size:
        return None
    records = F.embedding(input, array.records[:].view(rows, -1)).view(-1)
    values = decode(records, array.format, input.numel() * width, array.dtype)
    return values.view(*input.shape, width)


def _one_of_a_stack(weight: Any, index: Any) -> torch.Tensor | None:
    """As a layer takes one expert's matrix."""
    if (array := array_of(weight)) is None:
        return None
    if isinstance(index, torch.Tensor) and not index.ndim and index.dtype == torch.int64:
        index = int(index)
    if type(index) is not int or not weight.ndim or not 0 <= index < len(weight):
        return None
    shape = weight.shape[1:]
    values = array[index * shape.numel() : (index + 1) * shape.numel()]
    return values.view(shape).as_subclass(_View)


_SHORTCUTS: dict[object, Callable[..., torch.Tensor | None]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    F.embedding: _embedding,
    torch.Tensor.__getitem__: _one_of_a_stack,
}
