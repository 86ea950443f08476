"""Leave the gradients of a model's weights for later, so that its inputs' come sooner.

Nearly all of that work is in products, such as a linear layer's. In forward, each product with a
weight is recorded as a small graph of its own. Backward asks that graph for every gradient but the
weight's, and keeps what it needs to ask again. All other operations run as they always do.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anyzero._torch_private import in_custom_function, in_transform, versions, view_base
from anyzero.engine.pipeline._torch_private import GROUPED_PRODUCTS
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


class WeightGradients(TorchFunctionMode):
    """One micro-batch's, on one stage. Run its forward inside it, and its backward `collecting`."""

    def __init__(self, parameters: Container[torch.Tensor]) -> None:
        """The gradients of those parameters may wait. They must stay whole until `compute`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._parameters = parameters
        self._waiting = deque[_Product]()
        self._is_collecting = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func not in _PRODUCTS:
            return func(*args, **kwargs)
        if (weight := self._place_of_weight(args, kwargs)) is None:
            return func(*args, **kwargs)
        others = [i for i, value in enumerate(args) if i != weight and _needs_gradient(value)]
        if not others:  # nothing waits for this product's backward
            return func(*args, **kwargs)
        call = partial(_Product.record, func, args, kwargs, weight, others)
        return _Postponing.apply(call, self._collect, *(args[place] for place in others))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        self._is_collecting = True
        yield
        self._is_collecting = False

    def compute(self, add_product: AddProduct) -> None:
        """Give the weights the gradients that have waited."""
        while self._waiting:
            self._waiting.popleft().finish(add_product)

    def _collect(self, product: "_Product") -> None:
        if not self._is_collecting:
            raise AnyzeroError(
                f"The model's forward runs autograd, which zero-bubble cannot follow. {_USE_1F1B}"
            )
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

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight
        self._saved: list[torch.Tensor] = []
        """What the graph has saved, which it refers to by position."""
        self._place_of_input: int | None = None
        """Among those, if the weight's gradient is a plain product with it."""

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
        if func is functional.linear and weight == 1 and len(saved) == 2:
            is_weight = [tensor.data_ptr() == args[1].data_ptr() for tensor in saved]
            product._place_of_input = is_weight.index(False) if sum(is_weight) == 1 else None
        return product, result.detach(), saved

    def begin(self, saved: Sequence[torch.Tensor], gradient: torch.Tensor) -> Sequence[Any]:
        """The gradients of all the other arguments."""
        self._saved[:], self._gradient = saved, gradient
        self._versions = versions([gradient, *saved])
        return _differentiate(self._output, self._to_others, gradient, retain_graph=True)

    @torch.no_grad()
    def finish(self, add_product: AddProduct) -> None:
        weight, gradient = self._weight, self._gradient
        if versions([gradient, *self._saved]) != self._versions:
            raise AnyzeroError(
                "The model's backward has overwritten a tensor that a weight's gradient still "
                f"needs. {_USE_1F1B}"
            )
        if self._place_of_input is None or not add_product(
            weight, _rows(gradient).T, _rows(self._saved[self._place_of_input])
        ):
            torch.autograd.backward(
                [weight], _differentiate(self._output, [self._to_weight], gradient)
            )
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


def _differentiate(output: Any, inputs: Any, gradient: torch.Tensor, **options: Any) -> Any:
    return torch.autograd.grad([output], inputs, [gradient], **options)


def _keep(saved: list[torch.Tensor], tensor: torch.Tensor) -> int:
    saved.append(tensor.detach())
    return len(saved) - 1


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


def _needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return type(tensor) in (torch.Tensor, nn.Parameter) and is_dense
