"""A model with frozen weights, and the plain one that quantising them must equal."""

import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero.hal.ops import BlockFormat
from anyzero.hal.ops.codec_reference import ReferenceCodec
from anyzero.zero import GatheredParameters

WORDS, WIDTH = 37, 22  # no block divides any weight
INT8, INT4 = BlockFormat("int8", 128), BlockFormat("int4", 64)


def rounded(values, format):
    """As the codec's torch reference gives them back."""
    values = values.detach().contiguous()
    records = torch.empty(format.nbytes(values.numel()), dtype=torch.uint8)
    ReferenceCodec().encode(values.view(-1), records, format)
    ReferenceCodec().decode(records, (result := torch.empty_like(values)).view(-1), format)
    return result


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width).requires_grad_(False)
        self.up = nn.Linear(width, 3 * width + 1).requires_grad_(False)
        self.down = nn.Linear(3 * width + 1, width).requires_grad_(False)
        self.tiny = nn.Parameter(torch.rand(1, 1) + 0.5, requires_grad=False)
        self.a, self.b = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)

    def forward(self, x):
        return x + self.tiny * self.down(self.up(self.norm(x)).tanh()) + self.b(self.a(x))


class Adapted(nn.Module):
    """Its head is tied to its embedding."""

    def __init__(self, width=WIDTH, seed=0):
        torch.manual_seed(seed)
        super().__init__()
        self.embed = nn.Embedding(WORDS, width).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))
        self.head = nn.Linear(width, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).float() / 8, tokens.roll(1))


def is_quantised(parameter):
    return not parameter.requires_grad and parameter.ndim > 1


@torch.no_grad()
def round_base(model, format):
    for weight in filter(is_quantised, model.parameters()):
        weight.copy_(rounded(weight, format))
    return model


def config_for(stage, format=INT8, dtype=None, **zero):
    zero |= {"stage": stage, "stage3_param_persistence_threshold": 0}
    if format:
        zero["zero_quantized_nontrainable_weights"] = True
        zero["nontrainable_weights_format"] = format.element
        zero["nontrainable_weights_block_size"] = format.block_size
    scale = {"initial_scale_power": 4} if dtype == "fp16" else {}
    precision = {dtype: {"enabled": True, **scale}} if dtype else {}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": zero,
        **precision,
    }


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def engine_for(model, config, **arguments):
    return anyzero.initialize(model=model, optimizer=sgd(model), config=config, **arguments)[0]


def tokens_for(step, rank):
    return torch.randint(WORDS, (9,), generator=torch.Generator().manual_seed(100 * step + rank))


def train(engine, steps):
    for step in steps:
        engine.backward(engine(tokens_for(step, dist.get_rank()).to(engine.device)))
        engine.step()
    return engine


def train_plainly(model, steps, optimizer=None):
    optimizer, ranks = optimizer or sgd(model), dist.get_world_size()
    for step in steps:
        for rank in range(ranks):
            (model(tokens_for(step, rank)) / ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def weights_of(model):
    with GatheredParameters(model.parameters()):
        return {name: p.detach().cpu().clone() for name, p in model.named_parameters()}


def assert_matches(model, plain, tolerance=1e-5):
    """Frozen weights must be the very same."""
    found = weights_of(model)
    for name, expected in plain.named_parameters():
        limit = tolerance if expected.requires_grad else 0
        wanted = expected.detach().to(found[name].dtype)
        torch.testing.assert_close({name: found[name]}, {name: wanted}, atol=limit, rtol=0)


def assert_same(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
