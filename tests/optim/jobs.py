"""A job whose batch does not depend on the number of ranks, so it can resume on another number."""

import warnings

import torch
import torch.distributed as dist
from torch import nn

from anyzero.errors import AnyzeroWarning
from tests.support.scripts import PLAIN, PlainEngine, start, weights

SAVED_AT, LAST = 3, 6


def wide_mlp(seed=0):
    """One matrix has enough elements for the libraries to keep its state in 8 bits."""
    torch.manual_seed(seed)
    layers = nn.Linear(7, 64), nn.Tanh(), nn.Linear(64, 80), nn.Tanh(), nn.Linear(80, 7)
    return nn.Sequential(*layers)


def in_groups(model, **for_matrices):
    """The last group is so small that some rank has none of it."""
    matrices = [p for p in model.parameters() if p.dim() > 1]
    *vectors, last = [p for p in model.parameters() if p.dim() == 1]
    return [{"params": matrices, **for_matrices}, {"params": vectors}, {"params": [last]}]


def train(engine, steps):
    for step in steps:
        inputs = torch.randn(12, 7, generator=torch.Generator().manual_seed(step))
        if not isinstance(engine, PlainEngine):
            inputs = inputs.chunk(dist.get_world_size())[dist.get_rank()]
            inputs = inputs.to(engine.device, next(engine.parameters()).dtype)
        engine.backward((engine(inputs) - inputs).float().square().mean())
        engine.step()


def begin(make, stage, seed=0, **config):
    model = wide_mlp(seed)
    optimizer = make(model)
    engine = start(model, stage, optimizer, **config)
    getattr(engine.optimizer, "train", dict)()
    return engine, optimizer


def outcome(engine, optimizer):
    """The weights, after `eval` if the optimizer has one, and the numbers in its groups."""
    getattr(optimizer, "eval", dict)()
    groups = [
        {key: float(value) for key, value in group.items() if type(value) in (int, float)}
        for group in optimizer.param_groups
    ]
    return weights(engine.module), groups


def assert_alike(result, expected, tolerance):
    """The weights may be off by that share of the distance that they have moved."""

    def distance(first, second):
        return torch.cat([(a - b).flatten() for a, b in zip(first, second, strict=True)]).norm()

    error, moved = distance(result[0], expected[0]), distance(weights(wide_mlp()), expected[0])
    assert error < tolerance * moved, f"off by {error / moved:.2g} of the distance"
    torch.testing.assert_close(result[1], expected[1], rtol=tolerance, atol=0)


def reference(make):
    engine, optimizer = begin(make, PLAIN)
    train(engine, range(LAST))
    return outcome(engine, optimizer)


def train_and_save(make, stage, folder, tolerance=2e-4, **config):
    """Returns the elements of state that this rank keeps, and the warnings that it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AnyzeroWarning)
        engine, optimizer = begin(make, stage, **config)
        train(engine, range(SAVED_AT))
        engine.save_checkpoint(folder)
        train(engine, range(SAVED_AT, LAST))
        assert_alike(outcome(engine, optimizer), reference(make), tolerance)
    said = [str(each.message) for each in caught if each.category is AnyzeroWarning]
    kept = sum(tensor.numel() for tensor in engine.optimizer.state_tensors())
    return kept, [text for text in said if "reference ops" not in text]


def resume(make, stage, folder, tolerance=2e-4):
    engine, optimizer = begin(make, stage, seed=1)
    engine.load_checkpoint(folder)
    train(engine, range(SAVED_AT, LAST))
    assert_alike(outcome(engine, optimizer), reference(make), tolerance)
