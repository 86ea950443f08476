"""A script moves weights off the device and back, a parameter at a time, as ms-swift does."""

import copy
import io
from dataclasses import replace
from functools import partial

import pytest
import torch

import anyzero
from anyzero.errors import AnyzeroError
from anyzero.zero import GatheredParameters
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, adamw, assert_matches_reference, run_steps, weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

SHALLOW = Recipe(partial(LanguageModel, depth=1), adamw, persistence=30)
RECIPES = {"fp32": SHALLOW, "bf16": replace(SHALLOW, bf16=True)}


def move(model, device):
    for parameter in model.parameters():
        holder = getattr(parameter, "ds_tensor", parameter)
        holder.data = holder.data.to(device, non_blocking=True)


def move_and_measure(model, device):
    """By how many bytes the device's memory grows."""
    accelerator = anyzero.get_accelerator()
    before = accelerator.memory_allocated()
    move(model, device)
    holders = [getattr(parameter, "ds_tensor", parameter) for parameter in model.parameters()]
    assert {holder.device for holder in holders} == {torch.device(device)}
    return accelerator.memory_allocated() - before


def bytes_on_each_rank(recipe, stage):
    size = sum(parameter.numel() for parameter in recipe.new_model().parameters())
    return size * (2 if recipe.bf16 else 4) // (2 if stage == 3 else 1)


def train_between_moves(recipe):
    results = []
    for stage in (2, 3):
        engine, norms, size = recipe.new_engine(stage), [], bytes_on_each_rank(recipe, stage)
        for step in range(recipe.steps):
            grown = move_and_measure(engine, "cpu")
            assert grown <= -0.95 * size
            if stage == 2 or step != 1:  # at stage 3 they come back by themselves
                assert move_and_measure(engine, engine.device) <= -grown
            norms += run_steps(engine, [step])
        results.append((weights_of(engine), norms))
    return results


def move_a_reference_model():
    recipe, tokens = SHALLOW, tokens_for(0, 0, 0)
    for stage in (0, 3):
        engine, plain = new_reference(recipe, stage), recipe.new_model()
        for _ in range(2):
            grown = move_and_measure(engine, "cpu")
            assert grown <= -0.95 * bytes_on_each_rank(recipe, stage)
            for model in (engine.module, plain) if stage == 0 else ():
                model.norm.weight.data.mul_(2)  # an edit in host memory is kept
            assert move_and_measure(engine, engine.device) <= -grown
            with torch.no_grad():
                torch.testing.assert_close(engine(tokens.to(engine.device)).cpu(), plain(tokens))


def new_reference(recipe, stage):
    return anyzero.initialize(model=recipe.new_model(), config=recipe.config(stage))[0]


def move_before_initialize():
    recipe, device = SHALLOW, anyzero.get_accelerator().current_device_name()
    anyzero.zero.Init(model := recipe.new_model())
    grown = move_and_measure(model, "cpu")
    assert grown <= -0.95 * bytes_on_each_rank(recipe, 3)
    assert move_and_measure(model, device) == -grown
    engine = anyzero.initialize(model=model, optimizer=adamw(model), config=recipe.config(3))[0]
    norms = run_steps(engine, range(recipe.steps))
    return [(weights_of(engine), norms)]


def what_the_config_offloads_stays_in_host_memory():
    config = SHALLOW.config(3)
    config["zero_optimization"]["offload_param"] = {"device": "cpu"}
    with anyzero.zero.Init(config_dict_or_path=config):
        model = SHALLOW.new_model()
    for _ in ("before initialize", "after"):
        move(model, "cpu")
        move(model, anyzero.get_accelerator().current_device_name())
        assert model.embed.weight.ds_tensor.device.type == "cpu"
        anyzero.initialize(model=model, config=config)


def misuse_is_refused():
    engine = SHALLOW.new_engine(3)
    norms = run_steps(engine, [0])
    weight = engine.module.embed.weight
    share, other = weight.ds_tensor, engine.module.blocks[0].up.weight.ds_tensor
    assert (share.dtype, share.element_size(), share.device) == (torch.float32, 4, engine.device)
    for values in (torch.zeros(share.shape), other.data, share.data.to(torch.float16)):
        with pytest.raises(AnyzeroError, match=r"embed\.weight can be given only itself"):
            share.data = values
    with pytest.raises(AnyzeroError, match="but not to meta"):
        share.data = share.data.to("meta")
    with pytest.raises(AnyzeroError, match="cannot be saved"):
        torch.save(share.data.cpu(), io.BytesIO())
    with pytest.raises(AttributeError, match="GatheredParameters"):
        share.data.norm()
    with pytest.raises(AnyzeroError, match="is a copy"):
        copy.deepcopy(share).data  # noqa: B018
    with pytest.raises(AnyzeroError, match="--offload_optimizer"):
        engine.optimizer.state[weight]["exp_avg_offload_buffer"] = torch.empty(weight.ds_shape)
    with GatheredParameters(weight):
        assert share.device == engine.device
    norms += run_steps(engine, [1, 2])
    return [(weights_of(engine), norms)]


def test_the_device_is_freed_and_training_goes_on(subtests):
    def check(name, results):
        if results[0]:
            assert_matches_reference(RECIPES.get(name, SHALLOW), results)

    others = (
        move_a_reference_model,
        move_before_initialize,
        what_the_config_offloads_stays_in_host_memory,
        misuse_is_refused,
    )
    scenarios = {name: partial(train_between_moves, recipe) for name, recipe in RECIPES.items()}
    scenarios |= {scenario.__name__: scenario for scenario in others}
    run_scenarios(subtests, partial(run_on, "sim", 2), scenarios, check)
