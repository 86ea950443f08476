"""The pipeline's engine: evaluation, data, overflow, and a step's memory and traffic."""

import warnings
import weakref
from collections import Counter
from functools import partial
from itertools import count, product
from statistics import fmean
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import anyzero
from anyzero.compat.pipe.module import PipelineModule
from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from anyzero.zero.transport import Transport
from tests.clients.forking import forking
from tests.parallel.pipelines.support import (
    SCHEDULES,
    WIDTH,
    Block,
    Model,
    assert_right,
    batches,
    job,
    ragged,
    run_jobs,
)
from tests.parallel.support import run_steps, tiny_model, tokens_for
from tests.support.parity import weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on


def evaluation_gives_the_losses_and_leaves_training_alone():
    trained = job("V", 2, stage=3, accumulation=3)
    engine, plain = trained.new_engine(), trained.new_model()
    engine.module.blocks[0].eval()
    expected = [[plain(**ragged(0, i, rank)).item() for i in range(3)] for rank in range(2)]
    own = expected[engine.dp_rank]
    assert engine.eval_batch(batches(engine)).item() == pytest.approx(fmean(map(fmean, expected)))
    each = engine.eval_batch(batches(engine), reduce_output=None, num_micro_batches=2)
    assert [loss.item() for loss in each] == pytest.approx(own[:2])
    loss, last = engine.eval_batch(batches(engine), return_logits=True, bcast_loss=False)
    outputs = engine.eval_batch(batches(engine), compute_loss=False, reduce_output=None)
    mean = engine.eval_batch(batches(engine), compute_loss=False)
    assert engine.is_last_stage() == engine.is_first_stage() == (engine.stage_id == 0)
    if engine.is_last_stage():
        assert [output.item() for output in outputs] == pytest.approx(own)
        assert (last.item(), mean.item()) == pytest.approx((own[-1], loss.item()))
    else:
        assert loss is last is outputs is mean is None
    assert engine.module.training and not engine.module.blocks[0].training
    outcome = run_steps(trained, engine, range(2))
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (2, 6, 24)
    return trained, outcome


def an_overflow_in_one_stage_skips_the_step_on_all():
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
    engine = job("zero-bubble", 2, config=fp16, stage=2, accumulation=2).new_engine()
    before = weights_of(engine)
    if dist.get_rank() == 3:
        hook = engine.module.blocks[-1].inner.weight.register_hook(lambda g: g * float("inf"))
    engine.train_batch(batches(engine))
    assert (engine.skipped_steps, engine.optimizer.loss_scale) == (1, 128)
    torch.testing.assert_close(weights_of(engine), before, rtol=0, atol=0)
    if dist.get_rank() == 3:
        hook.remove()
    engine.train_batch(batches(engine))
    plain = job("zero-bubble", 2).new_model()
    sum(plain(**ragged(0, i, rank)) / 4 for i, rank in product(range(2), repeat=2)).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), float("inf")).item()
    assert engine.was_step_applied()
    assert engine.get_global_grad_norm() == pytest.approx(norm, rel=0.01)


def collectives_in_a_step(stage, schedule="zero-bubble", **zero):
    engine, calls = job(schedule, 2, zero, stage=stage).new_engine(), Counter()
    engine.train_batch(batches(engine))

    def counting(method):
        original = getattr(Transport, method)

        def counted(transport, name, *arguments):
            calls[method, name] += 1
            return original(transport, name, *arguments)

        return patch.object(Transport, method, counted)

    with counting("gather"), counting("reduce"):
        engine.train_batch(batches(engine))
    return [{n for (kind, _), n in calls.items() if kind == m} for m in ("gather", "reduce")]


def a_stage_is_gathered_and_reduced_once_while_the_budget_allows():
    for stage, schedule in zip((1, 2, 3, 3), SCHEDULES, strict=False):
        assert collectives_in_a_step(stage, schedule) == [{1}, {1}]
    gathers, reductions = collectives_in_a_step(3, keep_gathered_bytes=2500)
    assert min(gathers) == min(reductions) == 1 and max(gathers) >= max(reductions) == 5
    assert collectives_in_a_step(2, "1f1b", keep_gathered_bytes=2500) == [{1}, {1, 5}]


