"""Batches by token count, curricula and random-LTD: on three ranks and then two, and on one."""

import copy
import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import default_collate

from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.runtime.data_pipeline.data_routing.helper import (
    convert_to_random_ltd,
    save_without_random_ltd,
)
from anyzero.runtime.data_pipeline.data_sampling import variable_batch_size_and_lr
from anyzero.runtime.data_pipeline.data_sampling.data_analyzer import (
    DataAnalyzer,
    DistributedDataAnalyzer,
)
from anyzero.runtime.data_pipeline.data_sampling.indexed_dataset import MMapIndexedDataset
from tests.data.language import Block, TinyForCausalLM, mean_over_tokens, sentences
from tests.data.support import RATE, assert_same_weights, finish, plain_weights, start
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

token_loader = (
    variable_batch_size_and_lr.get_dataloader_and_lr_scheduler_for_variable_batch_size_deepspeed
)
SIZES = {"train_batch_size": 5, "train_micro_batch_size_per_gpu": 1}
STOP = 3


def sampling(**parts):
    return {"data_efficiency": {"enabled": True, "data_sampling": parts}}


def by_tokens(**keys):
    return sampling(dynamic_batching={"enabled": True, "max_tokens": 80} | keys)


def pad(samples):
    def padded(key, value):
        return torch.nn.utils.rnn.pad_sequence([each[key] for each in samples], True, value)

    numbers = torch.tensor([each["number"] for each in samples])
    return {
        "input_ids": padded("input_ids", 0),
        "labels": padded("labels", -100),
        "number": numbers,
    }


def lengths_of(samples):
    return np.array([len(each["input_ids"]) for each in samples])


def train(engine, loader, stop=None, epochs=1):
    """Each sample that was used, with its step."""
    used = []
    for _ in range(epochs):
        for batch in loader:
            if loader.loss_weight:
                used += [(engine.global_steps, number) for number in batch["number"].tolist()]
            engine.backward(engine(**batch))
            engine.step()
            if engine.global_steps == stop:
                return used
    return used


# ---- Runs that stop on three ranks and go on with two --------------------------------------------

DATA = sentences(50)


def packed(folder, stop, stage=3, **keys):
    engine, loader = start(folder, TinyForCausalLM(), DATA, stage, **SIZES, **by_tokens(**keys))
    return train(engine, loader, stop, epochs=2), finish(engine)


def packed_in_pairs(folder, stop):
    sizes = {"train_batch_size": 6, "train_micro_batch_size_per_gpu": 2}
    keys = by_tokens(metrics_path=str(folder / "metrics"), max_batch_size=3)
    engine, loader = start(folder / "run", TinyForCausalLM(), DATA, 2, **sizes, **keys)
    return train(engine, loader, stop, epochs=2), finish(engine)


def packed_by_deepspeeds_call(folder, stop):
    sizes = {"train_batch_size": 6, "train_micro_batch_size_per_gpu": 1}
    offload = {"device": "nvme", "nvme_path": str(folder.parent)}
    keys = by_tokens(lr_scaling_method="sqrt") | sizes
    keys["zero_optimization"] = {"stage": 2, "offload_optimizer": offload}
    engine, _ = start(folder, TinyForCausalLM(), **keys)
    loader, engine.lr_scheduler, _ = token_loader(
        DATA,
        engine,
        dataloader_collate_fn=pad,
        batch_seqlens_fn=lambda batch: lengths_of([DATA[n] for n in batch["number"]]),
    )
    return train(engine, loader, stop, epochs=2), finish(engine)


