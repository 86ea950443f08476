"""Things that ordinary models do, and that release weights at the wrong time in a naive engine."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models import Block, LanguageModel
from tests.support.parity import Recipe, adamw, assert_matches_reference, train_each
from tests.support.ranks import GLOO, TRANSPORTS, run_ranks
from tests.zero.test_memory import block_and_root_bytes, watch_gathered_bytes


class Checkpointed(LanguageModel):
    def __init__(self, reentrant, frozen=False):
        super().__init__()
        self.reentrant = reentrant
        for block in self.blocks:
            block.up.requires_grad_(not frozen)

    def body(self, x):
        for block in [*self.blocks, self.blocks[0]]:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


class PartlyFrozen(LanguageModel):
    def __init__(self):
        super().__init__()
        self.blocks[2].requires_grad_(False)
        self.blocks[4].norm.requires_grad_(False)


class UnusedParameters(LanguageModel):
    def __init__(self):
        super().__init__()
        self.spare, self.blocks[1].spare = nn.Linear(5, 5), nn.Linear(3, 3)
        self.nothing = nn.Parameter(torch.empty(0))

    def body(self, x):
        return self.blocks[1](self.blocks[1](self.blocks[3](x)))


class ReadsFromOutside(LanguageModel):
    def body(self, x):
        x = self.blocks[0](x)
        x = x + F.linear(x, self.blocks[0].up.weight)[..., : self.blocks[5].down.weight.shape[0]]
        return super().body(x)

    def logits(self, x):
        return x @ self.embed.weight.T


class Attention(nn.TransformerEncoderLayer):
    def __init__(self, width):
        super().__init__(width, nhead=1, dim_feedforward=23, dropout=0, batch_first=True)


@dataclass
class Boxed:
    hidden: dict


class BoxingBlock(Block):
    def forward(self, x, box):
        return box(hidden={"state": [super().forward(x)]})


class UnusualOutputs(LanguageModel):
    def __init__(self):
        super().__init__(block=BoxingBlock)

    def body(self, x):
        for block, box in zip(self.blocks, [Boxed, SimpleNamespace] * 3, strict=True):
            x = block(x, box).hidden["state"][0]
        return x


class StashingBlock(Block):
    def forward(self, x):
        output = super().forward(x)
        self.penalty = self.up(x).square().mean()
        return output


class StashedLoss(LanguageModel):
    def __init__(self):
        super().__init__(block=StashingBlock)

    def forward(self, tokens):
        return super().forward(tokens) + sum(vars(block).pop("penalty") for block in self.blocks)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(90, 19))

    def forward(self, length):
        return self.table[:length]


class ViewsAndInPlace(LanguageModel):
    def __init__(self):
        super().__init__()
        self.positions = Positions()
        self.layers = nn.Sequential(nn.Linear(19, 81), nn.ReLU(inplace=True), nn.Linear(81, 19))

    def body(self, x):
        positions = self.positions(x.shape[1])
        return self.layers(super().body(x)) * positions


class HeldParameters(LanguageModel):
    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList(torch.rand(19) + 0.5 for _ in range(2))
        self.blocks.shift = nn.Parameter(torch.randn(19))
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(19, 19))
        self.recurrent = nn.GRU(19, 19, batch_first=True)

    def body(self, x):
        x = super().body(x * self.gains[0]) + self.blocks.shift
        return self.recurrent(self.mix(x))[0] * self.gains[1]


class FrozenNormsInPairs(LanguageModel):
    def __init__(self):
        super().__init__(depth=12)
        for block in self.blocks:
            block.norm.requires_grad_(False)

    def body(self, x):
        for first in range(0, 12, 2):
            x = checkpoint(nn.Sequential(*self.blocks[first : first + 2]), x, use_reentrant=False)
        return x


class TwiceUnderAutocast(LanguageModel):
    def body(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            super().body(x)
            return super().body(x).float()


class GradientPenalty(LanguageModel):
    def body(self, x):
        y = super().body(x)
        (slope,) = torch.autograd.grad(y.square().mean(), x, create_graph=True)
        return y + 50 * slope


CHECKPOINTED = {
    "reentrant": partial(Checkpointed, reentrant=True),
    "non-reentrant-frozen": partial(Checkpointed, reentrant=False, frozen=True),
    "non-reentrant-pairs": FrozenNormsInPairs,
}
MODELS = {
    **CHECKPOINTED,
    "frozen": PartlyFrozen,
    "unused": UnusedParameters,
    "read-from-outside": ReadsFromOutside,
    "attention": partial(LanguageModel, block=Attention),
    "unusual-outputs": UnusualOutputs,
    "stashed-loss": StashedLoss,
    "views-and-in-place": ViewsAndInPlace,
    "held-and-parametrised": HeldParameters,
    "gradient-penalty": GradientPenalty,
}


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_it_matches_the_reference(model, transport):
    recipe = Recipe(model=model, optimizer=adamw, clipping=0.5)
    results = run_ranks(2, train_each, recipe, [0, 1, 2, 3], env=TRANSPORTS[transport])
    assert_matches_reference(recipe, results)


def test_a_second_forward_under_one_autocast_does_not_reuse_a_released_cast():
    recipe = Recipe(model=TwiceUnderAutocast, steps=1)
    assert_matches_reference(recipe, run_ranks(2, train_each, recipe, [3]))


@pytest.mark.parametrize("name", [*CHECKPOINTED, "frozen"])
def test_it_does_not_pass_by_staying_gathered(name):
    block, root = block_and_root_bytes(MODELS[name](), size=4)
    for peaks in run_ranks(2, watch_gathered_bytes, Recipe(model=MODELS[name]), env=GLOO):
        assert max(gathered for gathered, _ in peaks) <= root + 3 * block
