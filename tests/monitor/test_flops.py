"""The flops profiler against counts worked out by hand."""

import re
from functools import partial

import pytest
import torch.nn.functional as F

from tests.sim.support import on_sim_ranks
from tests.support.models import VOCABULARY, Block, LanguageModel
from tests.support.parity import Recipe, assert_matches_reference, train
from tests.support.ranks import TRANSPORTS, run_ranks

STAGES = (0, 3)
MICRO_BATCHES, BATCH, LENGTH, WIDTH, DEPTH = 2, 3, 7, 16, 3
TOKENS = MICRO_BATCHES * BATCH * LENGTH
ATTENTION = 4 * TOKENS * LENGTH * WIDTH
BLOCK = 4 * TOKENS * WIDTH * (2 * WIDTH + 1) + ATTENTION
FORWARD = DEPTH * BLOCK + 2 * TOKENS * WIDTH * VOCABULARY


class AttentionBlock(Block):
    def forward(self, x):
        heads = x.unsqueeze(1)
        return super().forward(x + F.scaled_dot_product_attention(heads, heads, heads).squeeze(1))


def recipe(**settings):
    model = partial(LanguageModel, WIDTH, DEPTH, AttentionBlock)
    section = {"enabled": True, **settings}
    return Recipe(model, accumulation=MICRO_BATCHES, extra_config={"flops_profiler": section})


def profile(folder, **settings):
    return [train(recipe(output_file=folder / f"{s}.txt", **settings), s) for s in STAGES]


def number_after(label, report):
    return int(re.search(rf"^  {label} +([\d,]+)", report, re.MULTILINE)[1].replace(",", ""))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_counts_are_right_at_stages_0_and_3_and_training_is_unchanged(tmp_path, transport):
    assert_matches_reference(recipe(), run_ranks(2, profile, tmp_path, env=TRANSPORTS[transport]))
    parameters = sum(parameter.numel() for parameter in recipe().new_model().parameters())
    for stage in STAGES:
        report = (tmp_path / f"{stage}.txt").read_text()
        assert "of step 2," in report
        assert number_after("parameters", report) == parameters
        assert number_after("forward", report) == FORWARD
        # Fused attention works its scores out again in backward.
        assert number_after("backward", report) == 2 * FORWARD + DEPTH * ATTENTION // 2
        assert number_after(r"LanguageModel.blocks.1 +[\d,]+", report) == BLOCK
        assert number_after(r"LanguageModel.blocks +[\d,]+", report) == DEPTH * BLOCK
        assert re.search(r"Step 3 took [\d.]+ ms, which is [\d.]+ .?FLOP/s", report)


def profile_briefly(sim, folder):
    return profile(folder, profile_step=0, module_depth=1, top_modules=2, detailed=False)


def test_it_runs_on_a_device_and_can_be_brief(tmp_path):
    results, faults = on_sim_ranks(2, profile_briefly, tmp_path)
    assert faults == ([], [])
    assert_matches_reference(recipe(), results)
    report = (tmp_path / "3.txt").read_text()
    assert "of step 1," in report
    assert number_after("forward", report) == FORWARD
    assert re.findall(r"LanguageModel\.\S+", report) == [
        "LanguageModel.blocks",
        "LanguageModel.head",
    ]
