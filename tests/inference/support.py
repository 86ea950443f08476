"""A small model that generates, and the plain model's answers."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero.errors import AnyzeroWarning
from tests.support.models import VOCABULARY, Block


class Generator(nn.Module):
    """It has a tied head, a buffer that is saved, and a sequence that grows with each token."""

    def __init__(self, width=19, depth=4):
        super().__init__()
        self.embed, self.drop = nn.Embedding(VOCABULARY, width), nn.Dropout(0.5)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", 3 * torch.randn(32, width))

    def forward(self, tokens):
        x = self.drop(self.embed(tokens).cumsum(1).sin() + self.positions[: tokens.shape[1]])
        for block in self.blocks:
            x = block(x)
        return self.head(x[:, -1])

    @torch.no_grad()
    def generate(self, tokens, count=6):
        for _ in range(count):
            tokens = torch.cat([tokens, self(tokens).argmax(-1, keepdim=True)], 1)
        return tokens


def new_model(seed=0, device="cpu", **sizes):
    torch.manual_seed(seed)
    with torch.device(device):
        return Generator(**sizes)


def prompt(seed=0):
    return torch.randint(VOCABULARY, (2, 3), generator=torch.Generator().manual_seed(seed))


def warns(match):
    """Only rank 0 speaks."""
    return nullcontext() if dist.get_rank() else pytest.warns(AnyzeroWarning, match=match)


def assert_answers_as(model, plain, seed=0, count=6):
    """The same greedy tokens and logits."""
    tokens, plain = prompt(seed), plain.eval()
    on_device = tokens.to(model.positions.device)
    assert torch.equal(model.generate(on_device, count).cpu(), plain.generate(tokens, count))
    with torch.no_grad():
        torch.testing.assert_close(model(on_device).cpu(), plain(tokens))
