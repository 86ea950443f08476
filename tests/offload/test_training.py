"""Wherever its state is kept, a model trains to the reference's weights."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.errors import AnyzeroWarning
from tests.offload.support import Offloading, tiers, use_small_chunks
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import adamw, assert_matches_reference, run_steps, sgd, train, weights_of
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on
from tests.zero.test_divergence import RoutesToExperts, tagged

PLACES = ["none", "cpu", "nvme"]
COMBINATIONS = [
    *((3, *pair) for pair in itertools.product(PLACES, PLACES) if pair != ("none", "none")),
    *((stage, place, "none") for stage in (1, 2) for place in PLACES[1:]),
]


class PartlyFrozen(LanguageModel):
    def __init__(self):
        super().__init__(depth=3)
        self.blocks[1].up.requires_grad_(False)


RECIPES = [
    Offloading(PartlyFrozen, adamw, accumulation=2, clipping=0.5, steps=2, persistence=30),
    Offloading(PartlyFrozen, sgd, bf16=True, steps=2),
]


def train_with_a_skipped_step(recipe, stage):
    engine = recipe.new_engine(stage)
    norms = run_steps(engine, [0], recipe.batch)
    for _ in range(recipe.accumulation):
        loss = engine(recipe.batch(5, 0, 0).to(engine.device))
        engine.backward(loss * (torch.inf if dist.get_rank() else 1))
        engine.step()
    assert engine.skipped_steps == 1
    norms += run_steps(engine, range(1, recipe.steps), recipe.batch)
    return (weights_of(engine), norms), engine.footprint()


def train_in_tiers(combination, recipe, folder):
    use_small_chunks()
    stage, optimizer, weights = combination
    offloading = replace(recipe, offload=tiers(optimizer, weights, folder))
    result, footprint = train_with_a_skipped_step(offloading, stage)
    assert bool(footprint.disk) == ("nvme" in (optimizer, weights))
    if anyzero.get_accelerator().device_type != "cpu":
        assert bool(footprint.host) == ("cpu" in (optimizer, weights))
    return [result]


@pytest.mark.parametrize("recipe", RECIPES, ids=["accumulating", "bf16"])
@pytest.mark.parametrize("setup", ["shm", "sim"])
def test_each_combination_of_tiers_matches_the_reference(setup, recipe, tmp_path, subtests):
    def check(_, results):
        assert_matches_reference(recipe, results)

    folder = tmp_path / "not made yet" / "with spaces"
    scenarios = for_each(COMBINATIONS, train_in_tiers, recipe, folder)
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check)
    assert not list(folder.iterdir())


def train_in_small_chunks(recipe):
    use_small_chunks()
    return [train_with_a_skipped_step(recipe, 3)[0]]


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=0.1)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), lr=1e-3, eps=1e-2)


@pytest.mark.parametrize("setup", ["gloo", "sim"])
def test_other_optimizers_and_ranks_that_diverge(setup, tmp_path, subtests):
    files, host = tiers("nvme", "nvme", tmp_path), tiers("cpu", "cpu", tmp_path, ratio=0.5)
    recipes = [
        Offloading(PartlyFrozen, adagrad, steps=2, offload=files),
        Offloading(PartlyFrozen, rmsprop, steps=2, offload=files),
        Offloading(PartlyFrozen, rmsprop, steps=2, offload=host),
        Offloading(PartlyFrozen, adamw, steps=2, offload=host),
        Offloading(RoutesToExperts, adamw, steps=2, batch=tagged, offload=files),
    ]

    def check(index, on_each_rank):
        assert_matches_reference(recipes[index], on_each_rank)

    scenarios = {i: partial(train_in_small_chunks, recipe) for i, recipe in enumerate(recipes)}
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check)


def train_with_whole_tensor_steps():
    for name in ("Lamb", "Muon"):
        config = {"optimizer": {"type": name, "params": {"lr": 0.01, "eps": 0.01}}}
        on_device, on_host = (
            train(Offloading(PartlyFrozen, steps=2, extra_config=config, offload=offload), 3)[0]
            for offload in ({}, {"offload_optimizer": {"device": "cpu"}})
        )
        # Muon orthogonalises in fp16 on a device, and in fp32 on the host.
        torch.testing.assert_close(
            on_host, on_device, rtol=0, atol=1e-6 if name == "Lamb" else 2e-4
        )


def test_lamb_and_muon_step_on_the_host_as_on_the_device():
    run_on("sim", 2, train_with_whole_tensor_steps)


def reach_state_in_files(folder):
    use_small_chunks()
    recipe = Offloading(optimizer=rmsprop, offload=tiers("nvme", "none", folder))
    with pytest.warns(AnyzeroWarning, match="RMSprop has no fused op.*stays in host memory"):
        recipe.new_engine(2)
    offload = tiers("nvme", "nvme", folder)
    engine, plain = (Offloading(bf16=True, offload=o).new_engine(3) for o in (offload, {}))
    found = []
    for each in (engine, plain):
        weight = each.module.blocks[1].up.weight
        with anyzero.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.mul_(0.5)
        for micro_step in range(2):  # which the config does not announce
            each.backward(each(tokens_for(0, micro_step, 0).to(each.device)))
        gradient = anyzero.utils.safe_get_full_grad(weight)
        anyzero.utils.safe_set_full_grad(weight, 3 * gradient)
        each.step()
        momentum = anyzero.utils.safe_get_full_optimizer_state(weight, "momentum_buffer")
        found.append(
            [gradient.cpu(), momentum.cpu(), weights_of(each), each.get_global_grad_norm()]
        )
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-6)


def test_state_in_files_can_be_read_and_written(tmp_path):
    run_on("sim", 1, reach_state_in_files, tmp_path)


def footprints_by_ratio():
    footprints = []
    for ratio in (0, 0.5, 1):
        offload = {"offload_optimizer": {"device": "cpu", "ratio": ratio}}
        footprints.append(Offloading(optimizer=adamw, offload=offload).new_engine(3).footprint())
    return footprints


def test_ratio_keeps_part_of_the_optimizer_on_the_device():
    none, half, whole = run_on("sim", 1, footprints_by_ratio)[0]
    assert none.host == 0
    assert whole.device == whole.weights
    assert half.host == pytest.approx(whole.host / 2, rel=0.2)


def deep_model():
    return LanguageModel(width=48, depth=40)


def train_on_a_small_device(offload):
    recipe = Offloading(deep_model, adamw, steps=2, offload=offload)
    try:
        with anyzero.zero.Init(config_dict_or_path=recipe.config(3)):
            model = recipe.new_model()
        engine, *_ = anyzero.initialize(
            model=model, optimizer=adamw(model), config=recipe.config(3)
        )
        norms = []
        for step in range(recipe.steps):
            norms += run_steps(engine, [step], one_short_row)
    except torch.OutOfMemoryError:
        return None
    return [(weights_of(engine), norms)]


def one_short_row(step, micro_step, rank):
    return tokens_for(step, micro_step, rank)[:1, :3]


@pytest.mark.parametrize("place", ["cpu", "nvme"])
def test_a_state_of_eight_times_the_devices_capacity_trains_only_with_offload(place, tmp_path):
    state_bytes = 16 * sum(parameter.numel() for parameter in deep_model().parameters())
    env = {"ANYZERO_SIM_CAPACITY": str(state_bytes // 8)}
    results = run_on("sim", 1, train_on_a_small_device, tiers(place, place, tmp_path), env=env)
    assert_matches_reference(Offloading(deep_model, adamw, steps=2, batch=one_short_row), results)
    assert run_on("sim", 1, train_on_a_small_device, {}, env=env) == [None]


def resume_under_each_offload(folder):
    use_small_chunks()
    settings = [(3, "nvme", "nvme"), (3, "none", "none"), (2, "cpu", "none"), (3, "nvme", "cpu")]
    settings += [(1, "nvme", "none"), (3, "cpu", "nvme")]
    norms = []
    for step, (stage, *places) in enumerate(settings):
        engine = Offloading(PartlyFrozen, adamw, offload=tiers(*places, folder)).new_engine(stage)
        engine.load_checkpoint(folder / "saved") if step else None
        norms += run_steps(engine, [step])
        engine.save_checkpoint(folder / "saved")
    return [(weights_of(engine), norms)]


@pytest.mark.parametrize("setup", ["shm", "sim"])
def test_a_checkpoint_saved_with_any_offload_resumes_with_any_other(setup, tmp_path):
    results = run_on(setup, 2, resume_under_each_offload, tmp_path)
    assert_matches_reference(Offloading(PartlyFrozen, adamw, steps=6), results)


def wide_model():
    return LanguageModel(width=63, depth=3)


PARKED = [
    Offloading(wide_model, adamw, bf16=True, accumulation=2, persistence=30),
    Offloading(wide_model, rmsprop, accumulation=2),
]


def train_with_states_parked(recipe):
    accelerator, results = anyzero.get_accelerator(), []
    for stage in (0, 2, 3):
        before = accelerator.memory_allocated()
        engine, norms = recipe.new_engine(stage), []
        for step, micro_step in itertools.product(range(recipe.steps), range(2)):
            engine.backward(engine(tokens_for(step, micro_step, dist.get_rank()).to(engine.device)))
            engine.step()
            norms += [engine.get_global_grad_norm()] * micro_step
            state_bytes = engine.footprint().model_state
            engine.offload_states(include=["optim_states", "hp_params"] if step == 1 else None)
            if step != 1:
                assert engine.footprint().device == 0
                assert accelerator.memory_allocated() - before < 0.1 * state_bytes
            if step == 0:
                engine.reload_states()
                assert engine.footprint().host < 0.01 * state_bytes
        results.append((weights_of(engine), norms))
    return results


@pytest.mark.parametrize("recipe", PARKED, ids=["fused", "torch"])
def test_offload_states_frees_the_device_and_training_goes_on(recipe):
    assert_matches_reference(recipe, run_on("sim", 2, train_with_states_parked, recipe))


def use_a_model_while_it_is_parked():
    results = []
    for stage in (1, 3):
        engine, norms = Offloading(persistence=30).new_engine(stage), []
        for step in range(3):
            engine.offload_states()
            loss = engine.module(tokens_for(step, 0, 0).to(engine.device))
            engine.offload_states(include=["lp_params"]) if stage == 1 else None
            engine.backward(loss)
            engine.step()
            norms.append(engine.get_global_grad_norm())
        results.append((weights_of(engine), norms))
    return results


def test_forward_and_backward_bring_back_the_weights_themselves():
    assert_matches_reference(Offloading(), run_on("sim", 1, use_a_model_while_it_is_parked))
