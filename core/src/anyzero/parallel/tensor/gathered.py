"""A split tensor that looks whole, and the cross-entropy of split logits.

Logits are the largest activation, and a loss needs only a few numbers of each rank's part. But a
model's own code, or a trainer's, may do anything with them, and must never be given a slice. So
they are a `Gathered` tensor, which has the whole shape, and fetches the whole values only for an
operation that it cannot do on its own part.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from anyzero._torch_private import map_tensors, without_subclass_dispatch
from anyzero.parallel.communication import Communicator
from anyzero.parallel.tensor._torch_private import tensor_without_values, tree_leaves
from anyzero.parallel.tensor.layers import Segment, runs_of, take

_NEED_NO_VALUES = frozenset(
    "shape size dim ndim numel nelement __len__ dtype device layout element_size requires_grad "
    "grad_fn is_leaf is_floating_point is_complex is_cpu is_cuda is_meta is_nested is_sparse "
    "__hash__ _version".split()
)
_ELEMENTWISE = frozenset(
    "float half bfloat16 to contiguous clone tanh mul __mul__ __rmul__ div __truediv__".split()
)
_RESHAPES = frozenset(["view", "reshape", "flatten"])


class Division(NamedTuple):
    """How one dimension of a tensor is divided between the ranks."""

    communicator: Communicator
    dim: int
    segments: Sequence[Segment]

    @property
    def own(self) -> list[range]:
        return runs_of(self.segments, self.communicator.rank)

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        if len(self.segments) == 1:
            return self.communicator.gather(local, self.dim, self.segments[0].sizes)
        parts = zip(local.split(list(map(len, self.own)), self.dim), self.segments, strict=True)
        wholes = [self.communicator.gather(part, self.dim, each.sizes) for part, each in parts]
        return torch.cat(wholes, self.dim)


class Gathered(torch.Tensor):
    """The whole of a split tensor. The first use that needs all its values is collective."""

    _local: torch.Tensor
    _division: Division
    _fetch: Callable[[], torch.Tensor]
    _whole: torch.Tensor | None
    _viewed: "Gathered | None"

    @staticmethod
    def of(local: torch.Tensor, division: Division) -> "Gathered":
        gathered: Gathered = _AsWhole.apply(local, division)  # type: ignore[no-untyped-call]
        gathered._local, gathered._division = local, division
        gathered._fetch = partial(division.gather, local)
        gathered._whole = gathered._viewed = None
        return gathered

    def whole(self) -> torch.Tensor:
        """The plain tensor."""
        if self._whole is None:
            with torch.enable_grad():  # it is kept for later uses, which may need gradients
                self._whole = self._fetch()
        return self._whole

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if name in _NEED_NO_VALUES:
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        result = None
        if args and isinstance(first := args[0], Gathered) and first._is_only_local:
            if func is functional.cross_entropy:
                result = _cross_entropy(first._local, first._division, *args[1:], **kwargs)
            else:
                result = first._on_own_part(
                    name, partial(_call, func, args[1:], kwargs), args, kwargs
                )
        return _on_wholes(func, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_wholes(func, args, kwargs or {})

    @property
    def _is_only_local(self) -> bool:
        """Whether its own part can stand for it. Whole values may have been written to."""
        if self._viewed is not None:
            return self._viewed._is_only_local
        return self._whole is None and self._division.dim == -1

    def _on_own_part(
        self, name: str, apply: Callable[[torch.Tensor], Any], args: Any, kwargs: Any
    ) -> "Gathered | None":
        """The result of an operation that keeps the last dimension's elements apart."""
        if any(isinstance(x, torch.Tensor) for x in tree_leaves([args[1:], kwargs])):
            return None
        if name in _ELEMENTWISE or (name == "__getitem__" and _keeps_last(args[1], self.dim())):
            local = apply(self._local)
        elif name in _RESHAPES:
            new = apply(torch.empty(self.shape, dtype=self.dtype, device="meta"))
            if new.shape[-1:] != self.shape[-1:] or new.dtype != self.dtype:
                return None
            local = self._local.reshape(*new.shape[:-1], self._local.size(-1))
        else:
            return None
        if local.device != self.device:
            return None
        result = Gathered.of(local, self._division)
        if local.untyped_storage() is self._local.untyped_storage():
            result._viewed, result._fetch = self, lambda: apply(self.whole())
        return result


