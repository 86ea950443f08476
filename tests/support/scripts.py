"""Run one script under anyzero and in plain PyTorch, which gets every rank's rows at once."""

import warnings

import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero.errors import AnyzeroWarning
from anyzero.zero import GatheredParameters

PLAIN = None
"""The stage of the reference."""


class PlainEngine:
    def __init__(self, model, optimizer, accumulation):
        self.module, self.optimizer, self.micro_steps = model, optimizer, 0
        self._accumulation = accumulation

    def __call__(self, *inputs):
        return self.module(*inputs)

    def backward(self, loss):
        (loss / self._accumulation).backward()

    def is_gradient_accumulation_boundary(self):
        return (self.micro_steps + 1) % self._accumulation == 0

    def step(self):
        if self.is_gradient_accumulation_boundary():
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.micro_steps += 1


def mlp(seed=0, outputs=7):
    torch.manual_seed(seed)
    layers = nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 11), nn.Tanh(), nn.Linear(11, outputs)
    return nn.Sequential(*layers)


def start(model, stage, optimizer=None, accumulation=1, zero=(), **config):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.3, weight_decay=0.1)
    if stage is PLAIN:
        return PlainEngine(model, optimizer, accumulation)
    config |= {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0,
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            **dict(zero),
        },
    }
    return anyzero.initialize(model=model, optimizer=optimizer, config=config)[0]


def rows(step, engine):
    generator = torch.Generator().manual_seed(100 + step)
    everyones = torch.randn(dist.get_world_size(), 4, 7, generator=generator)
    if isinstance(engine, PlainEngine):
        return everyones.flatten(0, 1)
    return everyones[dist.get_rank()].to(engine.device, next(engine.parameters()).dtype)


def loss_of(engine, step):
    inputs = rows(step, engine)
    return (engine(inputs) - inputs).float().square().mean()


def weights(*models):
    parameters = [parameter for model in models for parameter in model.parameters()]
    with GatheredParameters(parameters):
        return [parameter.detach().to("cpu", torch.float32, copy=True) for parameter in parameters]


def assert_as_plain(script, stage, *args, tolerance=2e-5, warns=(), **options):
    """`warns` has a part of each warning that rank 0 must give, in order. It may give no other."""
    expected = script(PLAIN, *args, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AnyzeroWarning)
        result = script(stage, *args, **options)
    torch.testing.assert_close(result, expected, rtol=0, atol=tolerance, check_device=False)
    said = [str(warning.message) for warning in caught if warning.category is AnyzeroWarning]
    said = [text for text in said if "reference ops" not in text]
    if dist.get_rank() == 0:
        assert len(said) == len(warns) and all(map(str.__contains__, said, warns)), said
