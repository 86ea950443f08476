"""A model in plain PyTorch, and the same model with one layer split by hand over `tp`."""

import torch
from torch import nn
from torch.nn import functional

from anyzero import comm
from anyzero.mesh import ParamSpec

VOCABULARY, WIDTH, HIDDEN, LENGTH = 13, 8, 37, 6


def batch(step, micro_step, data_rank):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro_step + data_rank)
    return torch.randint(VOCABULARY, (3, LENGTH), generator=generator)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.gain = nn.Parameter(torch.tensor([1.5]))
        self.register_buffer("shift", torch.randn(HIDDEN))
        self.enter = self.leave = lambda x: x

    def forward(self, x):
        hidden = torch.tanh(self.gain * self.up(self.enter(x)) + self.shift.to(x.dtype))
        return x + self.leave(functional.linear(hidden, self.down.weight)) + self.down.bias


class Model(nn.Module):
    """Each position is on its own, so a sequence can be cut anywhere."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x).flatten(0, 1).float()
        total = functional.cross_entropy(logits, tokens.flatten(), reduction="sum")
        return total / (len(tokens) * LENGTH)


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        comm.all_reduce(gradient := gradient.clone(), group=ctx.group)
        return gradient, None


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        comm.all_reduce(x := x.clone(), group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def split_by_hand(layer, group):
    """Give each of two ranks an unequal part of the hidden units, and return the specs."""
    own = [slice(0, 30), slice(30, HIDDEN)][group.rank()]
    up, down = layer.up, layer.down
    up.weight, up.bias = nn.Parameter(up.weight[own].clone()), nn.Parameter(up.bias[own].clone())
    down.weight = nn.Parameter(down.weight[:, own].clone())
    layer.shift = layer.shift[own].clone()
    layer.enter = lambda x: SumInBackward.apply(x, group)
    layer.leave = lambda x: SumInForward.apply(x, group)
    vector = ParamSpec(split_over=["tp"], shape=[HIDDEN], offsets=[own.start])
    return {
        up.weight: ParamSpec(split_over=["tp"], shape=[HIDDEN, WIDTH], offsets=[own.start, 0]),
        down.weight: ParamSpec(split_over=["tp"], shape=[WIDTH, HIDDEN], offsets=[0, own.start]),
        up.bias: vector,
        layer.shift: vector,
        layer.gain: ParamSpec(sum_over=["tp"]),
    }
