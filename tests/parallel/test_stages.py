"""Unmodified models, cut into stages, against one process."""

import random
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from anyzero.errors import AnyzeroError
from tests.parallel import staged_models as models
from tests.parallel.support import (
    Job,
    assert_matches,
    tiny_model,
    tokens_for,
    train,
    train_reference,
)
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on


def labelled(step, micro_step, data_rank):
    """Each micro-batch has a length of its own."""
    tokens = tokens_for(step, micro_step, data_rank)[:, micro_step:]
    return {"input_ids": tokens.clone(), "labels": tokens.clone()}


def padded(step, micro_step, data_rank):
    batch = labelled(step, micro_step, data_rank)
    mask = torch.ones_like(batch["labels"])
    mask[0, :3] = 0
    positions = 2 * torch.arange(mask.shape[1]).expand_as(mask)
    labels = batch["labels"].masked_fill(mask.roll(1, 1) * mask == 0, -100)
    return batch | {"labels": labels, "attention_mask": mask, "position_ids": positions}


def own_loss(model, batch):
    output = model(**batch)
    if isinstance(output, dict):
        return output["loss"]
    return output[0] if isinstance(output, tuple) else output


def train_batch(engine, batches):
    return engine.train_batch(iter(batches))


def job(model, stages=2, zero=1, batch=labelled, others=None, **section):
    config = {"pipeline": {"split": True, "stages": stages, **section}, **(others or {})}
    return Job(
        model, config, stage=zero, accumulation=3, batch=batch, loss=own_loss, run_step=train_batch
    )


def assert_matches_in_the_mean(case, outcomes):
    """`train_batch` gives every rank the mean of the replicas' losses."""
    own = [reference.losses for reference in train_reference(case, outcomes[0].data_ranks)]
    for outcome in outcomes:
        means = torch.tensor(own).mean(0).tolist()
        torch.testing.assert_close(outcome.losses, means, rtol=case.tolerance, atol=0)
    assert_matches(case, [outcome._replace(losses=own[outcome.data_rank]) for outcome in outcomes])


def run_pipelines(subtests, setup, ranks, jobs, others=(), timeout=400):
    """Train and check each job, and then run the other scenarios, on one set of ranks."""
    scenarios = {name: partial(train, case) for name, case in jobs.items()}
    scenarios |= {other.__name__: other for other in others}

    def check(name, outcomes):
        if name in jobs:
            assert_matches_in_the_mean(jobs[name], outcomes)

    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check, timeout=timeout)


in_two_parts = pytest.mark.parametrize(
    "part", ["sample", pytest.param("the_rest", marks=pytest.mark.sweep)]
)


def part_of(jobs, part, sample):
    """The jobs that `sample` names, or the rest."""
    assert set(sample) <= jobs.keys()
    return {name: case for name, case in jobs.items() if (name in sample) == (part == "sample")}


def first_batch(case):
    return train_batch(case.new_engine(), [case.batch(0, i, 0) for i in range(case.accumulation)])


# ---- Plain models --------------------------------------------------------------------------------


@in_two_parts
def test_each_habit_trains_as_in_one_process(subtests, part):
    jobs = {name: job(model, 3) for name, model in models.CARRIED.items()}
    jobs["named modules"] = job(models.Plain, 3, split=["blocks.1.outer", "head"])
    jobs["a shared module"] = job(models.HiddenReuse, 3, shared=["embed"])
    sample = ["skips", "gathered losses", "in place", "hooks", "state", "a global cache"]
    run_pipelines(subtests, "shm", 3, part_of(jobs, part, sample))


def each_loss_has_the_shares_of_all_slices():
    engine = replace(job(models.Plain), mesh={"pp": 2, "sp": 2}).new_engine()
    batches = [labelled(0, i, 0) for i in range(3)]
    each = engine.eval_batch(iter(batches), reduce_output=None)
    torch.testing.assert_close(sum(each) / 3, engine.eval_batch(iter(batches)))


@in_two_parts
def test_with_zero_and_with_two_stages_on_a_rank(subtests, part):
    jobs = {}
    for name in ("own parameters", "side modules", "gathered losses", "torch's checkpoint"):
        jobs[f"{name}, stage 3"] = job(models.CARRIED[name], zero=3)
        jobs[f"{name}, in a V"] = job(models.CARRIED[name], zero=2, schedule="zero_bubble_v")
    jobs["in place, interleaved"] = job(models.InPlace, schedule="interleaved")
    sample = ["own parameters, stage 3", "side modules, in a V"]
    others = [each_loss_has_the_shares_of_all_slices] if part == "sample" else []
    run_pipelines(subtests, "shm", 4, part_of(jobs, part, sample), others)


