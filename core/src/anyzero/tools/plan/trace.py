"""Run one micro-batch's forward and backward on the meta device, and record what it does.

The record says what each tensor comes from. So one run gives the memory and the work for any
micro-batch size, and for any share of the model that a rank may have.
"""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero.errors import ConfigError
from anyzero.parallel.pipeline.schedules.schedule import Kind
from anyzero.tools.plan._torch_private import TorchDispatchMode
from anyzero.tools.plan.meta_results import MetaResults, tensors_in
from anyzero.tools.plan.stand_ins import even_routing, fused_attention, is_stacked_experts

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)
_QUESTIONS = (_aten.is_nonzero, _aten.item, _aten._local_scalar_dense)


class Source(NamedTuple):
    """What a tensor's size follows from."""

    is_per_sample: bool
    """Whether it grows with the micro-batch, as an activation does."""
    weight: torch.Tensor | None = None
    """For an activation, the last weight that it went through. Otherwise the weight that it is, or
    whose gradient it is."""
    dim: int | None = None
    """The dimension of that weight that gave an activation its features."""

    @property
    def is_per_token(self) -> bool:
        """An activation that has been through no weight is a mask or the like, which is not."""
        return self.is_per_sample and self.weight is not None


class Size(NamedTuple):
    """A tensor's bytes. An activation's are for one sample."""

    nbytes: int
    source: Source


class Product(NamedTuple):
    """A matrix product, a fused attention, or a look-up in an embedding."""

    module: nn.Module
    kind: Kind
    is_recomputed: bool
    flops: float
    """For one sample."""
    operands: tuple[Source, ...]
    result: Size


class EndOfForward(NamedTuple):
    """The moment at which the model returns."""

    logits: Size | None


Event = Size | nn.Module | torch.Tensor | EndOfForward
"""Memory is taken, or given back if its size is negative; a module's forward or backward begins; a
parameter gets its gradient; or forward ends."""


@dataclass
class Trace:
    """What a forward and a backward did. Work counts for the last module with weights to begin."""

    events: list[Event] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)
    moved: Counter[tuple[nn.Module, Kind, Source]] = field(default_factory=Counter)
    """The bytes that operations read and wrote."""
    launches: Counter[tuple[nn.Module, Kind]] = field(default_factory=Counter)
    """The operations that were more than a view."""
    for_weights: dict[nn.Module, list[Size]] = field(default_factory=dict)
    """The tensors that must wait if a module's weight gradients do."""

    @property
    def logits(self) -> Size | None:
        return next(event.logits for event in self.events if isinstance(event, EndOfForward))


def trace_of(
    model: Any,
    dtypes: Mapping[torch.Tensor, torch.dtype],
    samples: int,
    length: int,
    *,
    recomputes: bool,
    device_is_host: bool,
) -> Trace:
    """It leaves the model's tensors in those dtypes.

    A tensor is taken for an activation if `samples` divides its size. To tell them apart, and not
    only to count them, give a prime that divides no other size.
    """
    recompute = getattr(model, "activation_checkpointing_enable", None)  # its newer name
    if not (recompute := recompute or getattr(model, "gradient_checkpointing_enable", None)):
        raise ConfigError(
            "Activations depend on the architecture. Give its config.json, not a count."
        )
    for tensor, dtype in dtypes.items():
        tensor.data = tensor.data.to(dtype)
    recorder = _Recorder(model, samples)
    try:
        if recomputes:
            recompute({"use_reentrant": False, "preserve_rng_state": False})
        attention = fused_attention(device_is_host, recorder.note_attention)
        with attention, even_routing(model), recorder.following(model), recorder:
            recorder.end_forward(_output(model.train(), samples, length)).backward()
    except Exception as error:
        raise ConfigError(
            f"This model's activations cannot be worked out from tokens, labels and shapes "
            f"alone. Leave out --sequence-length. {type(error).__name__}: {error}"
        ) from error
    return recorder.trace


def _output(model: Any, samples: int, length: int) -> Any:
    tokens = torch.empty(samples, length, dtype=torch.int64, device="meta")
    is_scorer = any("SequenceClassification" in type(m).__name__ for m in model.modules())
    model.config.use_cache = False
    output = model(input_ids=tokens, labels=tokens[:, 0] if is_scorer else tokens)
    if getattr(output, "loss", None) is None:
        raise TypeError("it returns no loss. Name a class with a head in its architectures.")
    return output


