"""Small models whose sizes divide by nothing. Each maps a batch to its loss."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 37


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width + 1), nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class LanguageModel(nn.Module):
    """It has more same-shaped blocks than there are buffers, and a head tied to its embedding."""

    def __init__(self, width=19, depth=6, block=Block):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, tokens):
        logits = self.logits(self.body(self.embed(tokens[:, :-1])))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def logits(self, x):
        return self.head(self.norm(x))


def tokens_for(step, micro_step, rank):
    generator = torch.Generator().manual_seed(10_000 * step + 100 * micro_step + rank)
    return torch.randint(VOCABULARY, (3, 8), generator=generator)