def test_on_the_simulated_device(subtests):
    jobs = {"skips": job(models.Skips), "tied": job(models.OwnParameters)}
    run_pipelines(subtests, "sim", 2, jobs, [each_stage_has_its_own_random_numbers])


def random_numbers_reach_later_stages():
    engine = job(models.Noisy).new_engine()
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    assert train_batch(engine, [labelled(0, i, 0) for i in range(3)]) == 0


def assert_draws_differ(engine, batch):
    """With every rank seeded alike, no two blocks get the same number from a generator."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    train_batch(engine, [batch(0, i, 0) for i in range(3)])
    own = [draw for module in engine.modules() for draw in vars(module).get("draws", [])]
    dist.all_gather_object(everyone := [None, None], own)
    assert all(everyone)
    assert len({*everyone[0], *everyone[1]}) == len(everyone[0] + everyone[1])


def each_stage_has_its_own_random_numbers():
    for schedule in ("1f1b", "zero_bubble_v"):
        assert_draws_differ(job(models.Draws, schedule=schedule).new_engine(), labelled)


def measured_times_move_the_cut():
    engine = job(models.SlowStart).new_engine()
    assert engine.module.blocks[1].inner.weight.numel() or dist.get_rank() == 1
    split = engine.measure_split(iter([labelled(0, i, 0) for i in range(3)]))
    assert split == ["blocks.1"]
    engine = job(models.Plain, split=split).new_engine()
    assert engine.module.blocks[1].inner.weight.numel() or dist.get_rank() == 0


def a_hook_that_comes_later_is_noticed():
    engine = job(partial(models.HookedFeatures, watches=False)).new_engine()
    batches = [labelled(0, i, 0) for i in range(3)]
    train_batch(engine, batches)
    engine.module.watch()
    with (
        mock.patch("anyzero.parallel.pipeline.replay.stage._CHECKED_EVERY", 5),
        pytest.raises(AnyzeroError, match="leaves a tensor that needs a gradient"),
    ):
        train_batch(engine, batches)


def a_loss_cannot_read_what_earlier_stages_kept():
    makers = [partial(models.Keeping, way, is_read=True) for way in models.KEEPING]
    for model in (*makers, partial(models.Closure, torch.Tensor.item)):
        for call in ("train_batch", "eval_batch"):
            engine = job(model, split=["blocks.2"]).new_engine()
            with pytest.raises(AnyzeroError, match=r"blocks.\d leaves a value outside its output"):
                getattr(engine, call)(labelled(0, i, 0) for i in range(3))


def a_log_has_its_own_stages_values():
    """The last micro-batch is a checked one."""
    batches = [labelled(0, i, 0) for i in range(2)]
    for way in models.KEEPING:
        case = job(partial(models.Keeping, way, is_read=False), split=["blocks.2"])
        whole, engine = case.new_model(), replace(case, accumulation=2).new_engine()
        losses = [own_loss(whole, batch) for batch in batches]
        expected = whole.kept()
        torch.testing.assert_close(train_batch(engine, batches), sum(losses).detach() / 2)
        dist.all_gather_object(everyone := [None, None], engine.module.kept())
        torch.testing.assert_close(sum(everyone), expected)


def only_the_first_stage_needs_data():
    case = job(models.Plain)
    batches = [labelled(0, i, 0) for i in range(3)]
    expected = sum(own_loss(case.new_model(), batch) for batch in batches) / 3
    loss = case.new_engine().train_batch(iter(batches) if dist.get_rank() == 0 else None)
    torch.testing.assert_close(loss, expected.detach())


def an_unread_skip_is_dropped_unless_it_is_asked_for():
    def late_batch(**section):
        engine = job(models.LateSkip, **section).new_engine()
        train_batch(engine, [labelled(0, i, 0) for i in range(3)])
        engine.module.is_late = True
        return train_batch(engine, [labelled(1, i, 0) for i in range(3)])

    assert late_batch(send_unused=True).isfinite()
    with pytest.raises(AnyzeroError, match=r"a result of embed that it was not sent.*send_unused"):
        late_batch()


def other_ranks_layers_are_empty_and_refuse_calls():
    model = job(models.Plain).new_engine().module
    assert list(model.state_dict()) == list(models.Plain().state_dict())
    assert [bool(part.weight.numel()) for part in (model.embed, model.head)] == [
        dist.get_rank() == stage for stage in range(2)
    ]
    with pytest.raises(AnyzeroError, match=r"Run a pipeline with engine\.train_batch"):
        model(**labelled(0, 0, 0))


def is_refused(message, case):
    with pytest.raises(AnyzeroError, match=message):
        first_batch(case)


def unlabelled(*place):
    return {"input_ids": labelled(*place)["input_ids"], "labels": None}


REFUSED = {
    "uses embed, which belongs to stage 0.*pipeline.shared": job(models.HiddenReuse),
    r"blocks.\d leaves a tensor that needs a gradient": job(models.GlobalLosses),
    r"blocks.\d leaves a tensor.*hook's dict": job(models.HookedFeatures),
    r"blocks.\d leaves a tensor.*cannot find it": job(models.Closure),
    "gives blocks.0 other arguments": job(partial(models.Feedback, float)),
    "gives blocks.0 other.*previous forward": job(partial(models.Feedback, torch.clone)),
    "changes Counted.calls between the layers": job(models.Counted, schedule="interleaved"),
    "changes the buffer norm.centre": job(models.statistics_through_data, split=["blocks.1"]),
    "6 stages, but blocks has only 4": job(models.Plain, stages_per_rank=3),
    "at blocks.2, inside an": job(partial(models.OneCheckpoint, True), split=["blocks.2"]),
    "at blocks.1, inside an": job(partial(models.OneCheckpoint, False), split=["blocks.1"]),
    "changes the buffer norm.": job(
        models.SharedStatistics, batch=lambda *_: labelled(0, 0, 0), split=["blocks.1"]
    ),
    "are views of each other": job(models.ChangedView),
    "took another path on this stage": job(models.ByRank),
}


def refusal(message):
    is_refused(message, REFUSED[message])


def test_what_crosses_between_stages_and_what_is_refused(subtests):
    scenarios = [
        random_numbers_reach_later_stages,
        each_stage_has_its_own_random_numbers,
        measured_times_move_the_cut,
        a_hook_that_comes_later_is_noticed,
        a_loss_cannot_read_what_earlier_stages_kept,
        a_log_has_its_own_stages_values,
        only_the_first_stage_needs_data,
        an_unread_skip_is_dropped_unless_it_is_asked_for,
        other_ranks_layers_are_empty_and_refuse_calls,
    ]
    named = {scenario.__name__: scenario for scenario in scenarios}
    named |= {message: partial(refusal, message) for message in REFUSED}
    run_scenarios(subtests, partial(run_on, "shm", 2), named)


# ---- transformers' models ------------------------------------------------------------------------


def three_layers(architecture, **settings):
    return tiny_model(architecture, num_hidden_layers=3, use_cache=True, **settings)


def balanced_moe():
    return three_layers("qwen3_moe", output_router_logits=True, router_aux_loss_coef=0.5)


def checkpointed(model, is_reentrant):
    model = model()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


def with_lora(model):
    import peft

    adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model(), adapters)


def gpt2_with_dropout():
    """Each dropout's mask follows from its input's size and its name, whichever rank draws it."""
    model = three_layers("gpt2", embd_pdrop=0.3, resid_pdrop=0.3)
    for seed, module in enumerate(model.modules()):
        if isinstance(module, torch.nn.Dropout):
            module.register_forward_pre_hook(partial(reseed, seed))
    return model


def reseed(seed, module, args):
    torch.manual_seed(seed)


class WithHiddenStates(torch.nn.Module):
    """A loss of the user's own, on the hidden states of every layer."""

    def __init__(self):
        super().__init__()
        self.inner = three_layers("llama")

    def forward(self, **batch):
        output = self.inner(**batch, output_hidden_states=True)
        return output.loss + sum(n * x.square().mean() for n, x in enumerate(output.hidden_states))


