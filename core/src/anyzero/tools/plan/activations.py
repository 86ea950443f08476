"""Count a micro-batch's activations, by running its forward and backward on the meta device."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from anyzero.errors import ConfigError
from anyzero.tools.plan._torch_private import TorchDispatchMode, tree_leaves

_aten = torch.ops.aten


@dataclass(frozen=True)
class Batch:
    """One rank's micro-batch of tokens, and whether each block's forward is run again for it."""

    size: int
    length: int
    recomputes: bool = False

    def __str__(self) -> str:
        manner = "with" if self.recomputes else "without"
        return f"{self.size:,} x {self.length:,} tokens on each rank, {manner} recomputation"


Activations = Mapping[torch.Tensor, int]
"""For each trained parameter, the most bytes alive between the previous gradient and its own.

They include temporaries, and a gradient until autograd hands it over. The first has forward's too.
"""


def activations_of(
    model: Any, batch: Batch, dtypes: Mapping[torch.Tensor, torch.dtype], device_is_host: bool
) -> Activations:
    """It leaves the model's tensors in those dtypes."""
    recompute = getattr(model, "activation_checkpointing_enable", None)  # its newer name
    if not (recompute := recompute or getattr(model, "gradient_checkpointing_enable", None)):
        raise ConfigError(
            "Activations depend on the architecture. Give its config.json, not a count."
        )
    for tensor, dtype in dtypes.items():
        tensor.data = tensor.data.to(dtype)
    live, peaks = _LiveBytes(), {}

    def note_gradient(parameter: torch.Tensor) -> None:
        parameter.grad = None  # as the engine does, once it has taken the values
        peaks[parameter] = live.take_peak()

    with ExitStack() as stack:
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            stack.enter_context(parameter.register_post_accumulate_grad_hook(note_gradient))
        try:
            if batch.recomputes:
                recompute({"use_reentrant": False, "preserve_rng_state": False})
            with _fused_attention(device_is_host), live:
                _loss(model.train(), batch).backward()
        except Exception as error:
            raise ConfigError(
                f"This model's activations cannot be worked out from tokens, labels and shapes "
                f"alone. Leave out --sequence-length. {type(error).__name__}: {error}"
            ) from error
    return peaks


def _loss(model: Any, batch: Batch) -> Any:
    tokens = torch.empty(batch.size, batch.length, dtype=torch.int64, device="meta")
    is_scorer = any("SequenceClassification" in type(m).__name__ for m in model.modules())
    model.config.use_cache = False
    loss = getattr(
        model(input_ids=tokens, labels=tokens[:, 0] if is_scorer else tokens), "loss", None
    )
    if loss is None:
        raise TypeError("it returns no loss. Name a class with a head in its architectures.")
    return loss


class _LiveBytes(TorchDispatchMode):
    """A count of the storages that ops have made, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._bytes = self._peak = 0
        self._answers = weakref.WeakKeyDictionary[torch.UntypedStorage, bool]()

    def take_peak(self) -> int:
        peak, self._peak = self._peak, self._bytes
        return peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Models check that all of an input is ordinary, or that any is not. Ours is ordinary.
        if func.overloadpacket in (_aten.is_nonzero, _aten.item, _aten._local_scalar_dense) and (
            args[0].untyped_storage() in self._answers
        ):
            return self._answers[args[0].untyped_storage()]
        given = _storages((args, kwargs))
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (_aten.all, _aten.any) and result.is_meta:
            self._answers[result.untyped_storage()] = func.overloadpacket is _aten.all
        for storage in _storages(result) - given:
            self._bytes += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self._peak = max(self._peak, self._bytes)
        return result

    def _free(self, nbytes: int) -> None:
        self._bytes -= nbytes


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {t.untyped_storage() for t in tree_leaves(tree) if isinstance(t, torch.Tensor)}


@contextmanager
def _fused_attention(device_is_host: bool) -> Iterator[None]:
    """The meta device would keep every score, which a real one's fused kernel never makes.

    A torch function mode would not do, since it is off while backward recomputes.
    """
    plain = functional.scaled_dot_product_attention

    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, **more: Any
    ) -> Any:
        if device_is_host and dropout_p:  # the CPU's kernel has no dropout
            return plain(query, key, value, attn_mask, dropout_p, **more)
        bias = None if attn_mask is None else attn_mask.to(query.dtype)
        return _FusedAttention.apply(query, key, value, bias)  # type: ignore[no-untyped-call]

    functional.scaled_dot_product_attention = attend  # type: ignore[assignment]
    try:
        yield
    finally:
        functional.scaled_dot_product_attention = plain


class _FusedAttention(torch.autograd.Function):
    """The memory of a fused kernel: it keeps its inputs, its output and a number for each query."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, bias: Any) -> Any:
        size, heads, length, _ = query.shape
        output = query.new_empty(size, length, heads, value.shape[-1]).transpose(1, 2)
        sums = query.new_empty(size, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, bias, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in inputs)
