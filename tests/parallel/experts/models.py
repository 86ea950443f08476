"""Small mixtures of experts in plain PyTorch, whose routing a test can choose."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.parallel.support import Job, tokens_for

VOCABULARY, WIDTH = 61, 8


class Stacked(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.num_experts = experts
        self.up = nn.Parameter(0.3 * torch.randn(experts, WIDTH, 12))
        self.down = nn.Parameter(0.3 * torch.randn(experts, 12, WIDTH))

    def forward(self, x, choices, weights):
        output = torch.zeros_like(x)
        for expert in range(self.num_experts):
            rows, places = torch.where(choices == expert)
            result = (x[rows] @ self.up[expert]).tanh() @ self.down[expert]
            output = output.index_add(0, rows, result * weights[rows, places, None])
        return output


class StackedWithChild(Stacked):
    """A rank whose experts have no tokens never calls the child, which ZeRO would gather."""

    def __init__(self, experts):
        super().__init__(experts)
        self.inner = nn.Sequential(nn.Linear(WIDTH, 500), nn.Linear(500, WIDTH))

    def forward(self, x, choices, weights):
        return super().forward(self.inner(x), choices, weights)


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 12), nn.Tanh(), nn.Linear(12, WIDTH))


def by_router(scores, tokens):
    return scores.topk(min(2, scores.shape[1])).indices


def to_one_expert(scores, tokens):
    return torch.ones_like(tokens).unsqueeze(1)


def by_token(scores, tokens):
    return (tokens % scores.shape[1]).unsqueeze(1)


class Mixture(nn.Module):
    def __init__(self, kind, experts, choose):
        super().__init__()
        self.kind, self.choose = kind, choose
        self.router = nn.Linear(WIDTH, experts)
        if kind.startswith("stacked"):
            self.experts = (Stacked if kind == "stacked" else StackedWithChild)(experts)
        else:
            self.experts = nn.ModuleList(mlp() for _ in range(experts))
        self.shared_experts = mlp()

    def forward(self, x, tokens):
        scores = self.router(x).softmax(-1)
        choices = self.choose(scores, tokens)
        weights = scores.gather(1, choices)
        if isinstance(self.experts, Stacked):
            return self.experts(x, choices, weights) + self.shared_experts(x)
        output = 0 * weights.sum() + torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, places = torch.where(choices == index)
            if len(rows) or self.kind == "listed, calling all":
                output.index_add_(0, rows, expert(x[rows]).mul_(weights[rows, places, None]))
        return output + self.shared_experts(x)


class Block(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), Mixture(*arguments)

    def forward(self, x, tokens):
        return x + self.mlp(self.norm(x), tokens)


class Model(nn.Module):
    def __init__(self, kind, experts=4, choose=by_router, reentrant=None, trained="", depth=2):
        """`trained` is in the names of what is not frozen. `reentrant` asks for checkpoints."""
        super().__init__()
        self.reentrant = reentrant
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block(kind, experts, choose) for _ in range(depth))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(trained in name)

    def forward(self, tokens):
        tokens = tokens.flatten()
        x = self.embedding(tokens)
        for layer in self.layers:
            if self.reentrant is None:
                x = layer(x, tokens)
            else:
                x = checkpoint(layer, x, tokens, use_reentrant=self.reentrant)
        return self.head(x)

    @torch.no_grad()
    def generate(self, tokens, count):
        for _ in range(count):
            tokens = torch.cat([tokens, self(tokens)[-1:].argmax(-1)])
        return tokens


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens), tokens.flatten(), reduction="sum") / 20


def ragged_tokens(step, micro_step, rank):
    """Of different lengths. At each step, one rank has none."""
    return tokens_for(step, micro_step, rank)[:, : 3 * ((rank + step) % 4)]


def tokens_of_few_experts(step, micro_step, rank):
    """`by_token`, with four experts: some that only one copy uses, and some that none does."""
    return tokens_for(step, micro_step, rank) // 8 * 4 + (step if rank == 0 else 3 * (step == 0))


def section(size, **keys):
    return {"expert_parallel": {"autoep_size": size, **keys}}


def job(kind, size, config=None, model=None, **fields):
    named = section(size, moe_layer_pattern=r"layers\.\d+\.mlp")
    return Job(partial(Model, kind, **model or {}), named | (config or {}), loss=loss_of, **fields)
