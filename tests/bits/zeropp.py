"""Train with ZeRO++'s keys, and in one plain process that rounds at the same places.

The optimizer is SGD at a rate that is a power of two. Both then do the very same arithmetic, and
are compared bit for bit. Anything less would not do, since one flipped code spreads.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce

import torch
import torch.distributed as dist
import torch.nn.functional as F

import anyzero
from anyzero.hal.ops import BlockFormat
from anyzero.hal.ops.codec_reference import ReferenceCodec
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import weights_of

RATE, BLOCK = 0.125, 128
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LOCO = {"err_beta": 0.75, "reset_T": 3}


def two_blocks():
    return LanguageModel(depth=2)


@dataclass(frozen=True)
class Run:
    stage: int = 3
    weights: bool = True
    gradients: bool = True
    loco: dict | None = None
    dtype: str = "fp32"
    accumulation: int = 1
    averages: bool = True
    hpz: int = 1
    steps: int = 3
    overflows: tuple[int, ...] = ()
    """The steps at which the last rank's loss is infinite."""
    model: Callable = two_blocks
    batch: Callable = tokens_for
    zero: dict = field(default_factory=dict)

    @property
    def rounds_weights(self):
        return self.weights and self.stage > 0

    def config(self):
        return {
            "train_micro_batch_size_per_gpu": 3,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": 0,
            "gradient_allreduce_op": "mean" if self.averages else "sum",
            "bf16": {"enabled": self.dtype == "bf16"},
            "fp16": {"enabled": self.dtype == "fp16", "initial_scale_power": 8, "hysteresis": 1},
            "optimizer": {"type": "SGD", "params": {"lr": RATE}},
            "zero_optimization": {
                "stage": self.stage,
                "stage3_param_persistence_threshold": 0,
                "zero_hpz_partition_size": self.hpz,
                "zero_quantized_weights": self.rounds_weights,
                "allow_rounded_parameters": self.rounds_weights and self.stage < 3,
                "zero_quantized_gradients": self.gradients,
                "zeropp_loco_param": self.loco,
                **self.zero,
            },
        }

    def new_model(self):
        torch.manual_seed(0)
        return self.model()

    def new_engine(self, **config):
        return anyzero.initialize(model=self.new_model(), config=self.config() | config)[0]

    def loss(self, model, step, micro_step, rank, ranks, device="cpu"):
        loss = model(self.batch(step, micro_step, rank).to(device))
        return loss * torch.inf if step in self.overflows and rank == ranks - 1 else loss


def run_steps(engine, run, steps):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for step in steps:
        for micro_step in range(run.accumulation):
            engine.backward(run.loss(engine, step, micro_step, rank, ranks, engine.device))
            engine.step()


def train(run):
    engine = run.new_engine()
    run_steps(engine, run, range(run.steps))
    assert engine.skipped_steps == len(run.overflows)
    weights = weights_of(engine)
    engine.destroy()
    return weights


def rounded(values, element):
    """What they decode to, in fp32. Blocks count from the tensor's first value."""
    codec, format = ReferenceCodec(), BlockFormat(element, BLOCK)
    records = torch.empty(format.nbytes(values.numel()), dtype=torch.uint8)
    codec.encode(values.detach().cpu().flatten(), records, format)
    codec.decode(records, decoded := torch.empty(values.numel()), format)
    return decoded.view(values.shape)


def as_the_model_sees(values, dtype=torch.float32):
    return rounded(values.to(dtype), "int8").to(dtype)


class Reference:
    """Every rank's work in turn."""

    def __init__(self, run, ranks):
        self.run, self.ranks, self.dtype = run, ranks, DTYPES[run.dtype]
        self.masters, self.scale = run.new_model(), 256.0 if run.dtype == "fp16" else 1.0
        self.errors, self.applied = {}, 0
        for frozen in (p for p in self.masters.parameters() if not p.requires_grad):
            frozen.copy_(frozen.to(self.dtype))  # it has no master

    @property
    def weights(self):
        return {name: p.detach() for name, p in self.masters.named_parameters()}

    def step(self, step):
        run, model, errors_before = self.run, copy.deepcopy(self.masters), dict(self.errors)
        for p in model.parameters():
            is_rounded = run.rounds_weights and (p.requires_grad or run.stage == 3)
            p.data = as_the_model_sees(p, self.dtype) if is_rounded else p.data.to(self.dtype)
        gradients = {
            (micro_step, rank): self._gradients(model, step, micro_step, rank)
            for micro_step in range(run.accumulation)
            for rank in range(self.ranks)
        }
        used = [name for name in self.weights if any(name in g for g in gradients.values())]
        totals = {name: self._total(name, gradients) for name in used}
        if not all(total.isfinite().all() for total in totals.values()):
            self.errors, self.scale = errors_before, max(self.scale / 2, 1.0)
            return
        for name, total in totals.items():
            self.weights[name].sub_(total.float() / self.scale * RATE)
        self.applied += 1
        if run.loco and self.applied % run.loco["reset_T"] == 0:
            self.errors = {}

    def _gradients(self, model, step, micro_step, rank):
        model.zero_grad()
        loss = self.run.loss(model, step, micro_step, rank, self.ranks)
        (loss * (self.scale / self.run.accumulation)).backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    def _total(self, name, gradients):
        run, share = self.run, 1 / self.ranks if self.run.averages else 1
        zeros = torch.zeros_like(self.weights[name], dtype=self.dtype)
        by_rank = [
            [gradients[micro_step, rank].get(name, zeros) for micro_step in range(run.accumulation)]
            for rank in range(self.ranks)
        ]
        if run.stage < 2 and run.accumulation > 1:  # a rank adds up its own before it sends any
            add = partial(torch.add, alpha=share)
            return self._sum(
                name, [reduce(add, own[1:], own[0].float() * share) for own in by_rank]
            )
        sums = [self._sum(name, [g * share for g in each]) for each in zip(*by_rank, strict=True)]
        return sum(total.float() for total in sums)

    def _sum(self, name, terms):
        if not self.run.gradients:
            return sum(term.float() for term in terms).to(terms[0].dtype)
        sent = [self._send((name, "own", rank), term) for rank, term in enumerate(terms)]
        if (size := self.run.hpz) > 1:
            groups = [sum(sent[first : first + size]) for first in range(0, self.ranks, size)]
            sent = [self._send((name, "group", index), each) for index, each in enumerate(groups)]
        total = self._send((name, "sum"), sum(sent)) if self.run.stage == 0 else sum(sent)
        return total.to(terms[0].dtype)

    def _send(self, key, values):
        if not self.run.loco:
            return rounded(values, "int4")
        blocks = F.pad(values.float().flatten(), (0, -values.numel() % BLOCK)).view(-1, BLOCK)
        error = self.errors.get(key, torch.zeros_like(blocks))
        is_used = blocks.any(1, keepdim=True)
        wanted = blocks + error * is_used * self.scale
        sent = rounded(wanted, "int4")
        weight = is_used * (1 - self.run.loco["err_beta"])
        self.errors[key] = rounded(error.lerp((wanted - sent) / self.scale, weight), "int8")
        return sent.flatten()[: values.numel()].view(values.shape)


def reference_weights(run, ranks):
    threads, reference = torch.get_num_threads(), Reference(run, ranks)
    torch.set_num_threads(1)  # as on the ranks
    try:
        for step in range(run.steps):
            reference.step(step)
    finally:
        torch.set_num_threads(threads)
    return reference.weights


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