def curriculum(folder, data, **metric):
    """The analyzer measures the lengths, and the longest allowed grows from 10 to 40."""
    DistributedDataAnalyzer(
        data,
        num_workers=dist.get_world_size(),
        worker_id=dist.get_rank(),
        batch_size=7,
        metric_names=["length"],
        metric_functions=[lengths_of],
        metric_types=["single_value_per_sample"],
        save_path=folder,
        collate_fn=list,
    ).run_map_reduce()
    metric = {
        "index_to_sample_path": str(folder / "length/length_index_to_sample"),
        "index_to_metric_path": str(folder / "length/length_index_to_metric"),
        "min_difficulty": 10,
        "max_difficulty": 40,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": 10, "difficulty_step": 2},
    } | metric
    section = {"enabled": True, "curriculum_metrics": {"length": metric}}
    return sampling(num_epochs=2, curriculum_learning=section)


def by_curriculum(folder, stop):
    keys = SIZES | curriculum(folder / "index", DATA)
    engine, loader = start(folder / "run", TinyForCausalLM(), DATA, collate_fn=pad, **keys)
    return train(engine, loader, stop), finish(engine)


RUNS = {
    "random": packed,
    "by length": partial(packed, stage=0, sequence_picking_order="seqlen"),
    "in order": partial(packed, stage=1, sequence_picking_order="dataloader"),
    "in pairs": packed_in_pairs,
    "DeepSpeed's call": packed_by_deepspeeds_call,
    "curriculum": by_curriculum,
}


def run(name, folder, stop):
    return RUNS[name](folder / str(list(RUNS).index(name)), stop)


