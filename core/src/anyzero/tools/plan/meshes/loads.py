"""What each stage of a model holds, computes and sends for a micro-batch, on one rank."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import nn

from anyzero.parallel.pipeline.schedules.schedule import Kind
from anyzero.parallel.sequence.survey import attention_modules
from anyzero.tools.plan.meshes.splits import Cut, Shares, Splits
from anyzero.tools.plan.stand_ins import is_stacked_experts
from anyzero.tools.plan.trace import Product, Trace


@dataclass
class Parameters:
    """A sum over some parameters' boxes."""

    nbytes: float = 0
    trained_bytes: float = 0
    trained: float = 0
    """In elements."""

    def scaled(self, share: float) -> "Parameters":
        return Parameters(share * self.nbytes, share * self.trained_bytes, share * self.trained)

    def add(self, parameter: torch.Tensor, share: float) -> None:
        self.nbytes += share * parameter.nbytes
        if parameter.requires_grad:
            self.trained_bytes += share * parameter.nbytes
            self.trained += share * parameter.numel()


@dataclass
class Work:
    """One stage's forward, its backward, or its weight gradients."""

    flops: float = 0
    """For one whole sequence, as are all the amounts that grow with the micro-batch."""
    unsliced_flops: float = 0
    """Those of a head that every rank along `sp` runs on the whole sequence."""
    activation_bytes: float = 0
    weight_bytes: float = 0
    """What is read and written whatever the size of the micro-batch."""
    expert_bytes: float = 0
    """The same of the experts' weights, before they are divided."""
    launches: float = 0
    ring_bytes: float = 0
    """What goes around the tensor group."""
    rings: float = 0


@dataclass(eq=False)
class Load:
    """What one stage asks of a rank."""

    work: dict[Kind, Work] = field(default_factory=lambda: defaultdict(Work))
    dense: Parameters = field(default_factory=Parameters)
    experts: Parameters = field(default_factory=Parameters)
    """All of them, before they are divided along `ep`."""
    borrowed: Parameters = field(default_factory=Parameters)
    """The tied weights that an earlier stage owns."""
    routed_bytes: float = 0
    """The tokens that go to experts."""
    expert_layers: int = 0
    attentions: int = 0


class Loads:
    """One model's loads, for any way to split it."""

    def __init__(self, splits: Splits, trace: Trace) -> None:
        self._splits, self._trace = splits, trace
        self._attentions = attention_modules(splits.model)
        self._logits = trace.logits
        # The result of the experts' last product has a row for each token that came to them.
        self._routed = {
            product.module: product.result.nbytes
            for product in trace.products
            if product.kind is Kind.FORWARD and is_stacked_experts(product.module)
        }
        self.of = cache(self._of)

    def _of(self, stages: int, tp: int) -> list[Load]:
        """By stage. Stages that are alike have one object, so that it is judged only once."""
        division, shares = self._splits.stages(stages), self._splits.shares(tp, ep=1)
        loads, experts = [Load() for _ in range(stages)], self._splits.expert_tensors
        load_of = {module: loads[stage] for module, stage in division.of_module.items()}
        for tensor, users in division.users.items():
            if isinstance(tensor, nn.Parameter):
                owner, *borrowers = (loads[stage] for stage in sorted(users))
                share = shares.tensor.share(tensor)
                (owner.experts if tensor in experts else owner.dense).add(tensor, share)
                for borrower in borrowers:
                    borrower.borrowed.add(tensor, share)
        self._add_work(load_of, shares)
        for module in self._attentions:
            load_of[module].attentions += 1
        for module, nbytes in self._routed.items():
            load_of[module].routed_bytes += nbytes
            load_of[module].expert_layers += 1
        if self._logits and shares.tensor.features(self._logits.source) < 1:
            _add_rings(loads[-1].work[Kind.FORWARD], 1, self._logits.nbytes)
        return [next(first for first in loads if vars(first) == vars(load)) for load in loads]

    def _add_work(self, load_of: dict[nn.Module, Load], shares: Shares) -> None:
        for (module, kind), count in self._trace.launches.items():
            load_of[module].work[kind].launches += count
        for (module, kind, source), nbytes in self._trace.moved.items():
            work, own = load_of[module].work[kind], nbytes * shares(source)
            if source.is_per_sample:
                work.activation_bytes += own
            elif source.weight in self._splits.expert_tensors:
                work.expert_bytes += own
            else:
                work.weight_bytes += own
        for product in self._trace.products:
            load = load_of[product.module]
            work, flops = load.work[product.kind], product.flops * _share_of(product, shares.tensor)
            if any(map(shares.is_unsliced, (*product.operands, product.result.source))):
                work.unsliced_flops += flops
            else:
                work.flops += flops
            _add_sums(load, product, shares.tensor)


def _share_of(product: Product, tensor: Cut) -> float:
    """Of its operations."""
    sources = (*product.operands, product.result.source)
    weights = [s.weight for s in sources if not s.is_per_sample and s.weight is not None]
    return tensor.share(weights[0]) if weights else min(map(tensor.features, product.operands))


def _add_sums(load: Load, product: Product, tensor: Cut) -> None:
    """Add what the tensor group exchanges after the product, and in backward because of it."""
    source, is_forward = product.result.source, product.kind is Kind.FORWARD
    is_with_weight = any(
        s.weight is source.weight and not s.is_per_sample for s in product.operands
    )
    if not (is_with_weight and (is_forward or product.is_recomputed) and source.is_per_sample):
        return
    if tensor.share(source.weight) < 1 == tensor.features(source):
        # A row layer's result is all-reduced, and so is the gradient that leaves its region.
        rings = 1 if source.weight in tensor.gathering else 2
        _add_rings(load.work[product.kind], rings, product.result.nbytes)
        if is_forward:
            _add_rings(load.work[Kind.BACKWARD], 2, product.result.nbytes)


def _add_rings(work: Work, count: int, nbytes: float) -> None:
    work.rings += count
    work.ring_bytes += count * nbytes
