"""Small plain models, each with one habit that makes it hard to cut into stages."""

import random
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyzero

WORDS, WIDTH, DEPTH = 61, 8, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, scale=1.0):
        return x + scale * self.outer(self.inner(x).tanh())


def loss_of(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Plain(nn.Module):
    """Its head is registered before its blocks, and its mask reaches each of them."""

    block = Block

    def __init__(self):
        super().__init__()
        self.head, self.embed = nn.Linear(WIDTH, WORDS), nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(self.block() for _ in range(DEPTH))

    def forward(self, input_ids, labels):
        x, mask = self.embed(input_ids), (input_ids % 5 > 0).unsqueeze(-1)
        for block in self.blocks:
            x = block(x, mask)
        return loss_of(self.head(x), labels)


class Skips(Plain):
    """A U-Net's skips, and one from the embedding to the head."""

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        first, skips = x * 2, []
        for number, block in enumerate(self.blocks):
            if number < DEPTH // 2:
                skips.append(x)
            else:
                x = x + skips.pop()
            x = block(x)
        return {"loss": loss_of(self.head(x + first), labels)}


class OwnParameters(Plain):
    """The root has parameters, one of them for every block, and ties its head by hand."""

    def __init__(self):
        super().__init__()
        del self.head
        self.positions = nn.Parameter(torch.randn(16, WIDTH))
        self.gains, self.bias = nn.Parameter(torch.rand(DEPTH)), nn.Parameter(torch.rand(WORDS))

    def forward(self, input_ids, labels):
        x = self.embed(input_ids) + self.positions[: input_ids.shape[1]]
        for number in range(len(self.blocks)):
            x = self.blocks[number](x) * self.gains[number]
        logits = x @ self.embed.weight.T / self.positions.shape[1] + self.bias
        return loss_of(logits, labels), logits


class SideModules(Plain):
    """A list of norms beside the blocks, a block that every round shares, and a learned input."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(DEPTH))
        self.common, self.condition = Block(), nn.Embedding(WORDS, 1)

    def forward(self, input_ids, labels):
        x, scale = self.embed(input_ids), self.condition(input_ids).sigmoid()
        for block, norm in zip(self.blocks, self.norms, strict=True):
            x = self.common(block(norm(x), scale=scale))
        return loss_of(self.head(x), labels)


@dataclass
class State:
    hidden: torch.Tensor
    penalties: list


class Reporting(Block):
    def forward(self, x, state):
        x = super().forward(x)
        self.stashed = x.square().mean()
        state.penalties.append(x.abs().mean())
        state.hidden = state.hidden + x
        return x, None, {"spread": x.std()}


class GatheredLosses(Plain):
    """Each block adds to the loss through its output, its argument and its attribute."""

    block = Reporting

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        state, total = State(x, []), torch.zeros(())
        for block in self.blocks:
            x, _, report = block(x, state)
            total += report["spread"]
        total = total + sum(state.penalties) + sum(block.stashed for block in self.blocks)
        return loss_of(self.head(x + state.hidden), labels) + 0.1 * total


class InPlace(Plain):
    """It changes its batch, fills a tensor of its own, and branches on a value."""

    def forward(self, input_ids, labels):
        input_ids, kept = input_ids.sub_(1), torch.zeros(DEPTH, *input_ids.shape, WIDTH)
        x = self.embed(input_ids)
        for number, block in enumerate(self.blocks):
            x = block(x)
            x *= 0.5 if x.mean().item() > 0 else 0.75
            kept[number].copy_(x)
        return loss_of(self.head(kept.sum(0)), (input_ids + 1) % WORDS)


class Checkpointed(Plain):
    def __init__(self, way):
        super().__init__()
        self.way = way

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        run = partial(checkpoint, use_reentrant=self.way == "reentrant")
        for block in self.blocks:
            x = (anyzero.checkpointing.checkpoint if self.way == "ours" else run)(block, x)
        return loss_of(self.head(x), labels)


class Chain(nn.Module):
    """A Sequential of unlike layers, with batch statistics and an in-place activation."""

    def __init__(self):
        super().__init__()
        layers = [nn.Embedding(WORDS, WIDTH), nn.Flatten(0, 1), Block(), nn.ReLU(inplace=True)]
        layers += [Block(), nn.BatchNorm1d(WIDTH), Block(), Block(), nn.Linear(WIDTH, WORDS)]
        self.layers = nn.Sequential(*layers)

    def forward(self, input_ids, labels):
        return F.cross_entropy(self.layers(input_ids), labels.flatten())


class Nested(nn.Module):
    """Two lists, of which one holds pairs, and neither is called by the root."""

    def __init__(self):
        super().__init__()
        self.decoder, self.embed = Plain(), nn.Embedding(WORDS, WIDTH)
        self.pairs = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))

    def encode(self, input_ids):
        x = self.embed(input_ids)
        for first, second in self.pairs:
            x = second(first(x))
        return x.mean(-1).sigmoid().mean()

    def forward(self, input_ids, labels):
        weight = self.encode(input_ids)
        return weight * self.decoder(input_ids, labels)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -0.5 * gradient


class Hooked(Plain):
    """Hooks change its blocks' inputs, outputs and gradients, and so does the code between them."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.register_forward_pre_hook(lambda _, args: (args[0] * 0.9,))
            block.register_forward_hook(lambda _, args, output: output + 0.1 * args[0])
            block.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 1.5,))

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = Reversed.apply(block(x))
            x.register_hook(lambda gradient: gradient * 1.2)
        return loss_of(self.head(x), labels)


