"""What is saved finds its place in a run that is set up differently, or is refused."""

import threading
from functools import partial

import torch
from torch import nn, optim
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.optim import lr_scheduler

from anyzero.compat.optimizers import FusedAdam
from anyzero.lr_schedules import WarmupLR
from anyzero.optim import classes
from tests.checkpoint.models import ADAMW, decay, new_model, two_groups
from tests.checkpoint.support import (
    assert_follows_reference,
    assert_identical,
    new_engine,
    on_rank_zero,
    refusal,
    rewrite_manifest,
    state_of,
    train,
)
from tests.support.parity import weights_of
from tests.support.ranks import run_ranks
from tests.support.scenarios import run_scenarios


def grouped(change=list, kind=optim.AdamW):
    return lambda model: kind(change(two_groups(model)), **ADAMW)


def in_sequence(optimizer):
    parts = [lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step), decay(optimizer)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def groups_in_another_order_or_empty(folder):
    source = train(new_engine(scheduler=in_sequence), 1)
    source.save_checkpoint(folder)
    rates = source.get_lr()
    expected = weights_of(train(source, 3))
    for change in (lambda groups: groups[::-1], lambda groups: [{"params": []}, *groups]):
        engine = new_engine(optimizer=grouped(change), scheduler=in_sequence, seed=1)
        engine.load_checkpoint(folder)
        torch.testing.assert_close(weights_of(train(engine, 3)), expected)
    engine = new_engine(optimizer=grouped(lambda groups: groups[::-1]), scheduler=in_sequence)
    engine.load_checkpoint(folder, load_optimizer_states=False)
    assert engine.get_lr() == rates[::-1]


def groups_with_other_members(folder):
    def moved(groups):
        groups[0]["params"].append(groups[1]["params"].pop(0))
        return groups

    def split(groups):
        return [*groups, {"params": [groups[1]["params"].pop(0)]}]

    train(new_engine(), 1).save_checkpoint(folder)
    for change in (moved, split):
        engine = new_engine(optimizer=grouped(change))
        message = refusal(engine.load_checkpoint, folder)
        assert "have gain and" in message and "load_optimizer_states=False" in message
        engine.load_checkpoint(folder, load_optimizer_states=False)
        assert train(engine, 1).global_steps == 2


class Remembering(optim.Optimizer):
    """It counts as MADGRAD does, and caches in an attribute and its groups as RAdams did."""

    def __init__(self, model):
        super().__init__([group | {"cache": {}} for group in two_groups(model)], {"lr": 0.05})
        self.buffer, self.model, self.lock = [{}], model, threading.Lock()

    @torch.no_grad()
    def step(self):
        count = self.state.setdefault("k", torch.zeros(1)).add_(1).item()
        for group in self.param_groups:
            rate = self.buffer[0].setdefault(count, group["lr"])
            rate += group["cache"].setdefault(count, group["lr"])
            for weights in group["params"]:
                if weights.grad is not None:
                    weights -= weights.grad * rate / count


def an_optimizer_that_remembers(folder):
    train(new_engine(optimizer=Remembering), 2).save_checkpoint(folder)
    engine = new_engine(1, optimizer=Remembering, seed=1)
    engine.load_checkpoint(folder)
    assert_follows_reference(weights_of(train(engine, 2)), 4, Remembering)


def another_kind_of_optimizer(folder):
    stateless = new_engine(optimizer=lambda model: optim.SGD(two_groups(model), lr=0.1))
    train(stateless, 1).save_checkpoint(folder, "SGD")
    train(new_engine(optimizer=grouped(kind=classes.Lamb)), 1).save_checkpoint(folder, "LAMB")
    engine = new_engine(seed=1)
    before = state_of(engine)
    for tag in ("SGD", "LAMB"):
        assert "load_optimizer_states=False" in refusal(engine.load_checkpoint, folder, tag)
    assert_identical(state_of(engine), before)
    train(new_engine(optimizer=grouped(kind=FusedAdam)), 1).save_checkpoint(folder)
    engine.load_checkpoint(folder)
    assert_follows_reference(weights_of(train(engine, 1)), 2)


class OtherVersion(lr_scheduler.ExponentialLR):
    def state_dict(self):
        return super().state_dict() | {"verbose": False, "_is_new": True}


def another_kind_of_scheduler(folder):
    train(new_engine(scheduler=WarmupLR), 1).save_checkpoint(folder, "named")
    train(new_engine(scheduler=WarmupLR), 1).save_checkpoint(folder, "imported")
    on_rank_zero(rewrite_manifest, folder / "imported", lambda m: m.pop("scheduler_class"))
    cosine = partial(lr_scheduler.CosineAnnealingLR, T_max=9)
    for scheduler in (cosine, partial(lr_scheduler.LambdaLR, lr_lambda=lambda _: 1)):
        engine = new_engine(scheduler=scheduler, seed=1)
        before = state_of(engine)
        for tag in ("named", "imported"):
            assert "load_lr_scheduler_states=False" in refusal(engine.load_checkpoint, folder, tag)
        assert_identical(state_of(engine), before)
        engine.load_checkpoint(folder, load_lr_scheduler_states=False)
    train(new_engine(scheduler=partial(OtherVersion, gamma=0.8)), 1).save_checkpoint(folder)
    (engine := new_engine()).load_checkpoint(folder)
    assert engine.lr_scheduler.last_epoch == 1


def buffers_that_change_shape(folder):
    def resize(module, state, prefix, *_):
        module.seen = torch.empty_like(state[f"{prefix}seen"])

    def engine_with(size):
        model = new_model()
        model.observer, model.norm1d = PerChannelMinMaxObserver(), nn.BatchNorm1d(2, affine=False)
        model.counter.register_buffer("seen", torch.ones(size))
        model.counter.register_load_state_dict_pre_hook(resize)
        return new_engine(model=model)

    source, engine = engine_with(3), engine_with(0)
    source.module.observer(torch.rand(4, 5))
    source.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    assert_identical(state_of(engine), state_of(source))
    engine.module.norm1d.running_mean = torch.zeros(3)
    assert "running_mean is [2] there" in refusal(engine.load_checkpoint, folder)


def inference_mode(folder):
    rmsprop = grouped(kind=optim.RMSprop)
    source = train(new_engine(optimizer=rmsprop), 1)
    source.save_checkpoint(folder)
    expected = state_of(train(source, 1))
    for is_inside in (False, True):
        engine = new_engine(optimizer=rmsprop, seed=1)
        with torch.inference_mode():
            engine.module.counter.mean = engine.module.counter.mean + 1
        with torch.inference_mode(is_inside):
            engine.load_checkpoint(folder)
        assert_identical(state_of(train(engine, 1)), expected)


SITUATIONS = [
    groups_in_another_order_or_empty,
    groups_with_other_members,
    an_optimizer_that_remembers,
    another_kind_of_optimizer,
    another_kind_of_scheduler,
    buffers_that_change_shape,
    inference_mode,
]


def test_a_checkpoint_is_fitted_to_the_run_or_refused(tmp_path, subtests):
    scenarios = [partial(situation, tmp_path / situation.__name__) for situation in SITUATIONS]
    run_scenarios(subtests, partial(run_ranks, 2), scenarios, timeout=300)
