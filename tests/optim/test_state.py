"""Optimizer state can be read, written and moved, whichever rule keeps it."""

import copy
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import optim

from anyzero.errors import AnyzeroError, CheckpointError
from anyzero.optim import classes
from anyzero.optim.access import safe_get_full_optimizer_state, safe_set_full_optimizer_state
from tests.optim.support import RANKS, Exact, from_caller, from_config, own_state
from tests.sim.support import synchronisations_in
from tests.support.models import tokens_for
from tests.support.parity import run_steps, weights_of
from tests.support.ranks import GLOO, run_ranks
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on


class UnfusedAdamW(optim.AdamW):
    pass


class UnfusedSgd(optim.SGD):
    pass


class UnfusedAdagrad(optim.Adagrad):
    def _init_group(self, group, *lists):
        for weights in group["params"]:
            if not self.state[weights]:
                self.state[weights].update(step=torch.tensor(0.0), sum=torch.zeros_like(weights))
        return super()._init_group(group, *lists)


class UnfusedLion(classes.Lion):
    pass


def exact(optimizer_class, **settings):
    return from_caller(optimizer_class, Exact, lr=0.1, **settings)


ADAMW = exact(optim.AdamW)
FUSED_AND_NOT = [
    (ADAMW, exact(UnfusedAdamW)),
    tuple(exact(kind, momentum=0.9, dampening=0.5) for kind in (optim.SGD, UnfusedSgd)),
    (exact(optim.Adagrad, lr_decay=0.5), exact(UnfusedAdagrad, lr_decay=0.5)),
    (exact(classes.Lion), exact(UnfusedLion)),
]
OTHERS = [exact(optim.NAdam), exact(classes.Lamb), from_config("Muon", {}, model=Exact)]


def resume(first, second, stage):
    """The next step of an engine, and of one that had other steps and then got its state."""
    source, target = first.new_engine(stage), second.new_engine(stage)
    run_steps(source, range(2))
    run_steps(target, [7])
    source.optimizer.param_groups[0]["lr"] = 0.05
    before = own_state(source)
    source.optimizer.load_state_dict(source.optimizer.state_dict())
    assert own_state(source) == before
    target.optimizer.load_state_dict(copy.deepcopy(source.optimizer.state_dict()))
    with target._sharded.repairing():
        for theirs, ours in zip(source._sharded.flats, target._sharded.flats, strict=True):
            ours.shard.copy_(theirs.shard)
    for engine in source, target:
        run_steps(engine, [2])
    torch.testing.assert_close(weights_of(target), weights_of(source))


def resume_both_ways(fused, unfused):
    resume(fused, unfused, 3)
    resume(unfused, fused, 1)


def resume_itself(recipe):
    resume(recipe, recipe, 0)
    resume(recipe, recipe, 2)


def test_state_moves_between_the_fused_rule_and_torchs(subtests):
    pairs = {f"pair {i}": partial(resume_both_ways, *pair) for i, pair in enumerate(FUSED_AND_NOT)}
    others = {f"other {i}": partial(resume_itself, recipe) for i, recipe in enumerate(OTHERS)}
    run_scenarios(subtests, partial(run_ranks, 3), pairs | others, env=GLOO, timeout=300)


def reset_and_step():
    for recipe in (*sum(FUSED_AND_NOT, ()), exact(optim.Adagrad, maximize=True)):
        used, fresh = recipe.new_engine(2), recipe.new_engine(2)
        run_steps(used, [5, 6])
        for parameter in used.module.parameters():
            assert used.optimizer.prepare_state(parameter, {}, {}) == {}
        assert own_state(used) == {}
        for engine in used, fresh:
            run_steps(engine, [0])
        assert own_state(used) == own_state(fresh) != {}


def test_empty_arguments_reset_the_state():
    run_ranks(2, reset_and_step)


def refuse_other_state():
    adam, lion = ADAMW.new_engine(1), exact(classes.Lion).new_engine(1)
    for engine in adam, lion:
        run_steps(engine, [0])
    before = own_state(lion), lion.optimizer.settings()
    assert json.loads(json.dumps(before[1])) == before[1]
    with pytest.raises(CheckpointError, match=r"has .*exp_avg_sq.* this Lion keeps \['exp_avg'\]"):
        lion.optimizer.load_state_dict(adam.optimizer.state_dict())
    with pytest.raises(CheckpointError, match="another rank, stage"):
        lion.optimizer.load_state_dict(exact(classes.Lion).new_engine(0).optimizer.state_dict())
    for settings, message in [
        ({"param_groups": [{"lr": 1}] * 2}, "2 parameter groups, but this one has 1"),
        ({"param_groups": [{"lr": 1, "momentum": 0}]}, "has momentum, so it is no kind of Lion"),
        ({"param_groups": [{"lr": 1, "maximize": True}]}, "maximize=True"),
        ({"param_groups": [{"lr": 1}], "loss_scaler": {"scale": 0}}, "damaged"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            lion.optimizer.load_settings(settings)
    assert (own_state(lion), lion.optimizer.settings()) == before
    for other in exact(optim.RMSprop).new_engine(1), exact(UnfusedSgd, momentum=0.5).new_engine(1):
        with pytest.raises(CheckpointError, match="embed has"):
            other.optimizer.check_state(other.module.embed, ["step", "exp_avg", "exp_avg_sq"])


def test_another_optimizers_state_or_layout_is_refused_and_changes_nothing():
    run_ranks(2, refuse_other_state)


def get_and_set(is_sim):
    ranks = torch.distributed.get_world_size()
    for recipe in FUSED_AND_NOT[0]:
        recipe = replace(recipe, clipping=0)
        model = recipe.new_model()
        for rank in range(ranks):
            (model(tokens_for(0, 0, rank)) / ranks).backward()
        for stage in 0, 3:
            engine = recipe.new_engine(stage)
            with pytest.raises(AnyzeroError, match="none until it is first stepped"):
                safe_get_full_optimizer_state(engine.module.embed, "exp_avg")
            run_steps(engine, [0])
            for ours, plain in zip(engine.module.parameters(), model.parameters(), strict=True):
                mean = safe_get_full_optimizer_state(ours, "exp_avg").cpu()
                torch.testing.assert_close(mean, 0.1 * plain.grad)
                safe_set_full_optimizer_state(ours, plain, "exp_avg")
                assert torch.equal(safe_get_full_optimizer_state(ours, "exp_avg").cpu(), plain)
            with pytest.raises(AnyzeroError, match="It has exp_avg, exp_avg_sq"):
                safe_get_full_optimizer_state(engine.module.embed, "sum")
            with pytest.raises(ValueError, match=r"shape \(10, 6\), not \(6, 10\)"):
                safe_set_full_optimizer_state(engine.module.embed, torch.ones(6, 10), "exp_avg")
            if is_sim:
                state = map(engine.optimizer.state_of, engine.module.parameters())
                assert synchronisations_in(lambda state=state: list(state)) == 0
    assert safe_get_full_optimizer_state(model.embed, "exp_avg") is None


@pytest.mark.parametrize("setup", ["gloo", "sim"])
def test_whole_state_can_be_read_and_written(setup):
    run_on(setup, RANKS[setup], get_and_set, setup == "sim", timeout=300)
