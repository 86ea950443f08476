"""Uneven micro-batches give one process's gradient in split models, and on the simulator."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero.errors import AnyzeroError
from anyzero.moe.layer import MoE
from tests.data.language import sentences
from tests.data.support import (
    Regressor,
    assert_same_weights,
    batches_of,
    finish,
    plain_weights,
    regressed,
    samples,
    start,
)
from tests.support.ranks import fork_after_importing
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

UNEVEN = {"train_batch_size": 7, "train_micro_batch_size_per_gpu": 2}
SAMPLING = {"data_efficiency": {"enabled": True, "seed": 0, "data_sampling": {}}}
COUNT = 15
"""The last batch has one sample, so a rank gets a filler."""


class Mixture(nn.Module):
    def __init__(self, ranks):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(6, 6)
        self.experts = MoE(6, nn.Linear(6, 6), 4, ranks, drop_tokens=False, use_rts=False)

    def forward(self, x, y, number=None):
        output, balancing_loss, _ = self.experts(self.first(x))
        return (output - y).square().mean() + balancing_loss


def mean_of_micro_batches(model, micro_batches):
    """The balancing loss is no mean over samples, so the micro-batches matter."""
    counts = [len(batch["x"]) for batch in micro_batches]
    losses = (model(**batch) * count for batch, count in zip(micro_batches, counts, strict=True))
    return sum(losses) / sum(counts)


def experts_and_their_balancing_loss():
    engine, loader = start(None, Mixture(2), samples(COUNT), **UNEVEN, **SAMPLING)
    steps = [[] for _ in range(loader.steps_per_epoch)]
    for batch in loader:
        dist.all_gather_object(both := [None, None], batch if loader.loss_weight else None)
        steps[engine.global_steps] += filter(None, both)
        engine.backward(engine(**batch))
        engine.step()
    assert [[len(batch["x"]) for batch in step] for step in steps] == [[2, 2, 2, 1]] * 2 + [[1]]
    if weights := finish(engine):
        losses = [partial(mean_of_micro_batches, micro_batches=step) for step in steps]
        assert_same_weights(weights, plain_weights(Mixture(1), losses))


def experts_refuse_a_plain_backward():
    engine, loader = start(None, Mixture(2), samples(COUNT), **UNEVEN, **SAMPLING)
    with pytest.raises(AnyzeroError, match=r"needs engine\.backward"):
        engine(**next(iter(loader))).backward()


def test_expert_parallelism(subtests):
    scenarios = [experts_and_their_balancing_loss, experts_refuse_a_plain_backward]
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios)


def resumes_on_the_device(folder):
    data = samples(COUNT)
    for stop in (1, None):
        engine, loader = start(folder, Regressor(), data, 3, **UNEVEN)
        for batch in loader:
            engine.backward(engine(batch["x"].to(engine.device), batch["y"].to(engine.device)))
            engine.step()
            if engine.global_steps == stop:
                break
        weights = finish(engine)
    if weights:
        assert_same_weights(weights, regressed(data, batches_of(COUNT, 7, [0])))


def test_the_simulated_device(tmp_path):
    run_on("sim", 2, resumes_on_the_device, tmp_path)


def llama():
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=17, num_hidden_layers=1, use_cache=False, **shape)
    return transformers.LlamaForCausalLM(config)


def mean_over_tokens(model, batch):
    total = sum(int((each["labels"][1:] != -100).sum()) for each in batch)
    return sum(
        model(each["input_ids"][None], labels=each["labels"][None], num_items_in_batch=total).loss
        for each in batch
    )


def token_batches_in_slices():
    data, batching = sentences(14), {"enabled": True, "max_tokens": 60}
    keys = {"train_batch_size": 3, "train_micro_batch_size_per_gpu": 1, "sequence_parallel_size": 2}
    keys["data_efficiency"] = {"enabled": True, "data_sampling": {"dynamic_batching": batching}}
    engine, loader = start(None, llama(), data, 2, **keys)
    steps = [[] for _ in range(loader.steps_per_epoch)]
    for batch in loader:
        numbers = batch.pop("number").tolist()
        dist.all_gather_object(everyones := [None] * 4, numbers if loader.loss_weight else [])
        steps[engine.global_steps] += [data[n] for own in everyones[::2] for n in own]
        engine.backward(engine(**batch).loss)
        engine.step()
    assert sorted(each["number"] for step in steps for each in step) == list(range(14))
    if weights := finish(engine):
        losses = [partial(mean_over_tokens, batch=step) for step in steps]
        assert_same_weights(weights, plain_weights(llama(), losses))


@pytest.mark.sweep
def test_sequence_parallelism(monkeypatch):
    fork_after_importing(monkeypatch, "transformers.models.llama.modeling_llama")
    run_on("shm", 4, token_batches_in_slices)
