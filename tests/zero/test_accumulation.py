"""Gradients add up however they are accumulated, and what DDP's users expect holds."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero import utils
from anyzero.errors import AnyzeroError, ConfigError
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, adamw, assert_matches_reference, run_steps, weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import SETUPS, STAGES, run_on

THREE = Recipe(accumulation=3, steps=2, clipping=0.5)
ONE = Recipe(steps=2, clipping=0.5)


def inside_no_sync(engine, losses):
    for index, loss in enumerate(losses):
        with engine.no_sync() if index < 2 else nullcontext():
            engine.backward(loss / 3)
    engine.step()


def all_inside_no_sync(engine, losses):
    with engine.no_sync():
        for loss in losses:
            (loss / 3).backward()
    engine.step()


def with_several_backwards(engine, losses):
    for loss in losses:
        engine.backward(loss / 3)
    engine.step()


def as_accelerate_does(engine, losses):
    for index, loss in enumerate(losses):
        engine.set_gradient_accumulation_boundary(is_boundary=index == 2)
        engine.backward(loss / 3, scale_wrt_gas=False)
    engine.step()


def after_a_change_of_batch_size(engine, losses):
    engine.set_train_batch_size(3 * 3 * engine.world_size)
    for loss in losses:
        assert not engine.was_step_applied() or not engine.micro_steps % 3
        engine.backward(loss)
        engine.step()


WAYS = {
    inside_no_sync: ONE,
    all_inside_no_sync: ONE,
    with_several_backwards: ONE,
    as_accelerate_does: Recipe(accumulation=5, clipping=0.5),
    after_a_change_of_batch_size: ONE,
}


def accumulate(way):
    results = []
    for stage in STAGES:
        engine, norms = WAYS[way].new_engine(stage), []
        for step in range(THREE.steps):
            batches = (tokens_for(step, micro, engine.global_rank) for micro in range(3))
            way(engine, (engine(batch.to(engine.device)) for batch in batches))
            assert engine.was_step_applied()
            norms.append(engine.get_global_grad_norm())
        results.append((weights_of(engine), norms))
    return results


@pytest.mark.parametrize("setup", SETUPS)
def test_every_way_of_accumulating_equals_one_large_batch(setup, subtests):
    def check(_, results):
        assert_matches_reference(THREE, results)

    scenarios = {way.__name__: partial(accumulate, way) for way in WAYS}
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check)


def run_alone_inside_no_sync():
    for stage in (0, 1):
        engine = ONE.new_engine(stage)
        if dist.get_rank() == 0:
            with engine.no_sync():
                engine.backward(engine(tokens_for(0, 0, 0)))
        dist.barrier()
        engine.step()
        assert engine.global_steps == 1


def test_below_stage_2_no_sync_needs_no_other_rank():
    run_on("shm", 2, run_alone_inside_no_sync)


def train_in_pairs():
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    group, other = pairs[dist.get_rank() % 2], pairs[1 - dist.get_rank() % 2]
    with pytest.raises(ConfigError, match="is not in process_group"):
        anyzero.initialize(model=LanguageModel(), config=ONE.config(3), process_group=other)
    results = []
    for stage in (dist.get_rank() % 2, 2 + dist.get_rank() % 2):
        with anyzero.zero.Init(data_parallel_group=group, enabled=stage == 3):
            model = ONE.new_model(seed=dist.get_rank(group))
        config = ONE.config(stage)
        config["zero_optimization"]["reduce_bucket_size"] = 50
        engine, *_ = anyzero.initialize(
            model=model, optimizer=ONE.optimizer(model), config=config, process_group=group
        )
        norms = run_steps(engine, range(ONE.steps))
        results.append((weights_of(engine), norms))
    return results


@pytest.mark.parametrize("setup", ["shm", "gloo"])
def test_two_groups_train_apart_with_small_buckets(setup):
    results = run_on(setup, 4, train_in_pairs)
    assert_matches_reference(ONE, results[0::2])
    assert_matches_reference(ONE, results[1::2])


def statistics_after_a_step():
    found = {}
    for broadcast in (False, True):
        model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
        config = ONE.config(3) | {"broadcast_buffers": broadcast}
        engine, *_ = anyzero.initialize(model=model, optimizer=adamw(model), config=config)
        batch = torch.full((4, 3), 1.0 + dist.get_rank())
        engine.backward(engine(batch.to(engine.device)).sum())
        engine.step()
        found[broadcast] = model[0].running_mean[0].item()
    return found


@pytest.mark.parametrize("setup", ["shm", "sim"])
def test_buffers_are_broadcast_only_if_asked(setup):
    first, second = run_on(setup, 2, statistics_after_a_step)
    assert first == pytest.approx({False: 0.1, True: 0.1})
    assert second == pytest.approx({False: 0.2, True: 0.1})


def get_and_set_whole_values():
    for stage in STAGES:
        model = ONE.new_model()
        model.norm.requires_grad_(False)
        config = Recipe(bf16=True).config(stage)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        engine, *_ = anyzero.initialize(model=model, optimizer=optimizer, config=config)
        weight = model.blocks[2].up.weight
        values = torch.linspace(1, 2, 39 * 19).view(39, 19)  # which bf16 cannot hold
        assert utils.safe_get_full_grad(weight) is None
        utils.safe_set_full_fp32_param(weight, values + dist.get_rank())
        assert torch.equal(utils.safe_get_full_fp32_param(weight).cpu(), values)
        engine.backward(engine(tokens_for(0, 0, dist.get_rank()).to(engine.device)))
        assert utils.safe_get_full_grad(weight).any()
        assert utils.safe_get_full_grad(model.norm.weight) is None
        with pytest.raises(AnyzeroError, match=r"norm\.weight is not trained"):
            utils.safe_set_full_grad(model.norm.weight, torch.ones(19))
        with pytest.raises(ValueError, match=r"rank 1 has \(19, 39\)"):
            utils.safe_set_full_grad(weight, values.T if dist.get_rank() else values)
        utils.safe_set_full_grad(weight, torch.full((39, 19), 0.25))
        engine.step()
        assert torch.equal(utils.safe_get_full_fp32_param(weight).cpu(), values - 0.25)
        with anyzero.zero.GatheredParameters(weight):
            assert torch.equal(weight.cpu(), (values - 0.25).bfloat16())


@pytest.mark.parametrize("setup", SETUPS)
def test_whole_weights_and_gradients_can_be_read_and_replaced(setup):
    run_on(setup, 2, get_and_set_whole_values)


class Autocasting(LanguageModel):
    def forward(self, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(tokens)


def train_with_other_dtypes():
    results = []
    for model, config in [
        (LanguageModel, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
        (Autocasting, {"communication_data_type": "fp32"}),
    ]:
        for stage in STAGES:
            engine = Recipe(model=model, extra_config=config).new_engine(stage)
            norms = run_steps(engine, [0])
            results.append((weights_of(engine), norms))
    return results


def test_torch_autocast_is_autocast_around_forward():
    results = run_on("shm", 2, train_with_other_dtypes)
    assert_matches_reference(Recipe(model=Autocasting, steps=1), results)
    with pytest.raises(AssertionError):
        assert_matches_reference(Recipe(steps=1), results)


def reduce_in(dtype):
    model = nn.Linear(1, 1, bias=False)
    config = Recipe().config(2) | {"communication_data_type": dtype}
    engine, *_ = anyzero.initialize(model=model, optimizer=adamw(model), config=config)
    engine.backward(engine(torch.tensor([1.001])).sum())
    return utils.safe_get_full_grad(model.weight).item()


def accumulate_in(dtype):
    model = nn.Linear(1, 1, bias=False)
    config = Recipe(bf16=True).config(2) | {"data_types": {"grad_accum_dtype": dtype}}
    engine, *_ = anyzero.initialize(model=model, optimizer=adamw(model), config=config)
    for value in (512, 1):
        engine.backward(engine(torch.tensor([value], dtype=torch.bfloat16)).sum())
    return utils.safe_get_full_grad(model.weight).item()


def gradients_by_dtype():
    return [
        function(dtype) for function in (reduce_in, accumulate_in) for dtype in ("fp32", "bf16")
    ]


def test_gradients_are_sent_and_added_in_the_dtypes_asked_for():
    assert run_on("shm", 2, gradients_by_dtype)[0] == pytest.approx([1.001, 1, 513, 512], rel=1e-6)
