"""Training on several ranks: each on a GPU of its own if there are several, or else sharing one."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.hal.accelerator.interface import SHARING_VARIABLE as SHARING
from tests.gpu.test_on_gpu import ENV, RECIPES, STAGES
from tests.offload.support import Offloading, tiers
from tests.support import failing_job
from tests.support.models import LanguageModel
from tests.support.parity import (
    Recipe,
    adamw,
    assert_matches_reference,
    run_steps,
    train_each,
    weights_of,
)
from tests.support.ranks import GLOO, run_alone, run_ranks
from tests.support.scenarios import run_scenarios
from tests.zero import test_divergence as divergence
from tests.zero.test_groups import Grouped

pytestmark = pytest.mark.gpu

ADAMW = Recipe(optimizer=adamw, clipping=0.3)


def _count_devices():
    return anyzero.get_accelerator().device_count()


class Gpus:
    """Up to four ranks, and how to start them."""

    def __init__(self):
        count = run_alone(_count_devices, env=ENV)  # this process must not start the driver
        self.are_shared, self.ranks = count < 2, 4 if count >= 4 else 2
        sharing = {SHARING: "1" if self.are_shared else None}
        # In a rehearsal on the CPU, shared memory would gather nothing.
        self.env = ENV | GLOO | sharing | {"LOCAL_WORLD_SIZE": str(self.ranks)}

    def launch(self, function, *args):
        with tempfile.TemporaryDirectory() as folder:
            meeting = Path(folder, "store").as_uri()
            return run_ranks(self.ranks, _on_the_library, meeting, function, args, env=self.env)


def _on_the_library(meeting, function, args):
    """The group on gloo has served only to number the ranks."""
    dist.destroy_process_group()
    anyzero.init_distributed(init_method=meeting)
    dist.barrier()  # as a first call, it is what would pick the wrong GPU
    accelerator = anyzero.get_accelerator()
    assert accelerator.current_device() == int(os.environ["RANK"]) % accelerator.device_count()
    result = function(*args)
    accelerator.synchronize()
    dist.destroy_process_group()
    return result


@pytest.fixture(scope="module")
def gpus():
    return Gpus()


def assert_each_matches(subtests, gpus, cases):
    """Each case is a recipe, and the function that is to give its result on every rank."""
    scenarios = {name: function for name, (_, function) in cases.items()}

    def check(name, results):
        assert_matches_reference(cases[name][0], results)

    run_scenarios(subtests, gpus.launch, scenarios, check)


def _built_in_shards():
    with anyzero.zero.Init():
        return LanguageModel()


class _InputsOnHost(LanguageModel):
    def body(self, x):
        for block in self.blocks:
            x = anyzero.checkpointing.checkpoint(block, x)
        return x


def _train_with_inputs_on_host():
    config = {"activation_checkpointing": {"cpu_checkpointing": True}}
    return train_each(replace(ADAMW, model=_InputsOnHost, extra_config=config), [3])


def _train_around_saves_and_offloads(folder):
    recipe = replace(ADAMW, extra_config={"checkpoint": {"background": True}})
    first, second = recipe.new_engine(3), recipe.new_engine(2)
    norms = run_steps(first, [0])
    first.offload_states()
    first.reload_states()
    norms += run_steps(first, [1])
    first.save_checkpoint(folder)
    run_steps(first, [7])
    second.load_checkpoint(folder)
    norms += run_steps(second, [2])
    return [(weights_of(second), norms)]


def test_training_matches_plain_pytorch(gpus, tmp_path, subtests):
    recipes = {f"recipe {index}": recipe for index, recipe in enumerate(RECIPES)}
    recipes["in lockstep"] = replace(ADAMW, extra_config={"ranks_may_diverge": False})
    cases = {name: (each, partial(train_each, each, STAGES)) for name, each in recipes.items()}
    at_stage_3 = {
        "groups of ranks": Grouped(optimizer=adamw, size=gpus.ranks // 2),
        "offload to the host": Offloading(optimizer=adamw, offload=tiers("cpu", "cpu", tmp_path)),
        "offload to files": Offloading(optimizer=adamw, offload=tiers("nvme", "nvme", tmp_path)),
    }
    cases |= {name: (each, partial(train_each, each, [3])) for name, each in at_stage_3.items()}
    cases["zero.Init"] = ADAMW, partial(train_each, replace(ADAMW, model=_built_in_shards), [3])
    cases["saves"] = ADAMW, partial(_train_around_saves_and_offloads, tmp_path / "saved")
    cases["activations on the host"] = ADAMW, _train_with_inputs_on_host
    assert_each_matches(subtests, gpus, cases)


def _evaluate_on_rank_zero():
    return divergence.evaluate_on_rank_zero()[1]


def test_ranks_that_diverge_match_plain_pytorch(gpus, subtests):
    cases = {
        f"{index}: {recipe.model.__name__}": (recipe, partial(divergence.train_recipe, index))
        for index, recipe in enumerate(divergence.RECIPES)
    }
    cases["rank 0 evaluates while the others are at a barrier"] = Recipe(), _evaluate_on_rank_zero
    assert_each_matches(subtests, gpus, cases)


def _train_in_fp16():
    scaling = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
    engine = replace(ADAMW, extra_config=scaling).new_engine(3)
    before = weights_of(engine)
    loss = engine(ADAMW.batch(0, 0, 0).to(engine.device))
    engine.backward(loss * (torch.inf if dist.get_rank() == 1 else 1))
    engine.step()
    assert engine.skipped_steps == 1
    torch.testing.assert_close(weights_of(engine), before, rtol=0, atol=0)
    norms = run_steps(engine, range(ADAMW.steps))
    return [(weights_of(engine), norms)]


def test_fp16_skips_an_overflow_on_one_rank_and_then_trains(gpus):
    # The reference for bf16 is the one that allows for rounding.
    assert_matches_reference(replace(ADAMW, bf16=True), gpus.launch(_train_in_fp16))


@pytest.mark.parametrize("failure", ["in a gather", "in a gather, in lockstep"])
def test_all_exit_when_a_rank_raises(gpus, failure, tmp_path):
    outcomes = failing_job.run_without_launcher(tmp_path, [failure], gpus.ranks, gpus.env)
    failing_job.assert_all_exited_with_the_first_error(
        failure, outcomes[failure], peers_name_it=not gpus.are_shared
    )


def test_the_launcher_names_a_rank_that_raises(gpus):
    if gpus.are_shared and ENV["DS_ACCELERATOR"] != "cpu":
        pytest.skip("the launcher gives each rank a device of its own")
    job = failing_job.run_under_launcher("at once", gpus.ranks, gpus.env)
    assert job.returncode == 1 and failing_job.FIRST_ERROR in job.stdout, job.stdout
