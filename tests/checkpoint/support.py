"""Engines to save and load, and the plain PyTorch run that they must match."""

import copy
import json
import os
import random
import warnings
from contextlib import contextmanager
from functools import cache

import pytest
import torch
import torch.distributed as dist
import xxhash

import anyzero
from anyzero.errors import CheckpointError
from tests.checkpoint.models import ADAMW, GLOBAL_BATCH, batch, decay, new_model, two_groups
from tests.support.parity import weights_of

MANIFEST = "anyzero-manifest.json"


def adamw(model):
    return torch.optim.AdamW(two_groups(model), **ADAMW)


def sgd(model):
    return torch.optim.SGD(two_groups(model), lr=0.1, momentum=0.9)


def nadam(model):
    """It runs unfused, and has a tensor of state that is not shaped like its parameter."""
    return torch.optim.NAdam(two_groups(model), **ADAMW)


def new_engine(stage=3, model=None, optimizer=adamw, scheduler=decay, seed=0, **config):
    model = new_model(seed) if model is None else model
    zero = {"stage": stage, "stage3_param_persistence_threshold": 20}
    config = {"train_batch_size": GLOBAL_BATCH, "gradient_clipping": 0, **config}
    config["zero_optimization"] = zero | config.get("zero_optimization", {})
    return anyzero.initialize(
        model=model,
        optimizer=optimizer and optimizer(model),
        lr_scheduler=optimizer and scheduler,
        config=config,
    )[0]


def train(engine, steps):
    for _ in range(steps):
        rows = batch(engine.global_steps, engine.global_rank, engine.world_size)
        for part in rows.chunk(engine.gradient_accumulation_steps()):
            engine.backward(engine(part.to(engine.device)))
            engine.step()
    return engine


@cache
def reference(steps, optimizer=adamw):
    model = new_model()
    stepper = optimizer(model)
    scheduler = decay(stepper)
    for step in range(steps):
        model(batch(step)).backward()
        stepper.step()
        stepper.zero_grad()
        scheduler.step()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def assert_follows_reference(weights, steps, optimizer=adamw, tolerance=2e-4, label=""):
    """The error is measured against the distance that training has moved the weights."""
    expected, start = reference(steps, optimizer), reference(0)
    assert weights.keys() == expected.keys()
    error = torch.cat([(weights[name] - expected[name]).flatten() for name in expected]).norm()
    moved = torch.cat([(start[name] - expected[name]).flatten() for name in expected]).norm()
    assert error < tolerance * moved, f"{label} is off by {error / moved:.2g} of the distance"


def state_of(engine):
    """All that a refused load must leave alone, as this rank has it."""
    state = engine.optimizer.state_dict()
    shaped = {n: {k: v.clone() for k, v in s["shaped"].items()} for n, s in state["state"].items()}
    return {
        "weights": weights_of(engine),
        "buffers": {name: buffer.clone() for name, buffer in engine.module.named_buffers()},
        "optimizer": shaped,
        "numbers": [engine.global_steps, engine.micro_steps, engine.module.counter.calls],
        "rates": engine.get_lr(),
    }


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def refusal(action, *arguments, **keywords):
    with pytest.raises(CheckpointError) as caught:
        action(*arguments, **keywords)
    return str(caught.value)


@contextmanager
def warns_on_rank_zero(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert dist.get_rank() or any(text in str(warning.message) for warning in caught), caught


def on_rank_zero(action, *arguments):
    dist.barrier()
    result = [action(*arguments) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]


def rewrite_manifest(folder, change):
    """As another program would, from the specification: so its checksum is right."""
    content = json.loads((folder / MANIFEST).read_text())
    change(content)
    envelope = {key: content.pop(key) for key in ("format", "version", "checksum")}
    body = json.dumps(content)[1:].encode()
    envelope["checksum"] = xxhash.xxh3_64_hexdigest(body)
    (folder / MANIFEST).write_bytes(json.dumps(envelope)[:-1].encode() + b",\n" + body)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


SAMPLE_OR_ALL = pytest.mark.parametrize(
    "is_whole",
    [pytest.param(False, id="sample"), pytest.param(True, id="all", marks=pytest.mark.sweep)],
)


def sample(cases, count, is_whole):
    return cases if is_whole else random.Random(0).sample(cases, min(count, len(cases)))


def tiny_engine(steps, stage=1, **config):
    """One that takes milliseconds to step, save and load, after that many steps."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Linear(6, 1, bias=False))
    engine = new_engine(stage, model, lambda m: torch.optim.AdamW(m.parameters()), **config)
    for _ in range(steps):
        tiny_backward(engine)
        engine.step()
    return engine


def tiny_backward(engine):
    engine.backward(engine(torch.ones(1, 6)).square().sum())


def tiny_state(engine):
    counts = engine.global_steps, engine.global_samples, engine.micro_steps
    return {
        "weights": weights_of(engine),
        "optimizer": copy.deepcopy(engine.optimizer.state_dict()["state"]),
        "numbers": [*counts, engine.lr_scheduler.last_epoch, *engine.get_lr()],
    }


def skip_syncs():
    """For the rest of this process. They take time, and no test loses the page cache."""
    os.fsync = lambda file: None
