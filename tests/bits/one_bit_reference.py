"""A small job for the 1-bit optimizers, and one process that rounds where its ranks do.

One flipped sign would soon part two runs, so the reference must match to the bit. It therefore
does its arithmetic in the same order, and the model's gradients add up exactly in any order.
"""

import copy
import math
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import anyzero
from anyzero.hal.accelerator import get_host_accelerator
from anyzero.hal.accelerator.interface import builder_for
from anyzero.hal.ops import BlockFormat, CodecBuilder
from tests.support.parity import weights_of

BLOCK, ROWS, SEEN_EARLY = 128, 61, 40
LR, BETAS, EPS, DECAY = 0.01, (0.9, 0.95), 1e-8, 0.1
WARM_UP, STEPS = 3, 16
PARAMS = {
    "OneBitAdam": {"freeze_step": WARM_UP},
    "OneBitLamb": {"freeze_step": WARM_UP, "coeff_beta": 0.5},
    "ZeroOneAdam": {
        "var_freeze_step": 6,
        "var_update_scaler": 2,
        "local_step_scaler": 2,
        "local_step_clipper": 4,
    },
}
EXACT_STEPS = {"OneBitAdam": [1, 2, 3], "OneBitLamb": [1, 2, 3], "ZeroOneAdam": [1, 2, 4, 6]}
LOCAL_STEPS, MEETINGS = range(9, STEPS + 1), [10, 12, 16]
"""0/1 Adam's, by those params."""


class Model(nn.Module):
    """It has a scalar, a layer that only some batches use, and one that none does."""

    def __init__(self):
        super().__init__()
        self.embed, self.hidden = nn.Embedding(ROWS, 19), nn.Linear(19, 23)
        self.rare, self.idle, self.head = nn.Linear(23, 23), nn.Linear(3, 3), nn.Linear(23, ROWS)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, tokens, uses_rare):
        x = self.hidden(self.embed(tokens[:, :-1])).tanh()
        logits = self.head(x + self.rare(x) if uses_rare else x) * self.gain
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def on_a_grid(model):
    """Its gradients become multiples of 3/4096, which two or three ranks average exactly."""
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: (gradient * 1024).round() * (3 / 4096))
    return model


def batch_for(step, micro_step, rank, device="cpu"):
    """Some rows are first seen after the warm-up, and so is the rare layer, on one rank."""
    generator = torch.Generator().manual_seed(10_000 * step + 100 * micro_step + rank)
    tokens = torch.randint(SEEN_EARLY if step < 7 else ROWS, (3, 8), generator=generator)
    return tokens.to(device), rank == 0 and step in (5, 7, 8, 9, 11, 13, 14)


@dataclass(frozen=True)
class Job:
    name: str
    accumulation: int = 1
    clipping: float = 0.3
    bf16: bool = False
    extra_config: dict = field(default_factory=dict)

    def new_model(self):
        torch.manual_seed(0)
        return Model()

    def config(self):
        params = {"lr": LR, "betas": BETAS, "eps": EPS, "weight_decay": DECAY, **PARAMS[self.name]}
        return {
            "train_micro_batch_size_per_gpu": 3,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": self.clipping,
            "bf16": {"enabled": self.bf16},
            "optimizer": {"type": self.name, "params": params},
            **self.extra_config,
        }

    def new_engine(self):
        return anyzero.initialize(model=on_a_grid(self.new_model()), config=self.config())[0]


def run_steps(engine, first, last):
    norms = []
    for step in range(first, last + 1):
        for micro_step in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(*batch_for(step, micro_step, engine.global_rank, engine.device)))
            engine.step()
        norms.append(engine.get_global_grad_norm())
    return norms


def train(job):
    engine = job.new_engine()
    norms = run_steps(engine, 1, STEPS)
    return weights_of(engine), norms


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_matches_reference(job, results):
    """The reference clips by the norms that the ranks reported, which must be near the true."""
    _, norms = results[0]
    expected, true_norms = Reference(job, len(results)).train(norms)
    for step, (norm, true) in enumerate(zip(norms, true_norms, strict=True), 1):
        tolerance = 1e-5 if step in EXACT_STEPS[job.name] else 0.08
        assert math.isclose(norm, true, rel_tol=tolerance), f"step {step}: {norm}, not {true}"
    for weights, own_norms in results:
        assert own_norms == norms
        assert_same(weights, expected)


def rounded(blocks, element):
    codec, format = builder_for(get_host_accelerator(), CodecBuilder).load(), BlockFormat(element)
    records = torch.empty(format.nbytes(blocks.numel()), dtype=torch.uint8)
    codec.encode(blocks.flatten(), records, format)
    codec.decode(records, (result := torch.empty_like(blocks)).view(-1), format)
    return result