def test_with_replicas(subtests):
    def check(name, results):
        if results[0]:
            assert_right(results[0][0], [outcome for _, outcome in results])

    scenarios = [
        evaluation_gives_the_losses_and_leaves_training_alone,
        an_overflow_in_one_stage_skips_the_step_on_all,
        a_stage_is_gathered_and_reduced_once_while_the_budget_allows,
    ]
    run_scenarios(subtests, partial(run_on, "gloo", 4), scenarios, check)


class Watched(Block):
    """It notes the most memory of its own, and of its inputs, that has been alive at once."""

    def __init__(self):
        super().__init__()
        self.inputs, self.hidden, self.most = [], [], (0, 0)

    def forward(self, x):
        hidden = self.inner(self.norm(x)).tanh()
        self.inputs.append(weakref.ref(x.untyped_storage()))
        self.hidden.append(weakref.ref(hidden.untyped_storage()))
        live = (sum(each() is not None for each in kind) for kind in (self.hidden, self.inputs))
        self.most = tuple(map(max, self.most, live))
        return x + self.outer(hidden)


def live_activations(schedule, counts):
    engine = job(schedule, 2, model=partial(Model, block=Watched)).new_engine()
    found = []
    for micro_batches in counts:
        engine.set_train_batch_size(micro_batches * engine.train_micro_batch_size_per_gpu())
        engine.train_batch(batches(engine))
        found.append(max(max(block.most) for block in engine.module.blocks))
    return found


@pytest.mark.parametrize(
    "counts", [[4, 12], pytest.param([4, 8, 16, 32, 64], marks=pytest.mark.sweep)]
)
def test_live_activations_do_not_grow_with_the_micro_batches(counts, subtests):
    # The most micro-batches that any one stage has alive, on each rank.
    bounds = {
        "1f1b": [2, 1],
        "zero-bubble": [2, 2],
        "interleaved": [4, 3],
        "interleaved zero-bubble": [4, 4],
        "V": [3, 3],
    }

    def check(name, by_rank):
        for found, bound in zip(by_rank, bounds[name], strict=True):
            assert 0 < min(found) <= max(found) <= bound

    scenarios = {name: partial(live_activations, name, counts) for name in SCHEDULES}
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios, check)


def pairs_engine(**arguments):
    torch.manual_seed(0)
    model = PipelineModule([Block(), Block()], num_stages=2, loss_fn=F.mse_loss)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "SGD", "params": {"lr": 0.0}},
    }
    return anyzero.initialize(model=model, config=config, **arguments)[0]


def pair(seed):
    return tuple(torch.randn(2, 1, WIDTH, generator=torch.Generator().manual_seed(seed)))


def data_comes_from_any_source():
    engine, samples = pairs_engine(), [pair(0), pair(1)]
    expected = engine.train_batch(iter(samples))

    def refilled(buffers):
        for sample in samples:
            yield tuple(buffer.copy_(part) for buffer, part in zip(buffers, sample, strict=True))

    assert engine.train_batch(refilled(pair(2))) == expected
    engine.set_batch_fn(pair)
    engine.set_dataloader(range(3))
    assert engine.train_batch() == expected
    with pytest.raises(StopIteration, match="ended after 1 of the 2 micro-batches"):
        engine.train_batch()
    engine, seeds = pairs_engine(), count()
    engine.set_batch_fn(lambda nothing: pair(next(seeds)))
    assert engine.train_batch() == expected
    engine = pairs_engine(training_data=[(x[0], y[0]) for x, y in samples])
    for _ in range(3):  # epoch after epoch
        assert engine.train_batch().item() == pytest.approx(expected.item())


def stages_that_read_other_samples_are_warned_of():
    engine = pairs_engine()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AnyzeroWarning)
        engine.train_batch(map(pair, count(10 * dist.get_rank())))
    said = any("have nothing in common" in str(warning.message) for warning in caught)
    assert said == (dist.get_rank() == 0)


