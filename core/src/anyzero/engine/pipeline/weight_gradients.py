"""Leave the gradients of a model's weights for later, so that its inputs' come sooner.

Nearly all of that work is in products, such as a linear layer's. In forward, each product with a
weight is recorded as a small graph of its own. Backward asks that graph for every gradient but the
weight's, and keeps what it needs to ask again. All other operations run as they always do.

A plain linear layer is so common that it has a quicker way, with its gradients written out.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anyzero._torch_private import in_custom_function, in_transform, versions, view_base
from anyzero.engine.pipeline._torch_private import GROUPED_PRODUCTS, may_hook_saved_tensors
from anyzero.engine.pipeline.graphs import enter_graph
from anyzero.errors import AnyzeroError

AddProduct = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], bool]
"""Adds the product of two matrices to a parameter's gradient, or returns False."""

_PRODUCTS = frozenset(
    {
        *(functional.linear, torch.einsum, torch.Tensor.__matmul__, *GROUPED_PRODUCTS),
        *(torch.conv1d, torch.conv2d, torch.conv3d),
        *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
        *(
            getattr(owner, name)
            for owner in (torch, torch.Tensor)
            for name in ("addmm", "baddbmm", "bmm", "matmul", "mm")
        ),
    }
)
_USE_1F1B = 'Set pipeline.schedule to "1f1b" or "interleaved".'
_RUNS_AUTOGRAD = f"The model's forward runs autograd, which zero-bubble cannot follow. {_USE_1F1B}"


class WeightGradients(TorchFunctionMode):
    """One micro-batch's, on one stage. Run its forward inside it, and its backward `collecting`."""

    def __init__(self, parameters: Container[torch.Tensor]) -> None:
        """The gradients of those parameters may wait. They must stay whole until `compute`."""
        super().__init__()
        self._parameters = parameters
        self._waiting = deque[_Product | _LinearProduct]()
        self._is_collecting = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad and not in_custom_function():  # it might miss a weight
            raise AnyzeroError(_RUNS_AUTOGRAD)
        if torch.compiler.is_compiling() or func not in _PRODUCTS:
            return func(*args, **kwargs)
        if (weight := self._place_of_weight(args, kwargs)) is None:
            return func(*args, **kwargs)
        others = [i for i, value in enumerate(args) if i != weight and _needs_gradient(value)]
        if not others:  # nothing waits for this product's backward
            return func(*args, **kwargs)
        if func is functional.linear and weight == 1 and not kwargs and _is_usual_linear(*args):
            arguments = self._collect, [args[1]], args[0], *args[2:]
            return _PostponingLinear.apply(*arguments)  # type: ignore[no-untyped-call]
        call = partial(_Product.record, func, args, kwargs, weight, others)
        tensors = (args[place] for place in others)
        return _Postponing.apply(call, self._collect, *tensors)  # type: ignore[no-untyped-call]

    @contextmanager
    def collecting(self) -> Iterator[None]:
        self._is_collecting = True
        yield
        self._is_collecting = False

    def compute(self, add_product: AddProduct) -> None:
        """Give the weights the gradients that have waited."""
        while self._waiting:
            self._waiting.popleft().finish(add_product)

    def _collect(self, product: "_Product | _LinearProduct") -> None:
        if not self._is_collecting:
            raise AnyzeroError(_RUNS_AUTOGRAD)
        self._waiting.append(product)

    def _place_of_weight(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
        """Among the arguments, if there is a weight and the call is a plain one."""
        if not torch.is_grad_enabled() or in_custom_function() or in_transform():
            return None
        tensors = {i: value for i, value in enumerate(args) if isinstance(value, torch.Tensor)}
        if any(map(_needs_gradient, kwargs.values())) or not all(map(_is_plain, tensors.values())):
            return None
        for place, tensor in tensors.items():
            is_weight = tensor in self._parameters or view_base(tensor) in self._parameters
            if is_weight and tensor.requires_grad and tensor.dim() > 1:
                return place
        return None


class _Product:
    """One call of an operation on a weight, with a graph that leads only to its arguments."""

    _output: GradientEdge
    _to_weight: GradientEdge
    _to_others: list[GradientEdge]

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight
        self._saved: list[torch.Tensor] = []
        """What the graph has saved, which it refers to by position."""

    @staticmethod
    def record(
        func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], weight: int, others: list[int]
    ) -> tuple["_Product", torch.Tensor, list[torch.Tensor]]:
        """Make the call. It returns the result too, and all that autograd saved for it."""
        product, args = _Product(args[weight]), list(args)
        with torch.enable_grad():
            for place in (weight, *others):
                args[place] = enter_graph([args[place]])[0][0]
            with saved_tensors_hooks(partial(_keep, product._saved), product._saved.__getitem__):
                result = func(*args, **kwargs)
            product._output, product._to_weight, *product._to_others = (
                get_gradient_edge(tensor)
                for tensor in (result, *(args[i] for i in (weight, *others)))
            )
        saved = product._saved.copy()
        product._saved.clear()
        return product, result.detach(), saved

    def begin(self, saved: Sequence[torch.Tensor], gradient: torch.Tensor) -> Sequence[Any]:
        """The gradients of all the other arguments."""
        self._saved[:], self._gradient = saved, gradient
        self._versions = versions([gradient, *saved])
        return _differentiate(self._output, self._to_others, gradient, retain_graph=True)

    @torch.no_grad()
    def finish(self, add_product: AddProduct) -> None:
        _refuse_if_overwritten([self._gradient, *self._saved], self._versions)
        gradients = _differentiate(self._output, [self._to_weight], self._gradient)
        torch.autograd.backward([self._weight], gradients)
        self._saved.clear()


