"""What scripts that were written for DeepSpeed do around `generate`."""

from functools import partial
from unittest.mock import patch

import torch

import anyzero
from anyzero.zero import GatheredParameters
from tests.generation.support import (
    Writer,
    assert_generates_as,
    counting_gathers,
    plain_copy,
    prompt_on,
    recipe_with,
    times,
)
from tests.support.parity import assert_matches_reference, run_steps, weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on


def hooks_come_off_and_go_on_again():
    """As TRL, ms-swift and axolotl do it."""
    engine = recipe_with().new_engine(3)
    norms = run_steps(engine, [0])
    plain = plain_copy(engine)
    with GatheredParameters(engine.parameters()), counting_gathers() as gathers:
        offload = engine.optimizer.parameter_offload
        named = [*offload.module.named_parameters(), *offload.module.ds_external_parameters()]
        for _, parameter in named:
            parameter.ds_active_sub_modules.clear()
        for hook in offload.forward_hooks + offload.backward_hooks:
            hook.remove()
        offload.forward_hooks, offload.backward_hooks = [], []
        assert_generates_as(plain, engine)
        assert not hasattr(offload, "param_coordinator")
        offload._register_deepspeed_module(offload.module)
    assert not gathers
    norms += run_steps(engine, [1])
    return [(weights_of(engine), norms)]


def deepspeeds_own_context_makes_the_model_whole():
    engine = recipe_with(0).new_engine(3)
    plain = plain_copy(engine)
    with anyzero.zero.unwrap_model_for_generation(engine) as model, counting_gathers() as gathers:
        assert_generates_as(plain, model)
    assert not gathers


def the_hybrid_engine():
    section = {"enabled": True, "max_out_tokens": 512, "release_inference_cache": True}
    accelerator = type(anyzero.get_accelerator())
    for pinned in (True, False):
        config = recipe_with(config={"hybrid_engine": section | {"pin_parameters": pinned}}).config(
            3
        )
        engine = anyzero.DeepSpeedHybridEngine(None, Writer(), config=config)
        assert isinstance(engine, anyzero.DeepSpeedHybridEngine)
        plain = plain_copy(engine)
        with counting_gathers() as gathers, patch.object(accelerator, "empty_cache") as emptied:
            engine.fuse_lora_weight()
            assert_generates_as(plain, engine.eval())
            engine.unfuse_lora_weight()
        assert (set(times(gathers)) == {1}) == pinned
        assert emptied.call_count == 1
    ordinary = recipe_with().new_engine(3)
    assert not isinstance(ordinary, anyzero.DeepSpeedHybridEngine)
    assert not hasattr(ordinary, "fuse_lora_weight")


def the_partition_cache_can_be_emptied():
    engine = recipe_with(keep_gathered_bytes=1 << 30).new_engine(3)
    with torch.no_grad():
        engine(prompt_on(engine.device))
    assert engine.footprint().gathered > 0
    engine.empty_partition_cache()
    assert engine.footprint().gathered == engine.footprint().scratch == 0
    forward = engine.forward
    engine.forward = lambda tokens: (forward(tokens), engine.optimizer.empty_partition_cache())[0]
    norms = run_steps(engine, range(2))

    whole = anyzero.initialize(model=Writer(), config=engine.config | {"zero_optimization": {}})[0]
    whole.empty_partition_cache()
    return [(weights_of(engine), norms)]


def test_they_work(subtests):
    def check(name, results):
        if results[0]:
            assert_matches_reference(recipe_with(), results)

    scenarios = [
        hooks_come_off_and_go_on_again,
        deepspeeds_own_context_makes_the_model_whole,
        the_hybrid_engine,
        the_partition_cache_can_be_emptied,
    ]
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios, check)