def check_batches(name, batches):
    if name != "curriculum":
        numbers = [number for batch in batches for number in batch]
        assert sorted(numbers[:50]) == sorted(numbers[50:]) == list(range(50))
        return
    assert [len(batch) for batch in batches] == [5] * 20
    longest = [int(lengths_of([DATA[n] for n in batch]).max()) for batch in batches]
    limits = [min(40, (10 + 3 * step) // 2 * 2) for step in range(1, 21)]
    assert all(length <= limit for length, limit in zip(longest, limits, strict=True))
    assert max(longest) > 35


def test_each_order_resumes_and_matches_one_process(subtests, tmp_path):
    alone, before = {}, {}
    for ranks, folder, stop, results in (1, "alone", None, alone), (3, "job", STOP, before):
        scenarios = for_each(RUNS, run, tmp_path / folder, stop)
        run_scenarios(subtests, partial(run_on, "shm", ranks), scenarios, results.__setitem__)

    def check(name, results):
        ((used, _),) = alone[name]
        assert sorted(pair for rank, _ in before[name] + results for pair in rank) == sorted(used)
        batches = [[DATA[n] for at, n in used if at == step] for step in range(used[-1][0] + 1)]
        check_batches(name, [[each["number"] for each in batch] for batch in batches])
        is_scaled = name == "DeepSpeed's call"
        rates = [RATE * math.sqrt(len(batch) / 6) for batch in batches] if is_scaled else None
        if name == "curriculum":  # its loss is the mean of the micro-batches' means
            losses = [
                lambda model, b=batch: sum(mean_over_tokens(model, [each]) for each in b) / len(b)
                for batch in batches
            ]
        else:
            losses = [partial(mean_over_tokens, samples=batch) for batch in batches]
        assert_same_weights(results[0][1], plain_weights(TinyForCausalLM(), losses, rates))

    scenarios = for_each(RUNS, run, tmp_path / "job", None)
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, check)


# ---- On two ranks --------------------------------------------------------------------------------


def tokens_in_a_pipeline(folder):
    keys = SIZES | by_tokens() | {"pipeline": {"split": "blocks", "stages": 2}}
    engine, loader = start(None, TinyForCausalLM(), DATA, **keys)
    micro_batches = [batch["number"].tolist() for batch in loader]
    batches = [[DATA[n] for each in micro_batches[i : i + 5] for n in each] for i in (0, 5)]
    loss = engine.train_batch()
    torch.testing.assert_close(loss, mean_over_tokens(TinyForCausalLM(), batches[0]).detach())
    engine.train_batch()
    if weights := finish(engine):
        losses = [partial(mean_over_tokens, samples=batch) for batch in batches]
        assert_same_weights(weights, plain_weights(TinyForCausalLM(), losses))


def dropping(**keys):
    shape = {"require_steps": 4, "seq_per_step": 2}
    section = {
        "enabled": True,
        "total_layer_num": 3,
        "random_ltd_layer_num": 2,
        "random_ltd_layer_id": [0, 2],
        "model_mask_name": "attention_mask",
        "random_ltd_schedule": {"min_value": 4, "max_value": 12, "schedule_config": shape},
    } | keys
    return {"data_efficiency": {"enabled": True, "data_routing": {"random_ltd": section}}}


def loss_with_dropped_tokens(model, samples, places):
    """Each sample alone, with the chosen layers run on just its kept tokens."""
    losses = []
    for sample, kept in zip(samples, places, strict=True):

        def call(index, block, hidden, kept=kept):
            chosen = kept.get(index, torch.arange(hidden.shape[1]))
            mask = torch.full((1, 1, len(chosen), len(chosen)), -1e9).triu(1)
            return hidden.index_copy(1, chosen, block(hidden[:, chosen], mask)[0])

        losses.append(model(sample["input_ids"][None], sample["labels"][None], call=call))
    return sum(losses) / len(losses)


def layers_drop_tokens(folder, stage=3, recomputes=True):
    data, steps, seen = sentences(24, (12, 13), has_prompts=False), [], {}

    def note(index, block, args, kwargs):
        seen[index] = (kwargs["position_ids"] if kwargs else args[2]).expand(2, -1)

    for stop in (2, 6):
        keys = {"train_micro_batch_size_per_gpu": 2} | dropping()
        engine, loader = start(folder, TinyForCausalLM(recomputes), data, stage, **keys)
        assert convert_to_random_ltd(engine, Block) is engine
        for index, block in enumerate(engine.module.blocks):
            block.register_forward_pre_hook(partial(note, index), with_kwargs=True)
        for batch in loader:
            loss = engine(**batch)
            numbers = batch["number"].tolist()
            own = [(n, {i: kept[row] for i, kept in seen.items()}) for row, n in enumerate(numbers)]
            dist.all_gather_object(everyones := [None, None], own)
            steps.append(everyones[0] + everyones[1])
            engine.backward(loss)
            engine.step()
            if engine.global_steps == stop:
                break
        consumed = engine.random_ltd_scheduler.state["consumed_layer_tokens"]
        weights = finish(engine)
    counts = [4, 6, 8, 10, 12, 12]
    assert [[len(kept) for kept in step[0][1].values()] for step in steps] == [
        [count, 12, count] for count in counts
    ]
    assert len({tuple(kept[i].tolist()) for _, kept in steps[1] for i in (0, 2)}) > 4
    assert consumed == 4 * sum(2 * count + 12 for count in counts)
    if weights:
        losses = [
            partial(
                loss_with_dropped_tokens,
                samples=[data[n] for n, _ in step],
                places=[kept for _, kept in step],
            )
            for step in steps
        ]
        assert_same_weights(weights, plain_weights(TinyForCausalLM(), losses))


def layers_drop_tokens_at_stage_one(folder):
    layers_drop_tokens(folder, stage=1, recomputes=False)


def pipelines_refuse_dropping(folder):
    keys = SIZES | dropping() | {"pipeline": {"split": "blocks", "stages": 2}}
    engine, _ = start(None, TinyForCausalLM(), **keys)
    with pytest.raises(ConfigError, match="does not work with a pipeline"):
        convert_to_random_ltd(engine, Block)
    engine.destroy()


def test_on_two_ranks(subtests, tmp_path):
    functions = [
        tokens_in_a_pipeline,
        layers_drop_tokens,
        layers_drop_tokens_at_stage_one,
        pipelines_refuse_dropping,
    ]
    scenarios = [partial(function, tmp_path / function.__name__) for function in functions]
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios)


# ---- On one rank ---------------------------------------------------------------------------------


