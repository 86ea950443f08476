"""Seeded random scripts give plain PyTorch's weights, or are told why they cannot."""

import random
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from anyzero.errors import AnyzeroError
from anyzero.zero import GatheredParameters
from tests.support.scenarios import for_each, run_scenarios
from tests.support.scripts import PLAIN, loss_of, mlp, start, weights
from tests.support.setups import run_on

OPTIMIZERS = [
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    partial(torch.optim.AdamW, lr=0.01, eps=1e-2),
    partial(torch.optim.RMSprop, lr=0.01, eps=0.1),
    partial(torch.optim.Adagrad, lr=0.05, eps=0.1),
    partial(torch.optim.Adafactor, lr=0.01),
]


def shape_of(parameter):
    return getattr(parameter, "ds_shape", parameter.shape)


def log_gradient(model, optimizer, p):
    if dist.get_rank() == 0 and p.grad is not None:
        p.grad.norm()


def scale_gradient(model, optimizer, p):
    if p.grad is not None:
        p.grad.mul_(0.5)


def assign_gradient(model, optimizer, p):
    if p.requires_grad:
        p.grad = torch.full(shape_of(p), 0.05)


def clear_gradient(model, optimizer, p):
    p.grad = None


def clip_norm(model, optimizer, p):
    clip_grad_norm_(model.parameters(), 0.05)


def clip_values(model, optimizer, p):
    clip_grad_value_(model.parameters(), 0.01)


def write_data(model, optimizer, p):
    p.data.mul_(0.9)


def write_gathered(model, optimizer, p):
    with GatheredParameters(p, modifier_rank=0):
        p.data.mul_(0.9)


def log_weights(model, optimizer, p):
    if dist.get_rank() == 0:
        p.detach().norm()


def delete_state(model, optimizer, p):
    if not isinstance(optimizer, torch.optim.Adagrad):  # which torch cannot step without its state
        optimizer.state.pop(p, None)


def zero_state(model, optimizer, p):
    for value in optimizer.state.get(p, {}).values():
        if isinstance(value, torch.Tensor) and value.dim():
            value.zero_()


def unfreeze(model, optimizer, p):
    model[2].bias.requires_grad_(True)


def add_group(model, optimizer, p):
    if not model[4].bias.requires_grad and not isinstance(optimizer, torch.optim.Adagrad):
        optimizer.add_param_group({"params": [model[4].bias.requires_grad_()], "lr": 0.02})


BEFORE_THE_STEP = [log_gradient, scale_gradient, assign_gradient, clear_gradient]
LAST_BEFORE_THE_STEP = [clip_norm, clip_values]
BETWEEN_STEPS = [write_data, write_gathered, log_weights, delete_state, zero_state]
BETWEEN_STEPS += [unfreeze, add_group]


def script(seed, stage):
    """The weights, and the actions that it took."""
    choose, model, taken = random.Random(seed), mlp(), set()
    parameters = list(model.parameters())
    for frozen in (model[2].bias, model[4].bias):
        frozen.requires_grad_(False)
    optimizer = choose.choice(OPTIMIZERS)(parameters[:-1])
    accumulation, threshold = choose.randint(1, 2), choose.choice([0, 20, 100])
    zero = {"stage3_param_persistence_threshold": threshold}
    engine = start(model, stage, optimizer, accumulation, zero)

    def maybe(actions, chance):
        action, parameter = choose.choice(actions), choose.choice(parameters)
        if choose.random() < chance:
            taken.add(action)
            action(model, optimizer, parameter)

    for step in range(4):
        for micro_step in range(accumulation):
            engine.backward(loss_of(engine, 10 * step + micro_step))
            if engine.is_gradient_accumulation_boundary():
                maybe(BEFORE_THE_STEP, 0.3)
                maybe(LAST_BEFORE_THE_STEP, 0.1)
            engine.step()
        maybe(BETWEEN_STEPS, 0.6)
    return weights(model), taken


def outcome_of(seed):
    stage = seed % 4
    expected, taken = script(seed, PLAIN)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result, _ = script(seed, stage)
        except AnyzeroError:
            return "error"
    # Above stage 0, `.grad` is None, and a script that only logs it must keep running.
    is_right = all(map(partial(torch.allclose, rtol=0, atol=1e-4), result, expected))
    if stage and scale_gradient in taken and not is_right:
        assert dist.get_rank() or any("reads as None" in str(each.message) for each in caught)
        return "warning"
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)
    return "right"


@pytest.mark.parametrize(
    ("setup", "ranks", "seeds"),
    [
        ("shm", 2, range(24)),
        pytest.param("gloo", 3, range(24, 124), marks=pytest.mark.sweep),
        pytest.param("shm", 2, range(124, 324), marks=pytest.mark.sweep),
    ],
)
def test_random_scripts_are_right_or_are_told(setup, ranks, seeds, subtests, capsys):
    outcomes = Counter()

    def check(seed, on_each_rank):
        assert len(set(on_each_rank)) == 1
        outcomes[on_each_rank[0]] += 1

    launch = partial(run_on, setup, ranks)
    run_scenarios(subtests, launch, for_each(seeds, outcome_of), check, timeout=900)
    with capsys.disabled():
        print(f"\nOf {len(seeds)} random scripts: {dict(outcomes)}")
    assert outcomes["right"] > len(seeds) / 2
