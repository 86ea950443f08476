"""Things that ordinary models do, and that release weights at the wrong time in a naive engine."""

from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from types import SimpleNamespace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models import Block, LanguageModel


class Checkpointed(LanguageModel):
    def __init__(self, reentrant, frozen=False):
        super().__init__()
        self.reentrant = reentrant
        for block in self.blocks:
            block.up.requires_grad_(not frozen)
        self.regions = [[block] for block in self.blocks]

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
    @property
    def outsiders(self):
        return self.blocks[0].up.weight, self.embed.weight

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
    hidden: object


class Slotted:
    __slots__ = ("hidden",)

    def __init__(self, hidden):
        self.hidden = hidden


def in_a_cycle(hidden):
    box = SimpleNamespace(hidden=hidden, owner=nn.Identity())
    box.itself = box
    return box


BOXES = [
    (Boxed, attrgetter("hidden")),
    (lambda x: {"state": [x]}, lambda box: box["state"][0]),
    (Slotted, attrgetter("hidden")),
    (in_a_cycle, attrgetter("hidden")),
    (lambda x: {x}, set.pop),
    (lambda x: Boxed(deque([Slotted(x)])), lambda box: box.hidden[0].hidden),
]


class BoxingBlock(Block):
    def forward(self, x, box):
        return box(super().forward(x))


class UnusualOutputs(LanguageModel):
    def __init__(self):
        super().__init__(depth=12, block=BoxingBlock)

    def body(self, x):
        for block, (box, unbox) in zip(self.blocks, BOXES * 2, strict=True):
            x = unbox(block(x, box))
        return x


class OutputsInClosures(UnusualOutputs):
    def body(self, x):
        for block in self.blocks:
            x = block(x, lambda hidden: lambda: hidden)()
        return x


class StashingBlock(Block):
    def forward(self, x, stash):
        output = super().forward(x)
        stash(self, self.up(x).square().mean())
        return output


class StashedLoss(LanguageModel):
    """As a mixture of experts keeps its routers' losses."""

    def __init__(self):
        super().__init__(block=StashingBlock)

    def body(self, x):
        for block in self.blocks:
            x = block(x, self.stash)
        return x

    def stash(self, block, penalty):
        block.up.penalties = [penalty]

    def penalties(self):
        return [vars(block.up).pop("penalties")[0] for block in self.blocks]

    def forward(self, tokens):
        return super().forward(tokens) + sum(self.penalties())


class LossInAGlobal(StashedLoss):
    collected: ClassVar = []

    def stash(self, block, penalty):
        self.collected.append(penalty)

    def penalties(self):
        return [self.collected.pop() for _ in self.blocks]


class HookedFeatures(LanguageModel):
    """The loss uses what hooks saw inside two blocks, and the outputs of neither."""

    def body(self, x):
        seen = []
        with (
            self.blocks[3].up.register_forward_hook(lambda *call: seen.append(call[2])),
            self.blocks[5].down.register_forward_pre_hook(lambda *call: seen.append(call[1][0])),
        ):
            self.blocks[3](x)
            self.blocks[5](self.blocks[4](self.blocks[1](self.blocks[0](x))))
        return (seen[0] + seen[1])[..., :19]


class LeakingBlock(Block):
    def forward(self, x, leak):
        leak(inner := self.up(self.norm(x)))
        return self.down(inner)


class LeakedFeatures(LanguageModel):
    def __init__(self):
        super().__init__(block=LeakingBlock)

    def body(self, x):
        leaked = []
        for block in self.blocks:
            block(x, lambda inner: leaked.append(inner))
            x = x + leaked.pop()[..., :19].tanh()
        return x


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return x * weight + bias

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1)), gradient.sum((0, 1))


class CustomFunction(LanguageModel):
    def __init__(self):
        super().__init__(depth=8)

    @property
    def outsiders(self):
        return self.blocks[4].norm.weight, self.blocks[2].down.bias

    def body(self, x):
        return super().body(Affine.apply(x, *self.outsiders))


class AdaptedBlock(Block):
    def __init__(self, width):
        super().__init__(width)
        self.bfloat16().requires_grad_(False)
        self.into, self.out_of = nn.Linear(width, 3), nn.Linear(3, width)

    def forward(self, x):
        return super().forward(x.bfloat16()).float() + self.out_of(self.into(x))


class QuantisedBlock(Block):
    def __init__(self, width):
        super().__init__(width)
        codes = torch.randint(-127, 127, (width, width), dtype=torch.int8)
        self.codes = nn.Parameter(codes, requires_grad=False)

    def forward(self, x):
        return super().forward(x + x @ self.codes.to(x.dtype) / 1000)


class Lookups(LanguageModel):
    def __init__(self, sparse):
        super().__init__()
        self.sparse, self.head.weight = sparse, nn.Parameter(self.embed.weight.clone())

    def forward(self, tokens):
        self.embed.sparse = self.sparse and tokens.is_cpu  # the simulator has no sparse tensors
        return super().forward(tokens)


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

    @property
    def outsiders(self):
        return [self.positions.table]

    def body(self, x):
        positions = self.positions(x.shape[1])
        return self.layers(super().body(x)) * positions


class HeldParameters(LanguageModel):
    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList(torch.rand(19) + 0.5 for _ in range(2))
        self.blocks.shift = nn.Parameter(torch.randn(19))
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(19, 19))
        self.recurrent = nn.RNN(19, 19, batch_first=True)

    @property
    def outsiders(self):
        return [self.blocks.shift]

    def body(self, x):
        x = super().body(x * self.gains[0]) + self.blocks.shift
        return self.recurrent(self.mix(x))[0] * self.gains[1]


class FrozenNormsInPairs(LanguageModel):
    def __init__(self):
        super().__init__(depth=12)
        for block in self.blocks:
            block.norm.requires_grad_(False)
        self.regions = [self.blocks[first : first + 2] for first in range(0, 12, 2)]

    def body(self, x):
        for region in self.regions:
            x = checkpoint(nn.Sequential(*region), x, use_reentrant=False)
        return x


class TwiceUnderAutocast(LanguageModel):
    def body(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            super().body(x)
            return super().body(x).float()


class GradientPenalty(LanguageModel):
    def body(self, x):
        y = super().body(x)
        (slope,) = torch.autograd.grad(y.square().mean(), x, create_graph=True)
        return y + 50 * slope
