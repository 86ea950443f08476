"""A model that splits itself as Megatron's do, and the `mpu` that goes with it."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

from tests.mesh.split_model import SumInBackward, SumInForward

VOCABULARY, WIDTH, HIDDEN = 61, 8, 11


def make_mpu(**sizes):
    """The last of the sizes has consecutive ranks. Their names are as in `get_*_parallel_group`."""
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    mpu = SimpleNamespace()
    for name in sizes:
        group = mesh.get_group(name)
        setattr(mpu, f"get_{name}_parallel_group", lambda group=group: group)
        setattr(mpu, f"get_{name}_parallel_rank", group.rank)
        setattr(mpu, f"get_{name}_parallel_world_size", group.size)
    return mpu


def marked(values, dim, stride, says_how):
    parameter = nn.Parameter(values.clone())
    parameter.model_parallel = True
    if says_how:
        parameter.partition_dim, parameter.partition_stride = dim, stride
    return parameter


class Layer(nn.Module):
    """A gated MLP whose first weight is fused. With a group of two, it keeps an uneven part."""

    def __init__(self, group, says_how):
        super().__init__()
        self.group, self.drop = group, lambda x: x
        fused, down = torch.randn(2, HIDDEN, WIDTH) / 3, torch.randn(WIDTH, HIDDEN) / 3
        own = [slice(0, 7), slice(7, HIDDEN)][group.rank()] if group else slice(None)
        self.fused = marked(fused[:, own].flatten(0, 1), 0, 2, says_how)
        self.down = marked(down[:, own], 1, 1, says_how)
        self.register_buffer("slopes", torch.randn(HIDDEN)[own].clone())
        self.gain = nn.Parameter(torch.tensor([1.5]))
        self.gain.sequence_parallel = True  # its gradient is partial on each rank

    def forward(self, x):
        inner = SumInBackward.apply(x, self.group) if self.group else x
        gate, up = functional.linear(inner, self.fused).chunk(2, -1)
        hidden = self.drop(torch.tanh(self.gain * gate + self.slopes) * up)
        out = functional.linear(hidden, self.down)
        return x + (SumInForward.apply(out, self.group) if self.group else out)


class Model(nn.Module):
    def __init__(self, group=None, says_how=True):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(Layer(group, says_how), Layer(group, says_how))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        logits = self.head(self.layers(self.embed(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def own_loss(model, tokens):
    return model(tokens)


def members(group):
    return dist.get_process_group_ranks(group)
