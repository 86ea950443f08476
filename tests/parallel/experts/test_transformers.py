"""transformers' mixtures of experts, unmodified."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from tests.parallel.experts.models import section
from tests.parallel.support import Job, assert_matches, run_jobs, tiny_model, tokens_for, train
from tests.support.parity import adamw
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

pytest.importorskip("transformers")

NAMED = "mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "olmoe"


def job(architecture, size=2, model=tiny_model, settings=None, **fields):
    return Job(partial(model, architecture, **settings or {}), section(size), **fields)


def checkpointed(architecture, **settings):
    model = tiny_model(architecture, **settings)
    model.gradient_checkpointing_enable()
    return model


def with_lora(architecture, **settings):
    import peft

    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False
    )
    return peft.get_peft_model(tiny_model(architecture, **settings), config)


def with_registered_kernel(architecture):
    """As a vendor's would be. It sorts by `num_experts`, and so needs the local number."""
    from transformers.integrations import moe

    moe.ALL_EXPERTS_FUNCTIONS.register("vendor", moe.grouped_mm_experts_forward)
    model = tiny_model(architecture)
    model.config._experts_implementation = "vendor"
    return model


def train_with_grouped_kernel(job):
    """The CPU's `grouped_mm` stands in for a device's."""
    with pytest.MonkeyPatch.context() as patch:
        calls, kernel = [], torch.nn.functional.grouped_mm
        patch.setattr(anyzero.get_accelerator(), "has_grouped_mm", lambda dtype: True)
        patch.setattr(
            torch.nn.functional, "grouped_mm", lambda *a, **k: calls.append(1) or kernel(*a, **k)
        )
        outcome = train(job)
    assert calls
    return outcome


def generate_unevenly(job):
    engine, rank = job.new_engine(), dist.get_rank()
    arguments = {"max_new_tokens": 2 + 3 * rank, "do_sample": False, "use_cache": True}
    prompt = tokens_for(0, 0, rank)[:, : 3 + rank]
    expected = job.new_model().eval().generate(input_ids=prompt, **arguments)
    assert torch.equal(engine.eval().generate(input_ids=prompt, **arguments), expected)
    engine.destroy()


def test_named_models_match_one_process_and_generate(subtests):
    jobs = {name: job(name, stage=index % 4) for index, name in enumerate(NAMED)}
    jobs |= {
        "shared experts, checkpointed": job("deepseek_v3", model=checkpointed, optimizer=adamw),
        "balancing loss": job("mixtral", settings={"output_router_logits": True}, stage=3),
        "uneven": job("gpt_oss", settings={"num_local_experts": 3}, stage=2),
        "LoRA": job("qwen3_moe", model=with_lora, stage=3),
        "LoRA, transposed": job("gpt_oss", model=with_lora, settings={"num_local_experts": 3}),
        "a vendor's kernel": job("qwen3_moe", model=with_registered_kernel),
    }
    scenarios = {name: partial(train, each) for name, each in jobs.items()}
    if hasattr(torch.nn.functional, "grouped_mm"):
        for name in "qwen3_moe", "gpt_oss":
            scenarios[f"{name}, grouped"] = partial(train_with_grouped_kernel, jobs[name])
            jobs[f"{name}, grouped"] = jobs[name]
    streamed = {"zero_optimization": {"generation_gathered_bytes": 0}}
    generating = {
        "generate": job("deepseek_v3"),
        "generate with LoRA": job("qwen3_moe", model=with_lora),
        "generate, streamed": replace(job("mixtral", stage=3), config=section(2) | streamed),
    }
    scenarios |= {name: partial(generate_unevenly, each) for name, each in generating.items()}

    def check(name, outcomes):
        if name in jobs:
            assert_matches(jobs[name], outcomes)

    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios, check, timeout=400)


@pytest.mark.sweep
def test_every_model_with_a_plan_matches_one_process(subtests):
    from tests.parallel.tiny import causal_architectures

    names = causal_architectures("ep")
    jobs = {name: job(name, stage=index % 4, steps=1) for index, name in enumerate(names)}
    run_jobs(subtests, "gloo", 2, jobs)


@pytest.mark.sweep
@pytest.mark.parametrize("setup", ["shm", "sim"])
def test_named_models_match_on_four_ranks(subtests, setup):
    jobs = {
        name: job(name, 2 + index % 2 * 2, stage=3 - index % 4) for index, name in enumerate(NAMED)
    }
    jobs["more ranks than experts"] = job("gpt_oss", 4, settings={"num_local_experts": 3}, stage=3)
    run_jobs(subtests, setup, 4, jobs)