class _Postponing(torch.autograd.Function):
    """A product's place in the model's graph. It has no edge to the weight.

    It saves just what the operation itself does. So an activation checkpoint, which runs the plain
    operation when it recomputes, finds the tensors that it expects.
    """

    @staticmethod
    def forward(ctx: Any, record: Any, collect: Any, *others: torch.Tensor) -> Any:
        ctx.product, result, saved = record()
        ctx.collect = collect
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        product, ctx.product = ctx.product, None  # the graph may outlive its use
        if product is None:
            raise AnyzeroError(f"Backward came twice through one product. {_USE_1F1B}")
        ctx.collect(product)
        return None, None, *product.begin(ctx.saved_tensors, gradient)


class _LinearProduct:
    """The two matrices whose product is the gradient of a linear layer's weight."""

    def __init__(self, weight: torch.Tensor, gradient: torch.Tensor, inputs: torch.Tensor) -> None:
        self._weight, self._factors = weight, [_rows(gradient).T, _rows(inputs)]
        self._versions = versions(self._factors)

    @torch.no_grad()
    def finish(self, add_product: AddProduct) -> None:
        _refuse_if_overwritten(self._factors, self._versions)
        if not add_product(self._weight, *self._factors):
            torch.autograd.backward([self._weight], [torch.mm(*self._factors)])


class _PostponingLinear(torch.autograd.Function):
    """A linear layer's place in the model's graph. Its weight comes in a list, to get no edge."""

    @staticmethod
    def forward(
        ctx: Any, collect: Any, weights: list[torch.Tensor], inputs: torch.Tensor, *bias: Any
    ) -> torch.Tensor:
        ctx.collect, (ctx.weight,) = collect, weights
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs, ctx.weight.detach())
        return functional.linear(inputs, ctx.weight, *bias).detach()  # a view could not be changed

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        inputs, weight = ctx.saved_tensors
        ctx.collect(_LinearProduct(ctx.weight, gradient, inputs.detach()))
        _, _, for_inputs, *for_bias = ctx.needs_input_grad
        of_bias = (_rows(gradient).sum(0) if is_needed else None for is_needed in for_bias)
        return None, None, gradient @ weight if for_inputs else None, *of_bias


def _is_usual_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> bool:
    """Whether `_PostponingLinear` will do. It saves other tensors than a checkpoint expects."""
    if may_hook_saved_tensors() or weight.dim() != 2 or not weight.is_floating_point():
        return False
    device = weight.device.type
    is_cast = torch.is_autocast_enabled(device) and not (
        inputs.dtype == weight.dtype == torch.get_autocast_dtype(device)
    )
    return not is_cast and (bias is None or bias.shape == weight.shape[:1])


def _refuse_if_overwritten(tensors: list[torch.Tensor], earlier_versions: Any) -> None:
    if versions(tensors) != earlier_versions:
        raise AnyzeroError(
            "The model's backward has overwritten a tensor that a weight's gradient still needs. "
            + _USE_1F1B
        )


def _differentiate(
    output: Any, inputs: Any, gradient: torch.Tensor, **options: Any
) -> Sequence[torch.Tensor]:
    gradients: Sequence[torch.Tensor] = torch.autograd.grad([output], inputs, [gradient], **options)
    return gradients


def _keep(saved: list[torch.Tensor], tensor: torch.Tensor) -> int:
    saved.append(tensor.detach())
    return len(saved) - 1


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.reshape(1, -1)


def _needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return type(tensor) in (torch.Tensor, nn.Parameter) and is_dense