def padding_is_under_five_percent(folder):
    generator = np.random.default_rng(0)
    for count, micro in (100, 1), (4000, 1), (4000, 2):
        lengths = generator.lognormal(5, 0.8, count).astype(int).clip(2, 2048)
        keys = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": micro}
        data = [torch.ones(length, dtype=torch.uint8) for length in lengths]
        _, loader = start(None, TinyForCausalLM(), data, **keys, **by_tokens(max_tokens=4096))
        batches = list(loader)
        assert sum(int(batch.sum()) for batch in batches) == lengths.sum()
        assert all(batch.sum() <= 4096 * micro for batch in batches)
        padding = 1 - lengths.sum() / sum(batch.numel() for batch in batches)
        assert padding < 0.05


def samples_that_do_not_fit_are_named(folder):
    with pytest.warns(AnyzeroWarning, match=r"of the 50 samples are left out.*longest has 3\d"):
        start(None, TinyForCausalLM(), DATA, **SIZES, **by_tokens(max_tokens=20))
    with pytest.raises(ConfigError, match="finds no tokens in a sample of the type str"):
        start(None, TinyForCausalLM(), ["text"] * 9, **SIZES, **by_tokens())
    keys = SIZES | by_tokens(metrics_path=str(folder))
    start(None, TinyForCausalLM(), DATA, **keys)
    with pytest.raises(ConfigError, match="lengths of 50 samples, but the dataset has 40"):
        start(None, TinyForCausalLM(), DATA[:40], **keys)


def a_wrong_count_of_tokens_is_noticed(folder):
    keys = SIZES | by_tokens(shifted_labels=False)
    engine, loader = start(None, TinyForCausalLM(), sentences(20, has_prompts=False), **keys)
    with pytest.warns(AnyzeroWarning, match="shifted_labels"):
        train(engine, loader, stop=1)


def percentiles_and_a_custom_schedule(folder):
    metric = {"difficulty_type": "percentile", "schedule_type": "custom", "max_difficulty": 10}
    keys = SIZES | curriculum(folder, DATA, **metric, min_difficulty=1)
    engine, loader = start(None, TinyForCausalLM(), DATA, collate_fn=pad, **keys)
    with pytest.raises(ConfigError, match="needs a function"):
        next(iter(loader))
    states = []
    engine.set_custom_curriculum_learning_schedule({"length": lambda step: 2})
    engine.set_data_post_process_func(lambda batch, state: states.append(state) or batch)
    easiest = np.argsort(lengths_of(DATA), kind="stable")[:10].tolist()
    assert Counter(n for _, n in train(engine, loader, stop=4)) == dict.fromkeys(easiest, 2)
    assert states[-1] == {
        "curriculum_step": 4,
        "current_difficulties": {"length": 2},
        "consumed_samples": 20,
    }
    assert engine.curriculum_learning_enabled() and engine.training_dataloader is loader


def a_bad_index_is_named(folder):
    keys = SIZES | curriculum(folder, DATA, min_difficulty=2, max_difficulty=3)
    with pytest.raises(ConfigError, match="No sample is easy enough"):
        next(iter(start(None, TinyForCausalLM(), DATA, **keys)[1]))
    with pytest.raises(ConfigError, match="is not an index of training_data=, which has 9"):
        start(None, TinyForCausalLM(), DATA[:9], **keys)
    (folder / "length/length_index_to_sample.bin").write_bytes(b"short")
    with pytest.raises(ConfigError, match="cannot be read as an index"):
        start(None, TinyForCausalLM(), DATA, **keys)


