"""transformers' and peft's own ways of generating, at stage 3."""

import copy
import warnings
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock, patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from transformers.integrations import deepspeed as integration

import anyzero
from anyzero.mesh import ParamSpec
from anyzero.zero.generation.estimate import Call, estimate
from tests.generation.support import counting_gathers, recipe_with, times
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

GREEDY = {"do_sample": False, "pad_token_id": 0}
CAPACITY = 24 << 20


def llama(width=32, layers=4):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = hf.LlamaConfig(vocab_size=64, num_attention_heads=2, eos_token_id=None, **sizes)
    return hf.LlamaForCausalLM(config).eval()


def with_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    return peft.get_peft_model(llama(), config).eval()


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = hf.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config).eval()


def gemma4():
    """Its layers differ, so its config refuses to say how wide a head is."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 8, "global_head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    per_layer = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4}
    config = hf.Gemma4TextConfig(
        vocab_size=64, num_hidden_layers=2, eos_token_id=None, **sizes, **heads, **per_layer
    )
    return hf.Gemma4ForCausalLM(config).eval()


def start(model, budget=None):
    return anyzero.initialize(model=model, config=recipe_with(budget).config(3))[0]


def prompts(rows=2, length=5):
    data = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(3, 64, (rows, length), generator=data)


def each_unit_is_gathered_once(build, **options):
    plain, engine = build(), start(build())
    options |= GREEDY | {"input_ids": prompts(), "max_new_tokens": 3 + 2 * dist.get_rank()}
    for generate in (engine.generate, engine.module.generate):
        with counting_gathers() as gathers:
            tokens = generate(**options)
        assert torch.equal(tokens, plain.generate(**options | {"synced_gpus": False}))
        assert set(times(gathers)) == {1}
        assert engine.footprint().gathered == 0


def ranks_keep_step_only_while_all_stream():
    """Under a Trainer's stage-3 config, transformers' own default is always to keep step."""
    plain, engines = with_lora(), {budget: start(with_lora(), budget) for budget in (None, 0)}
    options = GREEDY | {"input_ids": prompts(), "max_new_tokens": 2 + dist.get_rank()}
    expected = plain.generate(**options)
    stage_3 = Mock(is_zero3=lambda: True)  # the real one wants a package called deepspeed
    integration.set_hf_deepspeed_config(stage_3)
    for budget, engine in engines.items():
        with patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as all_reduce:
            assert torch.equal(engine.generate(**options), expected)
        assert all_reduce.called == (budget == 0)
        if dist.get_rank() == 1:
            assert torch.equal(engine.generate(**options), expected)
        dist.barrier()
    integration.unset_hf_deepspeed_config()


def ranks_with_their_own_experts_keep_step():
    """Such a model makes collectives in forward, so each rank must run as many as the others."""
    model, forwards, rank = llama(), [], dist.get_rank()
    experts = model.model.layers[0].mlp.up_proj
    rows, columns = experts.weight.shape
    spec = ParamSpec(split_over=["dp"], shape=[2 * rows, columns], offsets=[rank * rows, 0])
    config = recipe_with().config(3)
    engine = anyzero.initialize(model=model, config=config, param_specs={experts.weight: spec})[0]
    experts.register_forward_hook(lambda *_: forwards.append(None))
    stage_3 = Mock(is_zero3=lambda: True)
    integration.set_hf_deepspeed_config(stage_3)
    engine.generate(prompts(), max_new_tokens=2 + rank, **GREEDY)
    integration.unset_hf_deepspeed_config()
    assert len(forwards) == 3


def continuous_batching():
    plain, engine, inputs = llama(), start(llama()), prompts()
    expected = plain.generate(inputs, max_new_tokens=4, **GREEDY)[:, -4:].tolist()
    with counting_gathers() as gathers:
        outputs = engine.generate_batch(
            inputs.tolist(),
            hf.GenerationConfig(max_new_tokens=4, eos_token_id=-1, **GREEDY),
            hf.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32),
            persistent_manager=True,
        )
    assert [output.generated_tokens for output in outputs.values()] == expected
    assert set(times(gathers)) == {1}
    assert not hasattr(engine.module, "_cached_continuous_batching_manager")


def test_they_give_the_plain_models_tokens(subtests):
    once = each_unit_is_gathered_once
    scenarios = {
        "llama": partial(once, llama),
        "synced": partial(once, llama, synced_gpus=True),
        "beams": partial(once, llama, num_beams=2),
        "static cache": partial(once, llama, cache_implementation="static"),
        "lora": partial(once, with_lora),
        "t5": partial(once, t5),
        "gemma 4": partial(once, gemma4),
        "experts": ranks_with_their_own_experts_keep_step,
        "by default": ranks_keep_step_only_while_all_stream,
        "generate_batch": continuous_batching,
    }
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)


def test_layers_that_differ_are_estimated_by_the_largest():
    def needs(**sizes):
        model = SimpleNamespace(config=hf.LlamaConfig(num_hidden_layers=2, **sizes))
        return estimate(Call(model, [torch.zeros(1, 100)], {}))

    found = needs(head_dim=8, per_layer_config={1: {"head_dim": 16}})
    assert found.is_complete
    assert found == needs(head_dim=16) > needs(head_dim=8)


def generate_on_a_small_device():
    """The weights take 10 MiB, and a rank has half of them."""
    plain = llama(width=128, layers=16)
    options = GREEDY | {"max_new_tokens": 2}
    few, many = prompts(1, 8), prompts(32, 22)  # whose cache takes 11 MiB

    engine = start(copy.deepcopy(plain))
    for inputs, is_held in [(few, True), (many, False)]:
        with counting_gathers() as gathers, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tokens = engine.generate(inputs.to(engine.device), **options)
        assert torch.equal(tokens.cpu(), plain.generate(inputs, **options))
        assert (set(times(gathers)) == {1}) == is_held

    engine = start(engine.module, budget=CAPACITY)
    with pytest.raises(torch.OutOfMemoryError):  # as it would have, had the default held all
        engine.generate(many.to(engine.device), **options)
    assert engine.footprint().gathered == 0
    assert torch.equal(
        engine.generate(few.to(engine.device), **options).cpu(), plain.generate(few, **options)
    )


def test_the_default_budget_leaves_room_for_the_cache():
    run_on("sim", 2, generate_on_a_small_device, env={"ANYZERO_SIM_CAPACITY": str(CAPACITY)})
