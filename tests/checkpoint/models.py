"""A model with all that a state dict can hold. It imports no anyzero, so DeepSpeed can train it."""

import torch
from torch import nn

from tests.support.models import LanguageModel


class Counter(nn.Module):
    """It has extra state, a buffer that differs by rank, and one that is not saved."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("scratch", torch.zeros(3), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.mean += x.detach().float().mean()
        return x

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Awkward(LanguageModel):
    """Tied and frozen weights, a parameter with no dimensions, and an fp32 table."""

    def __init__(self, dropout=0.0, depth=2, width=19):
        super().__init__(width, depth)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.dropout, self.counter = nn.Dropout(dropout), Counter()
        self.register_buffer("table", torch.rand(width))
        self.blocks[0].up.weight.requires_grad_(False)

    def body(self, x):
        x = self.dropout(x + self.table.to(x.dtype))
        return self.counter(super().body(x)) * self.gain


def new_model(seed=0, **sizes):
    torch.manual_seed(seed)
    return Awkward(**sizes)


def two_groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices, vectors = [p for p in trained if p.dim() > 1], [p for p in trained if p.dim() <= 1]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 0.02}]


# With eps as large as the gradients, Adam does not hide wrong moments.
ADAMW = {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1}
GLOBAL_BATCH = 6


def batch(step, rank=0, ranks=1):
    """A rank's rows of a global batch that does not depend on the number of ranks."""
    generator = torch.Generator().manual_seed(step)
    return torch.randint(37, (GLOBAL_BATCH, 8), generator=generator).chunk(ranks)[rank]


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