def the_analyzer_maps_and_reduces(folder):
    def histogram(samples):
        return torch.cat([each["input_ids"] for each in samples]).bincount(minlength=17)

    metrics = {
        "metric_names": ["length", "words"],
        "metric_functions": [lengths_of, histogram],
        "metric_types": ["single_value_per_sample", "accumulate_value_over_samples"],
    }
    workers = [
        DataAnalyzer(DATA, 2, i, 2, batch_size=4, save_path=folder, collate_fn=list, **metrics)
        for i in range(2)
    ]
    workers[0].run_map()
    with pytest.raises(ConfigError, match="Worker 1 has not finished"):
        workers[0].run_reduce()
    workers[1].run_map()
    workers[0].run_reduce()
    assert MMapIndexedDataset(folder / "words/words_metric_value")[0].tolist() == (
        histogram(DATA).tolist()
    )
    values, samples, each = (
        MMapIndexedDataset(folder / f"length/length_{name}")
        for name in ("index_to_metric", "index_to_sample", "sample_to_metric")
    )
    assert np.concatenate(each[:]).tolist() == lengths_of(DATA).tolist()
    for (value,), row in zip(values[:], samples[:], strict=True):
        assert row.tolist() == np.flatnonzero(lengths_of(DATA) == value).tolist()


def the_older_curriculum_shortens_sequences(folder):
    section = {
        "enabled": True,
        "curriculum_type": "seqlen",
        "min_difficulty": 4,
        "max_difficulty": 12,
        "schedule_type": "fixed_discrete",
        "schedule_config": {"difficulty": [4, 8, 12], "max_step": [1, 3]},
    }
    data, used = sentences(10, (12, 13), has_prompts=False), []
    for stop in (2, None):
        keys = {"train_batch_size": 2, "curriculum_learning": section}
        engine, loader = start(folder, TinyForCausalLM(), data, **keys)
        used += train(engine, loader, stop)
        assert engine.curriculum_scheduler_legacy.get_current_difficulty() == (8 if stop else 12)
        weights = finish(engine)
    batches = [default_collate([data[n] for at, n in used if at == step]) for step in range(5)]
    losses = [
        lambda model, batch=batch, length=length: model(**batch, curriculum_seqlen=length)
        for batch, length in zip(batches, [4, 8, 8, 12, 12], strict=True)
    ]
    assert_same_weights(weights, plain_weights(TinyForCausalLM(), losses))


def llama_drops_tokens():
    import transformers

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=17, num_hidden_layers=3, use_cache=False, **shape)
    plain = transformers.LlamaForCausalLM(config)
    batch = pad(sentences(3, (9, 13)))
    mask = torch.arange(batch["labels"].shape[1]) < torch.tensor([[9], [7], [8]])
    inputs = {"input_ids": batch["input_ids"], "attention_mask": mask.long()}
    results = []
    for recomputes in (False, True):
        model = copy.deepcopy(plain).train()
        if recomputes:
            model.gradient_checkpointing_enable()
        engine, _ = start(None, model, stage=0, train_batch_size=3, **dropping())
        convert_to_random_ltd(engine, type(model.model.layers[0]))
        torch.testing.assert_close(engine.eval()(**inputs).logits, plain(**inputs).logits)
        output = engine.train()(**inputs, labels=batch["labels"], output_hidden_states=True)
        before, after = plain.model.embed_tokens(inputs["input_ids"]), output.hidden_states[1]
        assert (before != after).any(-1).sum(-1).tolist() == [4, 4, 4]
        engine.backward(output.loss)
        engine.step()
        assert list(save_without_random_ltd(engine)) == list(plain.state_dict())
        results.append(finish(engine))
        torch.testing.assert_close(model.train()(**inputs).logits, model.eval()(**inputs).logits)
    assert_same_weights(*results)


def test_on_one_rank(subtests, tmp_path):
    functions = [
        padding_is_under_five_percent,
        samples_that_do_not_fit_are_named,
        a_wrong_count_of_tokens_is_noticed,
        percentiles_and_a_custom_schedule,
        a_bad_index_is_named,
        the_analyzer_maps_and_reduces,
        the_older_curriculum_shortens_sequences,
    ]
    scenarios = [partial(function, tmp_path / function.__name__) for function in functions]
    run_scenarios(subtests, partial(run_on, "shm", 1), [*scenarios, llama_drops_tokens])
