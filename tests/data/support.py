"""A small regression task, and its training in plain PyTorch."""

import copy

import torch
from torch import nn
from torch.utils.data import DistributedSampler

import anyzero

RATE = 0.1
SGD = {"optimizer": {"type": "SGD", "params": {"lr": RATE}}, "gradient_clipping": 0}


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, y, number=None):
        for block in self.blocks:
            x = block(x).tanh()
        return (x - y).square().mean()


def samples(count):
    x, y = torch.randn(2, count, 6, generator=torch.Generator().manual_seed(1))
    return [{"x": x[i], "y": y[i], "number": i} for i in range(count)]


def batches_of(count, size, epochs):
    """Each step's samples, from torch's own sampler."""
    sampler, batches = DistributedSampler(range(count), num_replicas=1, rank=0), []
    for epoch in epochs:
        sampler.set_epoch(epoch)
        order = list(sampler)
        batches += [order[start : start + size] for start in range(0, count, size)]
    return batches


def plain_weights(model, losses, rates=None):
    """After a step of SGD on each of those functions of the model."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step, loss in enumerate(losses):
        optimizer.param_groups[0]["lr"] = rates[step] if rates else RATE
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def regressed(data, batches, rates=None):
    collated = (torch.utils.data.default_collate([data[i] for i in each]) for each in batches)
    return plain_weights(Regressor(), [lambda m, b=b: m(**b) for b in collated], rates)


def finish(engine):
    """The whole weights, on rank 0. Under `auto_dir`, `destroy` saves."""
    weights = engine._zero3_consolidated_16bit_state_dict()
    weights = weights and {name: value.clone() for name, value in weights.items()}
    engine.destroy()
    return weights


def assert_same_weights(found, expected):
    for name, value in expected.items():
        torch.testing.assert_close(found[name], value, rtol=1e-4, atol=2e-6, msg=name)


def start(folder, model, data=None, stage=1, collate_fn=None, **keys):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = SGD | {"zero_optimization": zero} | keys
    if folder:
        config["checkpoint"] = {"auto_dir": str(folder)}
    engine, _, loader, _ = anyzero.initialize(
        model=model, training_data=data, collate_fn=collate_fn, config=config
    )
    return engine, loader