def plain(nested: Any) -> Any:
    """The same values, with a plain tensor for each `Gathered` one. Collective."""
    if not any(isinstance(leaf, Gathered) for leaf in tree_leaves(nested)):
        return nested
    return map_tensors(lambda x: x.whole() if isinstance(x, Gathered) else x, nested)


class _AsWhole(torch.autograd.Function):
    """It links a `Gathered` to its part, for a custom autograd function that takes it as it is."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, division: Division) -> Gathered:
        ctx.dim, ctx.own, shape = division.dim, division.own, list(local.shape)
        shape[division.dim] = sum(segment.size for segment in division.segments)
        return tensor_without_values(Gathered, shape, local)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return take(gradient, ctx.dim, ctx.own).clone(), None


class _RowSummary(torch.autograd.Function):
    """Each row's `logsumexp`, and its element at an index.

    Backward makes one tensor as large as the logits, where autograd's own would have three at once.
    """

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, index: torch.Tensor) -> tuple[torch.Tensor, ...]:
        of_index, log_total = logits.gather(1, index)[:, 0], logits.logsumexp(1)
        ctx.save_for_backward(logits, index, log_total)
        return log_total, of_index

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, index, log_total = ctx.saved_tensors
        of_total, of_index = (each[:, None] for each in gradients)
        softmax = (logits - log_total[:, None]).exp_()
        # A second derivative needs the softmax as it is.
        gradient = softmax * of_total if torch.is_grad_enabled() else softmax.mul_(of_total)
        return gradient.scatter_add_(1, index, of_index), None


def _cross_entropy(
    local: torch.Tensor,
    division: Division,
    target: torch.Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> torch.Tensor | None:
    """As torch's, with three numbers sent for each token. `None` if it needs the whole logits."""
    if local.dim() != 2 or target.shape != local.shape[:1] or target.dtype != torch.long:
        return None
    if reduction not in ("mean", "sum", "none") or any(x is not None for x in others.values()):
        return None
    (own,), size, communicator = division.own, division.segments[0].size, division.communicator
    logits = local.to(torch.promote_types(local.dtype, torch.float32))
    counts = target != ignore_index
    is_here, index = local_indices(target.where(counts, 0), own, size)
    log_total, of_target = _RowSummary.apply(logits, index[:, None])  # type: ignore[no-untyped-call]
    of_target = of_target.where(is_here, 0)
    if label_smoothing:
        of_target = torch.lerp(of_target, logits.sum(1) / size, label_smoothing)
    parts = torch.stack([log_total, of_target])[None]
    log_totals, of_targets = communicator.gather(parts, 0, [1] * communicator.size).unbind(1)
    losses = (log_totals.logsumexp(0) - of_targets.sum(0)).where(counts, 0)
    if reduction != "none":
        losses = losses.sum() / (counts.sum() if reduction == "mean" else 1)
    return losses if torch.is_autocast_enabled(local.device.type) else losses.to(local.dtype)


def local_indices(tokens: torch.Tensor, own: range, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Which tokens are in this rank's run of the vocabulary, and their places there, or else 0.

    A token outside the vocabulary stays out of range, so that every rank fails as one would.
    """
    is_here = (tokens >= own.start) & (tokens < own.stop)
    return is_here, torch.where(is_here, tokens - own.start, tokens - tokens % size)


def _on_wholes(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = plain((args, kwargs))
    return func(*args, **kwargs)


def _call(func: Callable[..., Any], args: Any, kwargs: Any, first: torch.Tensor) -> Any:
    return func(first, *args, **kwargs)


def _keeps_last(index: Any, dims: int) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    if not all(type(entry) in (int, slice, type(...)) for entry in entries):
        return False
    return (len(entries) < dims and ... not in entries) or entries[-1] in (slice(None), ...)


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name
