"""Weights that are sharded within groups of ranks, and repeated across them."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero import comm
from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.utils import safe_set_full_fp32_param
from tests.support.hosts import pretend_hosts_have
from tests.support.models import tokens_for
from tests.support.parity import (
    Recipe,
    adamw,
    assert_matches_reference,
    run_steps,
    train,
    weights_of,
)
from tests.support.ranks import run_ranks
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on
from tests.zero.test_divergence import RoutesToExperts, tagged


@dataclass(frozen=True)
class Grouped(Recipe):
    key: str = "zero_hpz_partition_size"
    size: int = 2

    def config(self, stage):
        config = super().config(stage)
        config["zero_optimization"][self.key] = self.size
        return config


PLAIN = Grouped(optimizer=adamw, clipping=0.3, steps=2)
RECIPES = [
    replace(PLAIN, model=RoutesToExperts, batch=tagged, accumulation=2, persistence=30),
    replace(PLAIN, bf16=True),
    replace(PLAIN, key="mics_shard_size", size=1),
]


def loss_of(model, device):
    with torch.no_grad():
        return model(tokens_for(9, 0, 0).to(device)).item()


def every_group_sees_new_weights(folder):
    engine = PLAIN.new_engine(3)
    run_steps(engine, [0])
    engine.save_checkpoint(folder)
    saved = weights_of(engine), loss_of(engine, engine.device)
    reference = PLAIN.new_model(seed=5)
    for ours, theirs in zip(engine.parameters(), reference.parameters(), strict=True):
        safe_set_full_fp32_param(ours, theirs)
    if dist.get_rank() == 3:  # alone, so it borrows from its group
        assert loss_of(engine, engine.device) == pytest.approx(loss_of(reference, "cpu"))
    dist.barrier()
    for loader in (engine, Recipe(optimizer=adamw).new_engine(3)):
        loader.load_checkpoint(folder)
        torch.testing.assert_close((weights_of(loader), loss_of(loader, loader.device)), saved)


def sizes_of_a_step():
    engine = PLAIN.new_engine(3)
    comm.configure(enabled=True)
    loss_of(engine, engine.device)
    comm.configure(enabled=False)
    return engine.footprint(), bool(comm.log_summary(return_dict=True)["summary"])


def on_hosts_of(ranks_per_host, function, *args):
    pretend_hosts_have(ranks_per_host)
    return function(*args)


@pytest.mark.parametrize(("setup", "ranks_per_host"), [("shm", 2), ("sim", 4)])
def test_groups_train_save_and_load(setup, ranks_per_host, tmp_path, subtests):
    def check(name, results):
        if name in recipes:
            assert_matches_reference(recipes[name], [[run] for run in results])
        if name == "sizes":
            for footprint, forward_sends in results:
                assert footprint.weights == 2 * footprint.gradients
                assert forward_sends == (setup == "sim")

    recipes = {f"recipe {index}": recipe for index, recipe in enumerate(RECIPES)}
    scenarios = {
        "new weights": partial(every_group_sees_new_weights, tmp_path),
        "sizes": sizes_of_a_step,
        **{name: partial(train, recipe, 3) for name, recipe in recipes.items()},
    }
    launch = partial(run_on, setup, 4, on_hosts_of, ranks_per_host)
    run_scenarios(subtests, launch, scenarios, check, timeout=400)


def ask_for_groups_that_cannot_be(folder):
    with pytest.raises(ConfigError, match="is 2, which does not divide the 3 ranks"):
        PLAIN.new_engine(3)
    run_steps(replace(PLAIN, size=8).new_engine(3), [0])
    run_steps(PLAIN.new_engine(2), [0])
    some = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        config = RECIPES[2].config(3)
        config["zero_optimization"]["offload_param"] = {"device": "nvme", "nvme_path": str(folder)}
        with (
            pytest.warns(AnyzeroWarning, match="no effect")
            if not dist.get_rank()
            else nullcontext()
        ):
            anyzero.initialize(model=PLAIN.new_model(), config=config, process_group=some)


def test_a_size_that_does_not_divide_is_refused_and_a_needless_one_is_not(tmp_path):
    run_ranks(3, ask_for_groups_that_cannot_be, tmp_path)
