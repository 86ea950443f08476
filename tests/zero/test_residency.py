"""What is gathered ahead of its use, and what stays gathered after it."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.utils import safe_set_full_fp32_param
from anyzero.zero.transport import Transport
from tests.support.gathered import Gauge
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, adamw, assert_matches_reference, run_steps, weights_of
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import run_on

ACCUMULATING = Recipe(optimizer=adamw, accumulation=4, clipping=0.5)
BLOCK = sum(parameter.numel() for parameter in LanguageModel().blocks[0].parameters())


def with_keys(recipe, **keys):
    section = recipe.config(3)["zero_optimization"] | keys
    return replace(recipe, extra_config={"zero_optimization": section})


def note_gathers():
    names, gather = [], vars(Transport)["gather"]

    def note_and_gather(transport, name, *args):
        names.append(name)
        return gather(transport, name, *args)

    Transport.gather = note_and_gather
    return names


def train_within(budget, keys):
    engine = with_keys(ACCUMULATING, keep_gathered_bytes=budget, **keys).new_engine(3)
    gauge, norms = Gauge(engine), run_steps(engine, range(2))
    gathers = note_gathers()
    norms += run_steps(engine, [2])
    assert gauge.now == 0
    return (weights_of(engine), norms), sorted(Counter(gathers).values()), gauge.peak, gauge.total


@pytest.mark.parametrize(
    ("setup", "keys"), [("gloo", {}), ("sim", {"offload_param": {"device": "cpu"}})]
)
def test_units_stay_gathered_across_micro_batches_within_the_budget(setup, keys, subtests):
    peaks = {}

    def check(budget, on_each_rank):
        assert_matches_reference(ACCUMULATING, [[trained] for trained, *_ in on_each_rank])
        _, gathers, peaks[budget], total = on_each_rank[0]
        assert peaks[budget] <= peaks[0] + budget
        if budget >= total:
            assert set(gathers) == {1}
        else:
            assert gathers.count(1) == (3 if budget else 0)

    # The second has room for the embedding and two blocks.
    scenarios = for_each([0, 4 * (37 * 19 + 2 * BLOCK) + 100, 1 << 30], train_within, keys)
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check)


def edit_between_forwards(folder):
    engine = with_keys(Recipe(), keep_gathered_bytes=1 << 30).new_engine(3)
    plain, tokens = Recipe().new_model(), tokens_for(0, 0, 0)
    weight, plain_weight = (model.blocks[1].up.weight for model in (engine.module, plain))

    @torch.no_grad()
    def check():
        torch.testing.assert_close(engine(tokens), plain(tokens))
        assert engine.footprint().gathered > 0

    check()
    engine.save_checkpoint(folder)
    check()
    with torch.no_grad(), anyzero.zero.GatheredParameters(weight, modifier_rank=0):
        weight.mul_(2 + dist.get_rank()), plain_weight.mul_(2)
    check()
    safe_set_full_fp32_param(weight, plain_weight.data.fill_(0.1))
    check()
    engine.load_checkpoint(folder)
    plain = Recipe().new_model()
    check()


def test_a_kept_unit_is_never_out_of_date(tmp_path):
    run_on("gloo", 2, edit_between_forwards, tmp_path)


DEEP = Recipe(model=partial(LanguageModel, depth=16), optimizer=adamw)


def blocks_gathered_ahead(keys):
    """As the fifth block runs in forward."""
    engine = with_keys(DEEP, **keys).new_engine(3)
    norms = run_steps(engine, range(2))
    gathers, seen = note_gathers(), []
    engine.module.blocks[4].up.register_forward_hook(lambda *_: seen.extend(gathers))
    norms += run_steps(engine, [2])
    return [(weights_of(engine), norms)], sum(name.startswith("blocks") for name in seen) - 5


@pytest.mark.parametrize("setup", ["gloo", "sim"])
def test_the_prefetch_size_takes_effect_and_offloaded_weights_prefetch(setup, tmp_path, subtests):
    on_disk = {"offload_param": {"device": "nvme", "nvme_path": str(tmp_path)}}
    cases = {
        "default": ({}, 1),
        "three blocks": ({"stage3_prefetch_bucket_size": 3.5 * BLOCK}, 3),
        "a quarter at most": ({"stage3_prefetch_bucket_size": 5e8}, 4),
        "max_live": ({"prefetch_bucket_size": 5e8, "max_live_parameters": 3.5 * BLOCK}, 2),
        "offloaded": (on_disk, 1),
    }

    def check(name, on_each_rank):
        assert_matches_reference(DEEP, [trained for trained, _ in on_each_rank])
        assert [ahead for _, ahead in on_each_rank] == [cases[name][1]] * 2

    scenarios = {name: partial(blocks_gathered_ahead, keys) for name, (keys, _) in cases.items()}
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check)
