"""Sequence parallelism trains transformers' models as one process does, in both conventions."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from anyzero.errors import ConfigError
from anyzero.optim.classes import Muon
from tests.parallel import outside_code, sequence_calls
from tests.parallel.flash_stand_in import flash_model
from tests.parallel.sequences import (
    job_of,
    loss_from_logits,
    masked_by_head,
    own_loss,
    packed,
    padded,
    plain,
    prompted,
    train_on_slices,
)
from tests.parallel.support import assert_matches, run_steps, tiny_model, train, train_reference
from tests.support.parity import adamw
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

EAGER = {"attn_implementation": "eager"}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
ON_HOST = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
# The first of two slices is within the original length, and the whole sequence is not.
DYNAMIC = {
    "max_position_embeddings": 8,
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0},
}
LONG = {
    "original_max_position_embeddings": 8,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [5] * 4},
}
# Its second layer scales queries by their place, and its first attends within chunks.
LLAMA_4 = {"no_rope_layers": [1, 0], "floor_scale": 2, "attn_scale": 1.0, "attention_chunk_size": 5}
NO_DROPOUT_IN_BERT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
WITHOUT_A_TP_PLAN = (
    "bert biogpt bitnet ctrl ergo falcon gpt2 gpt_bigcode jetmoe mamba modernbert-decoder opt "
    "persimmon roberta stablelm"
).split()


def heads(queries, keys):
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "hidden_size": 24}


def checkpointed(is_reentrant, architecture="llama", **settings):
    model = tiny_model(architecture, **settings)
    model.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


def with_lora():
    from peft import LoraConfig, get_peft_model

    settings = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return get_peft_model(tiny_model(), settings)


def classifier():
    from transformers import LlamaForSequenceClassification

    return LlamaForSequenceClassification(tiny_model().config)


def class_loss(model, batch):
    return own_loss(model, batch | {"labels": batch["input_ids"][:, 0] % 2})


def two_lengths(model, batch):
    """Both forward passes come before either is recomputed."""
    return own_loss(model, batch) + own_loss(model, {n: x[:, :6] for n, x in batch.items()})


def one_row(*place):
    return {name: value[:1] for name, value in packed(*place).items()}


def muon(model):
    hidden = [p for p in model.model.layers.parameters() if p.dim() > 1]
    rest = [p for p in model.parameters() if not any(p is other for other in hidden)]
    return Muon(
        [{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False, "eps": 0.01}]
    )


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), lr=0.02, eps=(1e-3, 1e-3))


def between_the_norms(job, replicas):
    """The job, with clipping that only some of its steps reach."""
    norms = train_reference(job, replicas)[0].norms
    job = replace(job, clipping=(min(norms) + max(norms)) / 2)
    norms = train_reference(job, replicas)[0].norms
    assert min(norms) < job.clipping < max(norms)
    return job


def basics(size, replicas):
    job = job_of(size, batch=padded)
    clipped = between_the_norms(replace(job, steps=3, accumulation=2), replicas)
    offloaded = replace(job, config=job.config | {"zero_optimization": ON_HOST})
    return {
        **clipped.at_stages("SGD"),
        **replace(job, optimizer=adamw, tolerance=2e-3).at_stages("AdamW"),
        **replace(job, optimizer=muon, tolerance=2e-3).at_stages("Muon"),
        **replace(job, optimizer=adafactor, tolerance=2e-3).at_stages("Adafactor"),
        **offloaded.at_stages("offload", [3]),
        **replace(job, model=partial(checkpointed, False)).at_stages("checkpoints", [2, 3]),
        **replace(job, model=partial(checkpointed, True)).at_stages("reentrant", [3]),
    }


def masks_and_models(size):
    job = partial(job_of, size, steps=1)
    return {
        "a slice with no labels": job(batch=prompted),
        "packed": job(batch=packed),
        "packed, eager": job(settings=EAGER, batch=packed),
        "a mask for each head": job(batch=masked_by_head),
        "a window": job("mistral"),
        "a window, packed": job("mistral", {"sliding_window": 3}, batch=packed),
        "sinks": job("gpt_oss", EAGER, batch=padded, stage=3),
        "a soft cap": job("gemma2", EAGER | {"attn_logit_softcapping": 0.1}),
        "flash, padded": job(model=partial(flash_model, "gpt_oss"), batch=padded),
        "flash, packed": job(model=partial(flash_model, "gemma2"), batch=one_row),
        "one key head": job(settings=heads(4, 1)),
        "one query head": job(settings=heads(1, 1)),
        "uneven heads": job(settings=heads(3, 3)),
        "uneven groups": job(settings=heads(6, 3), batch=padded),
        "torn groups": job(settings=heads(6, 2) | EAGER),
        "dynamic rotation": job(settings=DYNAMIC),
        "long rotation": job("phi3", LONG),
        "a balancing loss": job("mixtral", BALANCED, batch=padded),
        "outside code": job(model=outside_code.harmless, batch=packed, stage=3, steps=2),
        "outside code, balanced": job(model=partial(outside_code.harmless, "mixtral", **BALANCED)),
        "dropped keywords": job(model=partial(checkpointed, True, "stablelm"), batch=packed),
        "dropped keywords, outside code": job(model=partial(outside_code.harmless, "nemotron")),
        "counted queries": job(model=partial(checkpointed, False, "llama4_text", **LLAMA_4)),
        "an encoder": job("bert", NO_DROPOUT_IN_BERT, batch=padded),
        "falcon": job("falcon", batch=padded),
        "learned positions": job("gpt2", {"vocab_size": 61}),
        **{name: job(name) for name in ("qwen3", "gemma", "gemma3_text", "phi3", "deepseek_v3")},
    }


def whole_batches_only(size):
    job = partial(job_of, size, steps=1)
    return {
        "the script's own loss": job(loss=loss_from_logits, stage=2),
        "a classifier": job(model=classifier, loss=class_loss),
        "the script's own head": job(model=outside_code.with_own_head),
        "LoRA": job(model=with_lora, stage=3),
        "fewer tokens than ranks": job(
            batch=partial(plain, length=size - 1), loss=sequence_calls.sum_of_logits
        ),
        "two lengths": job(model=partial(checkpointed, False), loss=two_lengths),
        "a count of labels": job(loss=partial(own_loss, num_items_in_batch=50)),
        "a cache by default": job(settings={"use_cache": True}),
    }


ONLY_IN_SWEEPS = {
    *("SGD, stage 1", "packed, eager", "a window", "a soft cap", "one key head", "uneven heads"),
    *("long rotation", "an encoder", "falcon", "qwen3", "gemma", "gemma3_text", "phi3"),
}
ALSO_IN_SLICES = [
    *("SGD, stage 3", "a slice with no labels", "packed", "a mask for each head"),
    *("flash, packed", "a balancing loss", "dropped keywords"),
]


def run(subtests, setup, ranks, whole, sliced=None, calls=()):
    """Train the jobs of `whole` by the config's key, and those of `sliced` in DeepSpeed's way."""
    sliced = {f"{name}, in slices": job for name, job in (sliced or {}).items()}
    scenarios = {name: partial(train, job) for name, job in whole.items()}
    scenarios |= {name: partial(train_on_slices, job) for name, job in sliced.items()}
    scenarios |= {call.__name__: call for call in calls}

    def check(name, outcomes):
        if job := (whole | sliced).get(name):
            assert_matches(job, outcomes)

    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check, timeout=400)


def test_two_ranks_match_one_process(subtests):
    jobs = masks_and_models(2) | {n: job for n, job in basics(2, 1).items() if "SGD" in n}
    whole = {name: job for name, job in jobs.items() if name not in ONLY_IN_SWEEPS}
    sliced = {name: jobs[name] for name in ALSO_IN_SLICES}
    calls = [*sequence_calls.ON_TWO_RANKS, *outside_code.ON_TWO_RANKS]
    run(subtests, "shm", 2, whole | whole_batches_only(2), sliced, calls)


@pytest.mark.sweep
def test_four_ranks_match_one_process(subtests):
    jobs = basics(4, 1) | masks_and_models(4)
    replicated = {n: job for n, job in basics(2, 2).items() if "SGD" in n or job.stage == 3}
    jobs |= {f"two replicas, {name}": job for name, job in replicated.items()}
    sliced = {n: job for n, job in jobs.items() if "SGD" in n or job.batch in (packed, prompted)}
    run(subtests, "shm", 4, jobs | whole_batches_only(4), sliced, [overflow_on_one_rank])


@pytest.mark.sweep
@pytest.mark.parametrize("setup", ["shm", "gloo", "sim"])
def test_each_setup_matches_one_process(subtests, setup):
    jobs = basics(2, 1) | {"idle rank": job_of(2, settings=heads(1, 1), batch=packed)}
    if setup == "sim":  # on a device, Muon orthogonalises in fp16
        jobs = {name: job for name, job in jobs.items() if job.optimizer is not muon}
    sliced = {name: job for name, job in jobs.items() if job.stage == 3}
    run(subtests, setup, 2, jobs, sliced, [overflow_on_one_rank])


@pytest.mark.sweep
def test_the_other_masks_and_models_match_on_two_ranks(subtests):
    jobs = masks_and_models(2)
    whole = {name: job for name, job in jobs.items() if name in ONLY_IN_SWEEPS}
    sliced = {name: job for name, job in jobs.items() if name not in ALSO_IN_SLICES}
    run(subtests, "shm", 2, whole, sliced)


def overflow_on_one_rank():
    """That step is skipped on all ranks, and the next is plain PyTorch's first."""
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}
    for stage in range(4):
        job = job_of(2, config=fp16, stage=stage, steps=1, tolerance=1e-2)
        engine = job.new_engine()
        spoil = engine.module.model.layers[0].mlp.register_full_backward_hook(
            lambda module, gradients, _: (
                gradients[0] * (torch.inf if dist.get_rank() == 1 else 1),
            )
        )
        run_steps(job, engine, [1])
        spoil.remove()
        assert engine.skipped_steps == 1
        outcome = run_steps(job, engine, [0])
        assert engine.skipped_steps == 1
        assert_matches(job, [outcome])


