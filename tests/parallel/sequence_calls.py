"""Scenarios for two ranks: what a split model does apart from training, and what it refuses."""

import copy
import inspect
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyzero
from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from anyzero.runtime.sequence_parallel.ulysses_sp import (
    UlyssesSPAttentionHF,
    UlyssesSPDataLoaderAdapter,
)
from tests.parallel.sequences import LENGTH, job_of, own_slice, padded, plain
from tests.parallel.support import assert_matches, run_steps, tiny_model

BATCH = padded(0, 0, 0)
TOKENS = plain(0, 0, 0)["input_ids"]
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def sum_of_logits(model, batch):
    return model(batch["input_ids"]).logits.square().mean()


def register(model, **options):
    return UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, 2, **options)


def lengths_seen_by(module):
    lengths = []
    module.register_forward_hook(lambda module, args, output: lengths.append(output.size(1)))
    return lengths


def continuation(model, **options):
    """Each rank has a prompt of its own, and stops at another length."""
    rank = dist.get_rank()
    prompt = TOKENS[rank : rank + 1, : 4 + rank]
    return model.generate(prompt, max_new_tokens=2 + rank, do_sample=False, **options).tolist()


def only_a_slice_is_computed():
    job = job_of(2, stage=3)
    engine, reference = job.new_engine(), job.new_model()
    seen = [lengths_seen_by(m) for m in (engine.model.embed_tokens, engine.lm_head)]
    output = engine(**BATCH)
    assert seen == [[7 - dist.get_rank()]] * 2
    close(output.loss, reference(**BATCH).loss)
    close(engine(**BATCH, return_dict=False)[0], output.loss)
    with pytest.raises(AttributeError, match="without labels"):
        output.logits.argmax(-1)
    assert inspect.signature(engine.module.forward) == inspect.signature(reference.forward)


@torch.no_grad()
def evaluation_gives_whole_results():
    job = job_of(2, settings={"use_cache": True, "attn_implementation": "eager"}, stage=3)
    engine, reference = job.new_engine().eval(), job.new_model().eval()
    close(engine(**BATCH).loss, reference(**BATCH).loss)
    for options in [
        {"output_hidden_states": True},
        {"output_attentions": True},
        {"logits_to_keep": 3},
    ]:
        close(*(dict(model(TOKENS, use_cache=False, **options)) for model in (engine, reference)))
    with torch.inference_mode():
        close(*(model.model(TOKENS, use_cache=False)[0] for model in (engine, reference)))
    cache = engine(TOKENS[:, :-1]).cache
    close(engine(TOKENS[:, -1:], cache=cache).logits, reference(TOKENS).logits[:, -1:])


def generation_runs_unsplit():
    job = job_of(2)
    expected, registered = continuation(job.new_model()), job.new_model()
    register(registered)
    for model in (job.new_engine(), registered):
        assert continuation(model, use_cache=True) == expected
        assert continuation(model, use_cache=False) == expected


def another_model_is_not_disturbed():
    job, own = job_of(2), TOKENS[dist.get_rank(), None, : 5 + dist.get_rank()]
    other, split = job.new_model(), job.new_model()
    expected = other(own).logits
    group = register(split).get_sequence_parallel_group()
    assert torch.equal(other(own).logits, expected)
    (first, _) = UlyssesSPDataLoaderAdapter([BATCH], dist.get_rank(), group, 2, "cpu")
    with pytest.raises(AnyzeroError, match="Pass that model to register_with_transformers"):
        other(**first)
    expected = other(**BATCH).logits.tensor_split(2, 1)[dist.get_rank()]
    close(copy.deepcopy(split)(**first).logits, expected)


@torch.no_grad()
def evaluation_may_be_exempt():
    job, own = job_of(2), TOKENS[dist.get_rank(), None]
    model, reference = job.new_model().eval(), job.new_model().eval()
    group = register(model, disable_in_eval=True).get_sequence_parallel_group()
    close(model(own).logits, reference(own).logits)
    (first, _) = UlyssesSPDataLoaderAdapter([BATCH], dist.get_rank(), group, 2, "cpu")
    close(model(**first).logits, reference(**BATCH).logits.tensor_split(2, 1)[dist.get_rank()])


def the_attention_function_can_be_wrapped_by_hand():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as sdpa

    module, generator = tiny_model().model.layers[0].self_attn, torch.Generator().manual_seed(0)
    whole = [torch.randn(2, heads, LENGTH, 8, generator=generator) for heads in (4, 2, 2)]
    own = [tensor.tensor_split(2, 2)[dist.get_rank()] for tensor in whole]
    attention = UlyssesSPAttentionHF(sdpa, 2, 4, 8, 2, 2, dist.group.WORLD)
    expected = sdpa(module, *whole, None)[0].tensor_split(2, 1)[dist.get_rank()]
    close(attention(module, *own, None)[0], expected)


def a_multimodal_model_sees_its_images_whole():
    import transformers as hf

    tower = hf.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
    )
    tower.image_size, tower.patch_size = 4, 2
    config = hf.LlavaConfig(vision_config=tower, text_config=tiny_model().config, image_token_id=1)
    pixels = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))

    def with_images(*place):
        batch = plain(*place)
        batch["input_ids"][:, 5:9] = 1  # across the cut
        return batch | {"pixel_values": pixels}

    job = job_of(2, model=partial(hf.LlavaForConditionalGeneration, config), batch=with_images)
    assert_matches(job, [run_steps(job, job.new_engine(), range(job.steps))])
    model, reference, batch = job.new_model(), job.new_model(), with_images(0, 0, 0)
    group = register(model).get_sequence_parallel_group()
    (first, _) = UlyssesSPDataLoaderAdapter([batch], dist.get_rank(), group, 2, "cpu")
    close(model(**first).logits, reference(**batch).logits.tensor_split(2, 1)[dist.get_rank()])