def t5():
    import transformers

    sizes = {"vocab_size": 61, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2}
    config = transformers.T5Config(**sizes, num_heads=2, dropout_rate=0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


LLAMA = partial(three_layers, "llama")
TIED_LLAMA = partial(LLAMA, tie_word_embeddings=True)
TP, SP = {"tensor_parallel": {"autotp_size": 2}}, {"sequence_parallel_size": 2}
EP = {"expert_parallel": {"enabled": True, "autoep_size": 2}}


def generate_and_no_loss_are_refused():
    case = job(LLAMA, batch=unlabelled)
    with pytest.raises(AnyzeroError, match="generate cannot run on a pipeline"):
        case.new_engine().module.generate(tokens_for(0, 0, 0))
    is_refused("LlamaForCausalLM returned no loss", case)


def a_measured_split_can_be_used():
    case = job(LLAMA)
    split = case.new_engine().measure_split(iter([labelled(0, i, 0) for i in range(3)]))
    torch.testing.assert_close(first_batch(job(LLAMA, split=split)), first_batch(case))


@in_two_parts
def test_transformers_models(subtests, part):
    jobs = {
        "llama by its plan": job(LLAMA, batch=padded, split="pp_plan"),
        "llama by names": job(LLAMA, batch=padded, split=["model.layers.1.mlp"]),
        "tied llama by its blocks": job(TIED_LLAMA, zero=3, batch=padded, split="blocks"),
        "gpt2 by its blocks": job(gpt2_with_dropout, batch=padded),
        "gpt2 by names": job(gpt2_with_dropout, split=["transformer.h.1"]),
        "qwen3_moe by its plan": job(balanced_moe, batch=padded, split="pp_plan"),
        "qwen3_moe by names": job(balanced_moe, split=["model.norm"]),
        "checkpointed qwen3_moe": job(
            partial(checkpointed, balanced_moe, False), zero=3, split="blocks"
        ),
        "reentrant checkpoints": job(partial(checkpointed, LLAMA, True), zero=2),
        "lora": job(partial(with_lora, partial(checkpointed, LLAMA, False)), zero=3),
        "hidden states": job(WithHiddenStates),
        "t5": job(t5, schedule="interleaved"),
    }
    sample = ["tied llama by its blocks", "gpt2 by its blocks", "qwen3_moe by its plan"]
    other = generate_and_no_loss_are_refused if part == "sample" else a_measured_split_can_be_used
    run_pipelines(subtests, "shm", 2, part_of(jobs, part, sample), [other])


@pytest.mark.sweep
def test_transformers_models_with_each_other_kind(subtests):
    jobs = {
        "tied llama with tp": job(TIED_LLAMA, batch=padded, others=TP),
        "qwen3_moe with tp": job(balanced_moe, others=TP),
        "llama with sp": job(LLAMA, batch=padded, others=SP),
        "qwen3_moe with sp": job(balanced_moe, others=SP),
        "qwen3_moe with ep": job(balanced_moe, others=EP),
        "qwen3_moe with replicas": job(balanced_moe, zero=3),
    }
    run_pipelines(subtests, "shm", 4, jobs)


# Their first two layers have no router, without which transformers' balancing loss fails.
WITH_A_ROUTER = {
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "flint": {"mlp_only_layers": []},
}
REFUSED_ARCHITECTURES = {"hrm_text": "which belongs to stage 0"}  # it cycles through its stacks


def with_its_balancing_loss(architecture, **settings):
    model = tiny_model(architecture, **WITH_A_ROUTER.get(architecture, {}), **settings)
    if hasattr(model.config, "output_router_logits"):
        model.config.output_router_logits, model.router_aux_loss_coef = True, 0.5
    return model


def train_or_say_why_not(case):
    """The ranks can go on after a batch that fails, which saves importing transformers again."""
    try:
        return train(case)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.sweep
@pytest.mark.parametrize("half", [0, 1])
def test_every_causal_architecture_is_right_or_refused(subtests, half):
    from tests.parallel.tiny import causal_architectures

    names = {name for plan in ("tp", "ep", "pp") for name in causal_architectures(plan)}
    names |= {"gpt2", "gptj", "gpt_bigcode", "bloom", "mamba", "xglm"}
    makers = {name: partial(with_its_balancing_loss, name) for name in sorted(names)}
    makers["gemma3n_text, whose last layers read the first ones' keys"] = partial(
        makers["gemma3n_text"],
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
    )
    jobs = {name: replace(job(makers[name]), accumulation=1) for name in list(makers)[half::2]}

    def check(name, outcomes):
        if name in REFUSED_ARCHITECTURES:
            assert all(REFUSED_ARCHITECTURES[name] in outcome for outcome in outcomes), outcomes
        else:
            assert not isinstance(outcomes[0], str), outcomes[-1]
            assert_matches_in_the_mean(jobs[name], outcomes)

    scenarios = {name: partial(train_or_say_why_not, case) for name, case in jobs.items()}
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, check, timeout=1200)