def train_or_refuse(job):
    """In both conventions."""
    try:
        whole = train(job)
    except ConfigError as error:
        return str(error)
    return whole, train_on_slices(job)


@pytest.mark.sweep
def test_every_model_is_right_or_is_refused_by_name(subtests):
    from transformers import CONFIG_MAPPING

    from tests.parallel.tiny import causal_architectures

    jobs, right = {}, []
    for name in dict.fromkeys([*causal_architectures(), *WITHOUT_A_TP_PLAN]):
        has_router = hasattr(CONFIG_MAPPING[name], "output_router_logits") and name != "flint"
        settings = {"output_router_logits": True} if has_router else {}
        if name == "bert":  # whose names for dropout the tiny models do not know
            settings = NO_DROPOUT_IN_BERT
        jobs[name] = job_of(2, name, settings, batch=padded, steps=1)

    def check(name, outcomes):
        if isinstance(outcomes[0], str):
            classes = {type(module).__name__ for module in jobs[name].new_model().modules()}
            assert any(f"({kind})" in outcomes[0] for kind in classes), outcomes[0]
            assert outcomes[0] == outcomes[1]
            print(f"{name}: {outcomes[0].split(': ')[1].split('. ')[0]}")
        else:
            for of_each_rank in zip(*outcomes, strict=True):
                assert_matches(jobs[name], of_each_rank)
            right.append(name)

    scenarios = {name: partial(train_or_refuse, job) for name, job in jobs.items()}
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, check, timeout=400)
    print(f"{len(right)} of {len(jobs)} are right")
    assert len(right) >= 85