class _Recorder(TorchDispatchMode):
    """What sees every operation, and writes the trace."""

    def __init__(self, model: nn.Module, samples: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.trace, self._samples = Trace(), samples
        self._results = MetaResults()
        self._module, self._kind = model, Kind.FORWARD
        self._sources = weakref.WeakKeyDictionary[torch.UntypedStorage, Source](
            {p.untyped_storage(): Source(False, p) for p in model.parameters()}
        )
        self._answers = weakref.WeakKeyDictionary[torch.UntypedStorage, bool]()
        self._waiting = weakref.WeakSet[torch.UntypedStorage]()

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """In the body, it knows which module is at work, and when a parameter gets its gradient."""
        with ExitStack() as hooks:
            for module in model.modules():
                if list(module.parameters(recurse=False)) or is_stacked_experts(module):
                    hooks.enter_context(module.register_forward_pre_hook(self._begin))
                    hooks.enter_context(module.register_forward_hook(self._await_backward))
            for parameter in filter(lambda p: p.requires_grad, model.parameters()):
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._take))
            yield

    def end_forward(self, output: Any) -> Any:
        """It returns the loss."""
        logits = getattr(output, "logits", None)
        self.trace.events.append(EndOfForward(None if logits is None else self._size_of(logits)))
        self._kind = Kind.BACKWARD
        return output.loss

    def note_attention(self, flops: float, query: torch.Tensor) -> None:
        size = self._size_of(query)
        product = Product(
            self._module, self._kind, False, flops / self._samples, (size.source,), size
        )
        self.trace.products.append(product)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Models check that all of an input is ordinary, or that any is not. Ours is ordinary.
        if func.overloadpacket in _QUESTIONS and args[0].untyped_storage() in self._answers:
            return self._answers[args[0].untyped_storage()]
        if func.is_view:
            return func(*args, **kwargs or {})
        given = tensors_in([args, list((kwargs or {}).values())])
        result = self._results.call(func, args, kwargs or {})
        if func.overloadpacket in (_aten.all, _aten.any) and result.is_meta:
            self._answers[result.untyped_storage()] = func.overloadpacket is _aten.all
        made = {tensor.untyped_storage(): tensor for tensor in tensors_in(result)}
        for tensor in given:
            made.pop(tensor.untyped_storage(), None)
        if made or func.overloadpacket.__name__.endswith("_"):
            self._note_operation(func.overloadpacket, given, list(made.values()))
        return result

    def _note_operation(
        self, operation: Any, given: list[torch.Tensor], made: list[torch.Tensor]
    ) -> None:
        is_lookup, is_product = operation is _aten.embedding, operation in _PRODUCTS
        read = [self._size_of(tensor) for tensor in given]
        # An activation is as the largest one that it was made from, unless a weight changes it.
        activations = (size for size in read if size.source.is_per_sample)
        source = max(
            activations, key=lambda size: size.nbytes, default=Size(0, Source(True))
        ).source
        if is_lookup or is_product:
            place = 0 if is_lookup else -1
            if not read[place].source.is_per_sample:
                source = _after_weight(given[place], read[place].source.weight) or source
        written = [self._note_new(tensor, source) for tensor in made]
        kind = self._kind
        if is_product and kind is Kind.BACKWARD and not written[0].source.is_per_sample:
            kind = Kind.WEIGHTS
            self._note_waiting(given[-2:])
        if is_lookup or is_product:
            flops = 0 if is_lookup else 2 * made[0].numel() * given[-1].shape[-2] / self._samples
            is_recomputed = kind is Kind.BACKWARD and torch.is_grad_enabled()
            operands = tuple(size.source for size in read[-2:])
            product = Product(self._module, kind, is_recomputed, flops, operands, written[0])
            self.trace.products.append(product)
        self.trace.launches[self._module, kind] += 1
        for size in (*read[is_lookup:], *written):  # a look-up reads only some of its table
            self.trace.moved[self._module, kind, size.source] += size.nbytes

    def _note_new(self, tensor: torch.Tensor, source: Source) -> Size:
        storage = tensor.untyped_storage()
        if tensor.numel() % self._samples:
            own = self._module.parameters(recurse=False)
            source = Source(False, next((p for p in own if p.numel() == tensor.numel()), None))
        self._sources[storage] = source
        nbytes = storage.nbytes() // (self._samples if source.is_per_sample else 1)
        self.trace.events.append(Size(nbytes, source))
        weakref.finalize(storage, self.trace.events.append, Size(-nbytes, source))
        return Size(nbytes, source)

    def _note_waiting(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.untyped_storage() not in self._waiting:  # several layers may share an input
                self._waiting.add(tensor.untyped_storage())
                self.trace.for_weights.setdefault(self._module, []).append(self._size_of(tensor))

    def _size_of(self, tensor: torch.Tensor) -> Size:
        """Any part of a weight counts as all of it, since one expert stands in for the rest."""
        storage = tensor.untyped_storage()
        source = self._sources.get(storage) or Source(tensor.numel() % self._samples == 0)
        if source.is_per_sample:
            return Size(min(tensor.nbytes, storage.nbytes()) // self._samples, source)
        return Size(storage.nbytes(), source)

    def _begin(self, module: nn.Module, *_: object) -> None:
        self._module = module
        self.trace.events.append(module)

    def _await_backward(self, module: nn.Module, args: object, output: object) -> None:
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._begin, module))

    def _take(self, parameter: torch.Tensor) -> None:
        parameter.grad = None  # as the engine does, once it has taken the values
        self.trace.events.append(parameter)


def _after_weight(view: torch.Tensor, weight: torch.Tensor | None) -> Source | None:
    """That of an activation whose features are the last dimension of this view of the weight."""
    if weight is None or view.untyped_storage() is not weight.untyped_storage():
        return None
    dims = [dim for dim in range(weight.dim()) if weight.stride(dim) == view.stride(-1)]
    return Source(True, weight, max(dims, key=weight.size)) if dims else None