def the_loader_gives_a_group_the_same_batches():
    model = tiny_model()
    config = {"train_micro_batch_size_per_gpu": 1, "sequence_parallel_size": 2}
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    engine, _, loader, _ = anyzero.initialize(model=model, config=config, training_data=data)
    assert len([engine(**batch).loss for batch in loader]) == len(data)


def a_second_engine_keeps_the_split():
    job = job_of(2)
    model = job.new_engine().module
    again = replace(job, model=lambda: model)
    assert_matches(job, [run_steps(job, again.new_engine(), range(job.steps))])


def different_batches_are_refused():
    engine, rank = job_of(2).new_engine(), dist.get_rank()
    for batch in (plain(0, 0, rank), plain(0, 0, 0, length=1 + rank), own_slice(BATCH, rank, 2)):
        with pytest.raises(AnyzeroError, match="different batches"):
            engine(**batch)
    assert engine(**BATCH).loss.isfinite()


def slices_that_do_not_fit_are_refused():
    model, rank = tiny_model(), dist.get_rank()
    register(model)
    own = TOKENS[:, :4]
    for arguments, problem in [
        ({"input_ids": own[: 1 + rank]}, "1 x 4, 2 x 4 tokens"),
        ({"input_ids": own, "attention_mask": own if rank else None}, "all or none"),
        ({"input_ids": own, "attention_mask": torch.zeros(2, 1, 4, 4)}, "along its queries"),
        ({"input_ids": own, "position_ids": TOKENS[:, : 4 + rank]}, "5 position_ids"),
        ({"input_ids": own, "output_attentions": True}, "no attention weights"),
    ]:
        with pytest.raises(AnyzeroError, match=problem):
            model(**arguments)


def what_cannot_be_split_is_refused_unchanged():
    from transformers import LlamaForSequenceClassification

    for make, problem in [
        (partial(tiny_model, "qwen3_next"), r"layers\.0\.linear_attn \(Qwen3NextGatedDeltaNet\)"),
        (partial(tiny_model, "lfm2_moe"), r"conv \(Conv1d\) mixes tokens"),
        (partial(tiny_model, "falcon", alibi=True), r"\(FalconModel\) calls cumsum"),
        (partial(tiny_model, "bloom"), "AttentionInterface"),
        (partial(nn.Linear, 2, 2), "DistributedAttention"),
    ]:
        model = make()
        with pytest.raises(ConfigError, match=problem):
            job_of(2, model=lambda model=model: model).new_engine()
        with pytest.raises(ConfigError, match=problem):
            register(model)
        assert not any("forward" in vars(module) for module in model.modules())
    with pytest.raises(ConfigError, match="picks tokens from the whole sequence"):
        register(LlamaForSequenceClassification(tiny_model().config))
    with pytest.raises(ConfigError, match="does not divide"):
        UlyssesSPAttentionHF.register_with_transformers("a/path", "sdpa", 3, 1)
    with pytest.raises(ConfigError, match="data_parallel_size is 2"):
        job_of(2, config={"data_parallel_size": 2}).new_engine()


def an_attention_that_goes_its_own_way_is_refused():
    engine = job_of(2).new_engine()
    engine.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(AnyzeroError, match="LlamaAttention has attended within one slice"):
        engine(**BATCH)


def a_recomputation_that_loses_its_slice_is_refused():
    """StableLM's layers drop unknown keywords, so only their positions tell of the slice."""
    model, own = tiny_model("stablelm"), TOKENS[:, :4]
    register(model)
    layer = model.model.layers[0]
    forward = layer.forward

    def checkpointed(states, position_ids, **kwargs):
        def run(states, positions):
            return forward(states, position_ids=positions, **kwargs)

        return checkpoint(run, states, position_ids, use_reentrant=True)

    model(own).logits.sum().backward()
    layer.forward = checkpointed
    with pytest.raises(AnyzeroError, match="recomputed with a copy of its position_ids"):
        model(own).logits.sum().backward()


def deepspeeds_mesh_leaves_the_model_to_the_script():
    for job, arguments in [
        (job_of(2, config={"data_parallel_size": 1}), {}),
        (job_of(1), {"mesh_param": (1, 2)}),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.warns(AnyzeroWarning, match="itself"):
            patch.setenv("LOCAL_RANK", "0")
            engine = job.new_engine(**arguments)
        own = TOKENS[dist.get_rank(), None]
        close(engine(own).logits, job.new_model()(own).logits)
        assert engine.dp_world_size == 1


ON_TWO_RANKS = [
    only_a_slice_is_computed,
    evaluation_gives_whole_results,
    generation_runs_unsplit,
    another_model_is_not_disturbed,
    evaluation_may_be_exempt,
    the_attention_function_can_be_wrapped_by_hand,
    a_multimodal_model_sees_its_images_whole,
    the_loader_gives_a_group_the_same_batches,
    a_second_engine_keeps_the_split,
    different_batches_are_refused,
    slices_that_do_not_fit_are_refused,
    what_cannot_be_split_is_refused_unchanged,
    an_attention_that_goes_its_own_way_is_refused,
    deepspeeds_mesh_leaves_the_model_to_the_script,
    a_recomputation_that_loses_its_slice_is_refused,
]
