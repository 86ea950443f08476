"""transformers' mixtures of experts, unmodified."""

import copy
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
HAS_GROUPED_MM = hasattr(torch.nn.functional, "grouped_mm")
AUTOCAST = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
BF16 = {"bf16": {"enabled": True}}
ALL_CHOSEN = {"num_experts_per_tok": 4}
"""So that rounding cannot change a token's experts."""
SPARSE = {
    "beam": {"mlp_layer_types": ["dense", "sparse"]},
    "flint": {"mlp_only_layers": [0]},
    "gemma4_text": {"enable_moe_block": True},
    "kolibri1_1": {"mlp_only_layers": [0]},
}
"""For those whose first two layers have no experts by default."""


def job(architecture, size=2, model=tiny_model, settings=None, config=None, **fields):
    config = section(size) | (config or {})
    return Job(partial(model, architecture, **settings or {}), config, **fields)


def train_batch(engine, batches):
    return engine.train_batch({"input_ids": each, "labels": each} for each in batches)


def same_samples_in_another_order(step, micro_step, rank):
    """A pipeline reports the mean of its replicas' losses, so each must have the same."""
    return tokens_for(step, (micro_step + rank) % 3, 0)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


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


def count_waits_for_the_device():
    import anyzero_sim

    engine = job("deepseek_v3").new_engine()
    block = engine.module.model.layers[1].mlp
    x = torch.randn(2, 5, 32, device=engine.device, requires_grad=True)
    _, weights, choices = block.gate(x)
    before = anyzero_sim.host_synchronisations()
    output = block.experts(x.flatten(0, 1), choices, weights)
    torch.autograd.grad(output.sum(), x)
    return anyzero_sim.host_synchronisations() - before


def run_shared_experts_early():
    block, order = job("deepseek_v3").new_engine().module.model.layers[1].mlp, []
    block.shared_experts.down_proj.register_forward_hook(lambda *_: order.append("shared"))
    block.experts.act_fn.register_forward_hook(lambda *_: order.append("routed"))
    block(torch.randn(2, 5, 32, requires_grad=True))
    assert order == ["shared", "routed"]


def copy_the_model():
    engine, tokens = job("mixtral").new_engine(), tokens_for(0, 0, dist.get_rank())
    twin, expected = copy.deepcopy(engine.module), engine(tokens).logits
    with torch.no_grad():
        engine.module.model.layers[0].mlp.experts.down_proj.zero_()
    assert torch.equal(twin(tokens).logits, expected)


def generate_unevenly(job):
    engine, rank = job.new_engine(), dist.get_rank()
    arguments = {"max_new_tokens": 2 + 3 * rank, "do_sample": False, "use_cache": True}
    prompt = tokens_for(0, 0, rank)[:, : 3 + rank]
    expected = job.new_model().eval().generate(input_ids=prompt, **arguments)
    assert torch.equal(engine.eval().generate(input_ids=prompt, **arguments), expected)
    engine.destroy()


def run_on_two_ranks(subtests, jobs, others):
    """`others` are scenarios. One that has a job's name trains it in its own way."""
    scenarios = {name: partial(train, each) for name, each in jobs.items()} | others

    def check(name, outcomes):
        if name in jobs:
            assert_matches(jobs[name], outcomes)

    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios, check, timeout=400)


def with_grouped_kernel(each):
    return partial(train_with_grouped_kernel if HAS_GROUPED_MM else train, each)


def test_named_models_match_one_process_and_generate(subtests):
    jobs = {name: job(name, stage=index % 4) for index, name in enumerate(NAMED)}
    jobs |= {
        "shared experts, checkpointed": job("deepseek_v3", model=checkpointed, optimizer=adamw),
        "LoRA": job("qwen3_moe", model=with_lora, stage=3),
        "grouped": job("gpt_oss", stage=3),
    }
    others = {
        "grouped": with_grouped_kernel(jobs["grouped"]),
        "generate": partial(generate_unevenly, job("deepseek_v3")),
        "overlap": run_shared_experts_early,
        "a copy": copy_the_model,
    }
    run_on_two_ranks(subtests, jobs, others)


@pytest.mark.sweep
def test_named_models_match_with_other_settings(subtests):
    jobs = {
        "balancing loss": job("mixtral", settings={"output_router_logits": True}, stage=3),
        "uneven": job("gpt_oss", settings={"num_local_experts": 3}, stage=2),
        "LoRA, transposed": job("gpt_oss", model=with_lora, settings={"num_local_experts": 3}),
        "autocast": job("gpt_oss", settings=ALL_CHOSEN, config=AUTOCAST, tolerance=0.05),
        "bf16": job("qwen3_moe", settings=ALL_CHOSEN, config=BF16, tolerance=0.05, stage=3),
        "Adafactor": job("olmoe", optimizer=adafactor, stage=2),
        "a vendor's kernel": job("qwen3_moe", model=with_registered_kernel),
        "grouped": job("qwen3_moe"),
    }
    streamed = {"zero_optimization": {"generation_gathered_bytes": 0}}
    others = {
        "grouped": with_grouped_kernel(jobs["grouped"]),
        "generate with LoRA": partial(generate_unevenly, job("qwen3_moe", model=with_lora)),
        "generate, streamed": partial(generate_unevenly, job("mixtral", stage=3, config=streamed)),
    }
    run_on_two_ranks(subtests, jobs, others)


def test_a_layer_waits_for_the_device_once():
    assert run_on("sim", 2, count_waits_for_the_device) == [1, 1]


@pytest.mark.sweep
def test_experts_combine_with_the_other_kinds(subtests):
    tensors, sequences = {"tensor_parallel": {"autotp_size": 2}}, {"sequence_parallel_size": 2}
    split_experts = {"tensor_parallel": {"autotp_size": 2, "preset_model": "mixtral"}}
    jobs = {
        "tensors": job("deepseek_v3", config=tensors, stage=3),
        "tensors within experts": job("gpt_oss", config=split_experts),
        "sequences": job("mixtral", config=sequences, stage=3),
        "sequences, over all ranks": job("qwen3_moe", 4, config=sequences),
        "pipeline": job(
            "qwen3_moe",
            config={"pipeline": {"stages": 2, "split": "auto"}},
            accumulation=3,
            run_step=train_batch,
            batch=same_samples_in_another_order,
            stage=3,
        ),
    }
    run_jobs(subtests, "gloo", 4, jobs)  # where shared experts run early


@pytest.mark.sweep
def test_every_model_with_a_plan_matches_one_process(subtests):
    from tests.parallel.tiny import causal_architectures

    names = causal_architectures("ep")
    jobs = {
        name: job(name, settings=SPARSE.get(name), stage=index % 4, steps=1)
        for index, name in enumerate(names)
    }
    run_jobs(subtests, "gloo", 2, jobs)


@pytest.mark.sweep
@pytest.mark.parametrize("setup", ["shm", "sim"])
def test_named_models_match_on_four_ranks(subtests, setup):
    jobs = {
        name: job(name, 2 + index % 2 * 2, stage=3 - index % 4) for index, name in enumerate(NAMED)
    }
    jobs["more ranks than experts"] = job("gpt_oss", 4, settings={"num_local_experts": 3}, stage=3)
    run_jobs(subtests, setup, 4, jobs)