class Reference:
    """Every rank's copy of the model, in one process. It knows nothing of flats or shards."""

    def __init__(self, job, ranks):
        self.job, self.ranks = job, ranks
        self.models = [job.new_model() for _ in range(ranks)]
        self.errors = defaultdict(float)
        self.states = {
            name: SimpleNamespace(
                weights=[model.get_parameter(name).detach() for model in self.models],
                momenta=[torch.zeros_like(p) for _ in range(ranks)],
                variance=torch.zeros_like(p),
                exact_steps=0,
                start=None,
                rates=0.0,
                trust=torch.tensor(0.0),
                factor=torch.tensor(1.0),
            )
            for name, p in self.models[0].named_parameters()
        }

    def train(self, reported_norms):
        true_norms = []
        for step, norm in enumerate(reported_norms, 1):
            terms = self.terms_of_the_mean_gradient(step)
            means = [sum(each).float().flatten() for each in terms.values()]
            true_norms.append(torch.cat(means).norm().item())
            limit = self.job.clipping or math.inf
            clip = (limit / (torch.tensor([norm]) + 1e-6)).clamp(max=1)[0]
            for name, each in terms.items():
                self.step(name, step, each, clip)
            for name, state in self.states.items():
                if state.start is not None and step in MEETINGS:
                    self.meet(name, state)
        return {name: state.weights[0] for name, state in self.states.items()}, true_norms

    def terms_of_the_mean_gradient(self, step):
        terms, job = {}, self.job
        for rank, masters in enumerate(self.models):
            model = copy.deepcopy(masters)
            on_a_grid(model.bfloat16() if job.bf16 else model)
            for micro_step in range(job.accumulation):
                (model(*batch_for(step, micro_step, rank)) / job.accumulation).backward()
            for name, p in model.named_parameters():
                if p.grad is not None:
                    terms.setdefault(name, [torch.zeros_like(p)] * self.ranks)
                    terms[name][rank] = p.grad / self.ranks
        return terms

    def step(self, name, step, terms, clip):
        state, exact_steps = self.states[name], EXACT_STEPS[self.job.name]
        own = [term.float() * (clip * self.ranks) for term in terms]
        if state.exact_steps < sum(each <= step for each in exact_steps):
            is_reduced_in_backward = step in exact_steps
            mean = sum(terms).float() * clip if is_reduced_in_backward else sum(own) / self.ranks
            self.exact_step(state, mean)
            return
        root = state.variance.sqrt() + EPS
        limit = 4 * math.sqrt(self.ranks / (1 - BETAS[1] ** state.exact_steps))
        directions = [
            (momentum / root).lerp((gradient / root).clamp(-limit, limit), 1 - BETAS[0])
            for momentum, gradient in zip(state.momenta, own, strict=True)
        ]
        if self.job.name == "ZeroOneAdam" and step in LOCAL_STEPS:
            start = state.weights[0] if state.start is None else state.start
            state.start, state.rates = start * (1 - LR * DECAY), state.rates + LR
        else:
            directions = [self.average_signs(name, directions)] * self.ranks
        if self.job.name == "OneBitLamb":
            self.frozen_lamb_step(state, directions[0], root)
        else:
            self.adam_step(state, directions)
        state.momenta = [direction * root for direction in directions]

    def exact_step(self, state, gradient):
        state.exact_steps += 1
        state.momenta = [state.momenta[0].lerp(gradient, 1 - BETAS[0])] * self.ranks
        state.variance.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        direction = state.momenta[0] / (state.variance.sqrt() + EPS)
        if self.job.name != "OneBitLamb":
            self.adam_step(state, [direction] * self.ranks)
            return
        direction = direction.add(state.weights[0], alpha=DECAY)
        ratio = (state.weights[0].norm() / direction.norm()).clamp(0.01, 10)
        state.trust, state.fresh = state.trust.lerp(ratio, 0.5), state.variance.clone()
        for weights in state.weights:
            weights.sub_(direction * ratio, alpha=LR)

    def adam_step(self, state, directions):
        for weights, direction in zip(state.weights, directions, strict=True):
            weights.mul_(1 - LR * DECAY).sub_(direction, alpha=LR)

    def frozen_lamb_step(self, state, direction, root):
        gradient = (direction * root).sub(state.momenta[0], alpha=BETAS[0]) / (1 - BETAS[0])
        state.fresh.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        decayed = direction.add(state.weights[0], alpha=DECAY)
        share = (direction.norm() / decayed.norm()).clamp(max=1)
        factor = ((root / (state.fresh.sqrt() + EPS)).max() * share + (1 - share)).clamp(0.5, 4)
        state.factor = factor.clamp(state.factor * 0.9, state.factor * 1.1)
        for weights in state.weights:
            weights.sub_(decayed * (state.trust * state.factor), alpha=LR)

    def meet(self, name, state):
        mean = self.average_signs(name, [(state.start - w) / state.rates for w in state.weights])
        for weights in state.weights:
            weights.copy_(state.start.sub(mean, alpha=state.rates))
        state.momenta = [mean * (state.variance.sqrt() + EPS)] * self.ranks
        state.start, state.rates = None, 0.0

    def average_signs(self, name, values):
        """Each rank rounds its term, and the sum is rounded again. A short block repeats itself."""
        count = values[0].numel()
        whole, rest = count - count % BLOCK, count % BLOCK
        places = [*range(whole), *(whole + index % rest for index in range(BLOCK) if rest)]
        terms = [(each * (1 / self.ranks)).flatten()[places].view(-1, BLOCK) for each in values]
        total = sum(self.send((name, rank), term) for rank, term in enumerate(terms))
        return self.send((name, "sum"), total).flatten()[:count].view(values[0].shape)

    def send(self, sender, blocks):
        is_used, error = blocks.ne(0).any(1, keepdim=True), self.errors[sender]
        wanted = blocks + error * is_used
        sent = rounded(wanted, "sign")
        self.errors[sender] = rounded(torch.where(is_used, wanted - sent, error), "int8")
        return sent