def other_calls_say_what_to_call():
    engine = pairs_engine()
    for call in (partial(engine, torch.zeros(1)), partial(engine.backward, 0), engine.step):
        with pytest.raises(AnyzeroError, match=r"Call train_batch\(iterator\)"):
            call()
    with pytest.raises(AnyzeroError, match=r"such as iter\(loader\), and not list"):
        engine.train_batch([pair(0), pair(1)])
    with torch.no_grad(), pytest.raises(AnyzeroError, match="call eval_batch"):
        engine.train_batch(map(pair, count()))
    engine.destroy()
    with pytest.raises(AnyzeroError, match="was destroyed"):
        engine.eval_batch(map(pair, count()))


def profilers_see_each_action_and_each_bubble():
    engine = pairs_engine()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.train_batch(map(pair, count()))
    names = Counter(event.name for event in profile.events())
    for kind, index in product(("forward", "backward"), range(2)):
        assert names[f"anyzero: the {kind} of stage {engine.stage_id} for micro-batch {index}"] == 1
    assert names["anyzero: wait for another stage"] == 2


def test_data_and_misuse(subtests):
    scenarios = [
        profilers_see_each_action_and_each_bubble,
        data_comes_from_any_source,
        stages_that_read_other_samples_are_warned_of,
        other_calls_say_what_to_call,
    ]
    run_scenarios(subtests, partial(run_on, "shm", 2), scenarios)


def waits_for_the_device():
    from anyzero_sim import host_synchronisations

    engine, waits = job("zero-bubble", 2, stage=3).new_engine(), []
    for micro_batches in (3, 3, 3, 3, 9):
        engine.set_train_batch_size(micro_batches * engine.train_micro_batch_size_per_gpu())
        before = host_synchronisations()
        engine.train_batch(batches(engine))
        waits.append(host_synchronisations() - before)
    return waits[-2:]


def test_no_micro_batch_makes_the_host_wait_for_the_device():
    for few, many in run_on("sim", 2, waits_for_the_device):
        assert few == many <= 1


def train_compiled(trained):
    engine = trained.new_engine()
    engine.compile(backend="aot_eager")
    return run_steps(trained, engine, range(trained.steps))


def test_compiled_blocks_train_under_zero_bubble():
    trained = job("zero-bubble", 2, accumulation=2, steps=1)
    assert_right(trained, run_on("shm", 2, train_compiled, trained))


def labelled(step, micro_step, data_rank):
    tokens = tokens_for(step, micro_step, data_rank)[:, : 6 + 2 * (micro_step % 2)]
    return {"input_ids": tokens, "labels": tokens}


def causal_loss(model, batch):
    return model(**batch).loss


@pytest.mark.clients
def test_stages_may_make_collectives_of_their_own(subtests):
    def with_kind(schedule, architecture, config, **settings):
        model = partial(tiny_model, architecture, num_hidden_layers=4, tie_word_embeddings=True)
        usual = {"model": model, "batch": labelled, "loss": causal_loss, "accumulation": 3}
        return job(schedule, 2, config=config, **usual, **settings)

    tensors = {"tensor_parallel": {"autotp_size": 2}}
    experts = {"expert_parallel": {"enabled": True, "autoep_size": 2}}
    jobs = {
        "tensors": with_kind("zero-bubble", "llama", tensors),
        "sequences": with_kind("V", "llama", {"sequence_parallel_size": 2}, stage=3),
        "experts": with_kind("interleaved zero-bubble", "qwen3_moe", experts, stage=2),
    }
    run_jobs(subtests, "shm", 4, jobs)


def train_with_trainer(folder):
    from transformers import Trainer, TrainingArguments

    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "train_batch_size": "auto",
        "gradient_accumulation_steps": "auto",
        "pipeline": {"split": True, "stages": 2},
        "zero_optimization": {"stage": 1},
    }
    arguments = TrainingArguments(folder, max_steps=1, deepspeed=config, report_to=[])
    samples = [{"input_ids": [3, 4], "labels": [3, 4]}] * 16
    with pytest.raises(ConfigError, match="Trainer cannot run a pipeline"):
        Trainer(tiny_model(), arguments, train_dataset=samples).train()


@pytest.mark.clients
def test_trainer_is_refused_by_name(tmp_path):
    with forking(__name__, preload=["transformers.trainer"]) as run:
        run(2, "train_with_trainer", tmp_path)
