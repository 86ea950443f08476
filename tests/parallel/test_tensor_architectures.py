"""transformers' own models, unmodified, train with split tensors as they do in one process."""

import os
import warnings
from dataclasses import replace
from functools import partial
from itertools import cycle

import pytest
import torch
import torch.distributed as dist

from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from tests.parallel.support import Job, assert_matches, run_jobs, run_steps, tiny_model, tokens_for
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on


def job_for(architecture, ranks=2, section=None, stage=1, **settings):
    config = {"tensor_parallel": {"autotp_size": ranks, **(section or {})}}
    return Job(model=partial(tiny_model, architecture, **settings), config=config, stage=stage)


def test_well_known_models_on_two_ranks(subtests):
    experts = {"preset_model": "mixtral"}
    jobs = {
        "llama": job_for("llama", attention_bias=True, mlp_bias=True),
        "qwen3": job_for("qwen3", stage=3),
        "gemma2, with a tied head and capped logits": job_for("gemma2", stage=3),
        "gemma3": job_for("gemma3_text", attn_implementation="eager"),
        "phi3": job_for("phi3"),
        "deepseek_v3": job_for("deepseek_v3", stage=3),
        "three key-value heads": job_for(
            "qwen3", num_attention_heads=6, num_key_value_heads=3, intermediate_size=41
        ),
        "one key-value head for three": job_for(
            "qwen3", num_attention_heads=3, num_key_value_heads=1, attn_implementation="eager"
        ),
        "one fused key-value head": job_for("phi3", num_key_value_heads=1),
        "norms with a row for each head, which the plan omits": job_for("cohere", use_qk_norm=True),
        "llama4's experts": job_for("llama4_text"),
        "mixtral's experts": job_for("mixtral", section=experts, stage=3),
        "interleaved experts with biases": job_for("gpt_oss", section=experts),
        "bloom's preset": job_for("bloom", section={"preset_model": "bloom"}),
        "gpt2, by layer specs": job_for(
            "gpt2",
            section={
                "partition_config": {
                    "layer_specs": [
                        {"patterns": [r".*\.c_(attn|fc)\.weight$"]},
                        {"patterns": [r".*\.c_proj\.weight$"], "partition_type": "row"},
                    ]
                }
            },
        ),
    }
    run_jobs(subtests, "shm", 2, jobs)


def with_lora(architecture="llama", *, settings=None, **options):
    import peft

    options = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | options
    model = tiny_model(architecture, **settings or {})
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def recomputing():
    model = tiny_model("qwen3")
    model.gradient_checkpointing_enable()
    return model


def test_lora_and_recomputation(subtests):
    biases = {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}
    everything = ["q_proj", "o_proj", "embed_tokens", "lm_head"]
    models = {
        "lora": with_lora,
        "with biases, and one key-value head": partial(with_lora, settings=biases, lora_bias=True),
        "on the vocabulary": partial(with_lora, target_modules=everything),
        "with a trained copy of the head": partial(with_lora, modules_to_save=["lm_head"]),
        "on fused layers": partial(with_lora, "phi3"),
        "on gathered layers": partial(with_lora, "olmo2"),
        "on latent attention": partial(with_lora, "minicpm3"),
        "recomputed": recomputing,
    }
    stages = cycle([3, 1])
    jobs = {name: replace(job_for("", stage=next(stages)), model=m) for name, m in models.items()}
    run_jobs(subtests, "shm", 2, jobs)


def sampling_ranks_agree_whatever_their_seeds():
    prompt = tokens_for(0, 0, 0)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 6, "use_cache": True}
    for job in (
        job_for("llama", stage=3, num_key_value_heads=1),
        replace(job_for(""), model=with_lora),
    ):
        engine, plain = job.new_engine().eval(), job.new_model().eval()
        for choice in ({"do_sample": True}, {"num_beams": 2}, {"cache_implementation": "static"}):
            torch.manual_seed(0)
            expected = plain.generate(input_ids=prompt, **options, **choice)
            torch.manual_seed(dist.get_rank())
            assert torch.equal(engine.generate(input_ids=prompt, **options, **choice), expected)


def logits_beside_a_loss_are_plain_and_whole():
    job, tokens = job_for("gemma2"), tokens_for(0, 0, 0)
    found, expected = (
        m(input_ids=tokens, labels=tokens) for m in (job.new_engine(), job.new_model())
    )
    assert type(found) is type(expected) and type(found.logits) is torch.Tensor
    torch.testing.assert_close(dict(found), dict(expected))