class Counting(Block):
    is_long = False

    def forward(self, x):
        self.is_long = x.shape[1] > 8
        return super().forward(x)


class Stateful(Plain):
    """It keeps a counter and two running means, and its loss reads a flag of each block's."""

    block, calls = Counting, 0

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))
        self.register_buffer("spread", torch.ones(WIDTH))

    def forward(self, input_ids, labels):
        self.calls += 1
        x = self.embed(input_ids)
        self.centre.lerp_(x.detach().mean((0, 1)), 0.5)
        self.spread = (self.spread + x.detach().std((0, 1))) / 2
        x = (x - self.centre) / self.spread
        for block in self.blocks:
            x = block(x)
        weight = 1 + sum(block.is_long for block in self.blocks)
        return loss_of(self.head(x), labels) * weight / (4 + self.calls)


class Counted(Plain):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, input_ids, labels):
        self.calls += 1
        return super().forward(input_ids, labels) / self.calls


def frozen_start():
    model = Plain()
    for module in (model.embed, *model.blocks[:3]):
        module.requires_grad_(False)
    return model


class Noisy(Plain):
    """It draws noise before its first block, and its loss is 0 only if the last sees the same."""

    def forward(self, input_ids, labels):
        noise = F.dropout(torch.rand(*input_ids.shape, WIDTH), 0.5) + random.random()
        x = self.embed(input_ids) * 0 + noise
        for block in self.blocks:
            x = block(x, 0.0)
        return (x - noise).abs().sum() + 0 * self.head(x).sum()


class Drawing(Block):
    """It notes what it draws from each generator."""

    def __init__(self):
        super().__init__()
        self.draws = []

    def forward(self, x, scale=1.0):
        for device in (x.device.type, "cpu"):
            self.draws.append((device, torch.rand((), dtype=torch.float64, device=device).item()))
        self.draws += [("python", random.random()), ("numpy", np.random.rand())]
        return super().forward(x, scale)


class Draws(Plain):
    block = Drawing


class Slow(Block):
    seconds = 0

    def forward(self, x, mask):
        time.sleep(self.seconds)
        return super().forward(x, mask)


class SlowStart(Plain):
    """Its first block takes longer than all the rest, which its shapes do not show."""

    block = Slow

    def __init__(self):
        super().__init__()
        self.blocks[0].seconds, self.blocks[1].seconds = 0.15, 0.05


class LateSkip(Plain):
    """Its skip is read only once `is_late` is set."""

    is_late = False

    def forward(self, input_ids, labels):
        x = first = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        return loss_of(self.head(x + first if self.is_late else x), labels)


class HiddenReuse(Plain):
    """It calls its embedding again at the end, by a name that planning cannot read."""

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x)
        return loss_of(self.head(x + self.get_submodule("embed")(labels)), labels)


PENALTIES = []


class Leaking(Block):
    def forward(self, x, mask):
        PENALTIES.append(x.square().mean())
        return super().forward(x, mask)


class GlobalLosses(Plain):
    block = Leaking

    def forward(self, input_ids, labels):
        PENALTIES.clear()
        return super().forward(input_ids, labels) + sum(PENALTIES)


class HookedFeatures(Plain):
    """Once `watch` is called, hooks keep its blocks' outputs for its loss."""

    def __init__(self, watches=True):
        super().__init__()
        self.features = {}
        if watches:
            self.watch()

    def watch(self):
        for block in self.blocks:
            block.register_forward_hook(lambda module, _, x: self.features.update({module: x}))

    def forward(self, input_ids, labels):
        self.features = {}
        return super().forward(input_ids, labels) + sum(x.mean() for x in self.features.values())


