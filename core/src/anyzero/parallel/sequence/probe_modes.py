"""What the probe changes in a module's arithmetic, so that any mixing of tokens shows."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from anyzero._torch_private import map_tensors
from anyzero.parallel.sequence._torch_private import tree_leaves

_DRAWS = dict.fromkeys("rand rand_like randn randn_like normal uniform".split(), 0.5)
_DRAWS["bernoulli"] = 1.0
_ELEMENTWISE = frozenset("add radd iadd mul rmul imul multiply lerp addcmul".split())
_PRODUCTS = frozenset("linear matmul rmatmul mm bmm addmm einsum conv1d".split())
_LIKE_ANOTHER = ("to", "type_as", "expand_as")  # which take no values from their second tensor
_REPEATING = ("expand", "repeat", "tile", "broadcast", "new_")


class WithoutNoise(TorchFunctionMode):
    """Dropout drops nothing, and other noise is a constant, so all tokens are treated alike."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if name.startswith(("dropout", "alpha_dropout", "feature_alpha_dropout")):
            return (args[0] if args else kwargs["input"]).clone()
        result = func(*args, **kwargs)
        return result.fill_(_DRAWS[name]) if name in _DRAWS else result


class WithoutZeroWeights(TorchFunctionMode):
    """A weight that is all zeros acts as if it had been trained. No parameter is changed.

    A new layer often starts behind a gate of zeros, which hides what the layer will do later.
    """

    def __init__(self) -> None:
        super().__init__()
        self._from_weights = WeakIdKeyDictionary()
        """What has been computed from parameters alone, such as `gate.tanh()`. For each, whether
        its values may have been repeated for every token."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if name in _LIKE_ANOTHER:
            tensors = tensors[:1]
        weights = list(filter(self._is_weight, tensors))
        if 0 < len(weights) < len(tensors) and name in _ELEMENTWISE | _PRODUCTS:
            is_product = name in _PRODUCTS
            args, kwargs = map_tensors(lambda x: self._trained(x, is_product), (args, kwargs))
        result = func(*args, **kwargs)
        if 0 < len(weights) == len(tensors):
            is_repeated = name.startswith(_REPEATING) or any(map(self._from_weights.get, weights))
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self._from_weights[tensor] = is_repeated
        return result

    def _is_weight(self, x: torch.Tensor) -> bool:
        return isinstance(x, nn.Parameter) or x in self._from_weights

    def _trained(self, x: torch.Tensor, is_product: bool) -> torch.Tensor:
        is_plain_weight = self._is_weight(x) and x.is_floating_point() and x.element_size() > 1
        if not is_plain_weight or not x.numel() or x.any():
            return x
        if self._from_weights.get(x):
            return torch.full_like(x, 0.5)
        values = torch.arange(x.numel(), device=x.device).cos().view(x.shape)
        is_matrix = is_product and x.dim() > 1
        return (values / math.sqrt(x[0].numel()) if is_matrix else values).to(x.dtype)


def _name_of(function: Callable[..., Any]) -> str:
    """The same for a function, its method, its operator and its in-place form."""
    return getattr(function, "__name__", "").strip("_")