def attention_weights_are_those_of_all_heads():
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    job, tokens = job_for("qwen3", attn_implementation="eager", **heads), tokens_for(0, 0, 0)
    found, expected = (
        model(input_ids=tokens, output_attentions=True).attentions
        for model in (job.new_engine(), job.new_model())
    )
    assert len(found) == 2
    torch.testing.assert_close(found, expected)


def every_style_of_transformers_is_known():
    from transformers.distributed import tensor_parallel

    for name, style in tensor_parallel.ALL_PARALLEL_STYLES.items():
        if type(style).__module__ == tensor_parallel.__name__:
            model = tiny_model()
            model.tp_plan["absent"] = name
            replace(job_for(""), model=lambda model=model: model).new_engine().destroy()


def adapters_drop_alike_where_their_input_is_whole():
    job = replace(job_for(""), model=partial(with_lora, "minicpm3", lora_dropout=0.5))
    engine, masks = job.new_engine(), {}
    for name, module in engine.named_modules():
        if isinstance(module, torch.nn.Dropout):
            module.register_forward_hook(
                lambda *call, name=name: masks.update({name: (call[2] == 0).tolist()})
            )
    torch.manual_seed(dist.get_rank())
    run_steps(job, engine, [0])
    dist.all_gather_object(both := [None, None], masks)
    assert len(masks) == 16
    for name in masks:
        assert (both[0][name] != both[1][name]) == (".o_proj" in name or ".down_proj" in name), name


def fused_layers_are_not_gathered():
    engine = job_for("phi3").new_engine()
    assert engine.module.model.layers[0].self_attn.qkv_proj(torch.ones(32)).shape == (32,)
    assert engine.module.config.num_attention_heads == 4


def adapters_that_would_be_wrong_are_refused():
    with pytest.raises(ConfigError, match=r"layers\.0\.self_attn\.q_proj.*Dora"):
        replace(job_for(""), model=partial(with_lora, use_dora=True)).new_engine()
    merged = replace(job_for(""), model=with_lora).new_engine().module.merge_and_unload()
    with pytest.raises(AnyzeroError, match="was replaced"):
        merged(tokens_for(0, 0, 0))


def compiled_blocks_train_alike():
    job = job_for("llama", stage=3)
    engine = job.new_engine()
    engine.compile(backend="aot_eager")
    assert_matches(job, [run_steps(job, engine, range(job.steps))])


def test_what_scripts_do_with_a_split_model(subtests):
    scenarios = [
        sampling_ranks_agree_whatever_their_seeds,
        logits_beside_a_loss_are_plain_and_whole,
        adapters_drop_alike_where_their_input_is_whole,
        attention_weights_are_those_of_all_heads,
        every_style_of_transformers_is_known,
        fused_layers_are_not_gathered,
        adapters_that_would_be_wrong_are_refused,
        compiled_blocks_train_alike,
    ]
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, timeout=400)


def train_or_refuse(architecture):
    """The outcome, with any warnings, or else the refusal."""
    job = job_for(architecture)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AnyzeroWarning)
        try:
            engine = job.new_engine()
        except ConfigError as error:
            return str(error)
        outcome = run_steps(job, engine, range(job.steps))
    engine.destroy()
    return outcome, [str(each.message) for each in caught if each.category is AnyzeroWarning]


@pytest.mark.sweep
def test_every_causal_model_with_a_plan_is_right_or_refused_by_name(subtests):
    from tests.parallel.tiny import causal_architectures

    names = os.environ.get("ARCHITECTURES", "").split() or causal_architectures()
    right = []

    def check(name, results):
        if isinstance(refusal := results[0], str):
            print(f"{name} is refused: {refusal}")
            assert all("model.layers." in each for each in results)
            return
        for message in results[0][1]:
            print(f"{name} warns: {message}")
            assert "unchecked" not in message and "drifting" not in message
        assert_matches(job_for(name), [outcome for outcome, _ in results])
        right.append(name)

    scenarios = for_each(names, train_or_refuse)
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, check, timeout=600)
    print(f"{len(right)} of {len(names)} are right.")
    assert len(right) >= 0.9 * len(names)