class Keeping(Plain):
    """Hooks keep a statistic of its first two blocks, with no gradient, in one of several ways."""

    count = 0

    def __init__(self, way, is_read):
        super().__init__()
        self.way, self.is_read = way, is_read
        self.by_block, self.total, self.by_kind = {}, torch.zeros(()), {}
        for block in self.blocks[:2] if is_read else self.blocks:
            block.register_forward_hook(self.keep)

    def keep(self, block, args, output):
        spread = output.detach().std()
        if self.way == "a global list":
            PENALTIES.append(spread.item())
        elif self.way == "a dict":
            self.by_block[block] = spread
        elif self.way == "a dict of lists":
            self.by_kind.setdefault("spread", []).append(spread)
        elif self.way == "a tensor":
            self.total.add_(spread)
        else:
            Keeping.count += 1

    def kept(self):
        lists = [PENALTIES, self.by_block.values(), *self.by_kind.values()]
        return sum(map(sum, lists)) + self.total + Keeping.count

    def forward(self, input_ids, labels):
        PENALTIES.clear()
        self.by_kind, Keeping.count = {}, 0
        loss = super().forward(input_ids, labels)
        return loss * self.kept() if self.is_read else loss


KEEPING = ("a global list", "a dict", "a dict of lists", "a tensor", "a class's attribute")
TABLES = {}


class Caching(Block):
    def forward(self, x, mask):
        if x.shape[1] not in TABLES:
            TABLES[x.shape[1]] = torch.linspace(0, 1, x.shape[1]).unsqueeze(-1)
        return super().forward(x + TABLES[x.shape[1]], mask)


class GlobalCache(Plain):
    """Whichever block first needs a table makes it for all."""

    block = Caching


class CallingBack(Block):
    def forward(self, x, report):
        report(x.square().mean())
        return super().forward(x)


class Closure(Plain):
    """Its blocks add to one of its forward's variables."""

    block = CallingBack

    def __init__(self, convert=torch.clone):
        super().__init__()
        self.convert = convert

    def forward(self, input_ids, labels):
        x, total = self.embed(input_ids), 0

        def report(penalty):
            nonlocal total
            total = total + self.convert(penalty)

        for block in self.blocks:
            x = block(x, report)
        return loss_of(self.head(x), labels) + total


class Feedback(Plain):
    """The end of each forward leaves a number or a tensor for the start of the next."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.scale = kind, kind(torch.ones(()))

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(x, self.scale)
        loss = loss_of(self.head(x), labels)
        self.scale = self.kind(1 / loss.detach())
        return loss


class OneCheckpoint(Plain):
    """All its blocks but the last are in one checkpoint."""

    def __init__(self, is_reentrant):
        super().__init__()
        self.is_reentrant = is_reentrant

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        x = checkpoint(self.run, x, use_reentrant=self.is_reentrant)
        return loss_of(self.head(self.blocks[-1](x)), labels)

    def run(self, x):
        for block in self.blocks[:-1]:
            x = block(x)
        return x


class SharedStatistics(Plain):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(10)

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        for block in self.blocks:
            x = block(self.norm(x))
        return loss_of(self.head(x), labels)


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, x):
        self.centre.data.lerp_(x.detach().mean(), 0.1)
        return x - self.centre


def statistics_through_data():
    model = SharedStatistics()
    model.norm = Centring()
    return model


class ChangedView(Plain):
    def forward(self, input_ids, labels):
        x = whole = self.embed(input_ids) * 2
        part = whole[:, 0]
        for block in self.blocks:
            x = block(x * 1)
        part.zero_()
        return loss_of(self.head(x + whole), labels)


class ByRank(Plain):
    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        x = x.exp() if torch.distributed.get_rank() else x.sin()
        for block in self.blocks:
            x = block(x)
        return loss_of(self.head(x), labels)


CARRIED = {
    "plain": Plain,
    "skips": Skips,
    "own parameters": OwnParameters,
    "side modules": SideModules,
    "gathered losses": GatheredLosses,
    "in place": InPlace,
    "chain": Chain,
    "nested": Nested,
    "hooks": Hooked,
    "state": Stateful,
    "a global cache": GlobalCache,
    "frozen start": frozen_start,
    **{f"{way} checkpoint": partial(Checkpointed, way) for way in ("ours", "reentrant", "torch's")},
}
