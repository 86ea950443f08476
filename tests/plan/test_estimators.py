"""DeepSpeed's estimators, called as its documentation calls them."""

import io
from contextlib import redirect_stdout

import pytest
import torch.distributed as dist
from pydantic import ByteSize, TypeAdapter

import anyzero
from anyzero import plan
from anyzero.errors import ConfigError
from tests.support.models import LanguageModel
from tests.support.setups import run_on

LIVE = [
    plan.estimate_zero2_model_states_mem_needs_all_live,
    plan.estimate_zero3_model_states_mem_needs_all_live,
]


def printed(estimate, *args, **options):
    with redirect_stdout(io.StringIO()) as text:
        estimate(*args, **options)
    return text.getvalue()


def sizes_in_row(text, *start):
    """The device's bytes, the working part of them, a rank's host bytes and the last column."""
    row = next(row for row in text.splitlines() if tuple(row.split()[:3]) == start)
    cells = [cell.strip() for cell in row.split("  ") if cell.strip()][3:]
    sizes = [0 if cell == "-" else TypeAdapter(ByteSize).validate_python(cell) for cell in cells]
    return *sizes[:3], sizes[-1]


def test_the_cold_ones_follow_the_zero_papers_formulas():
    options = {"total_params": 2e9, "num_gpus_per_node": 4, "num_nodes": 2}
    two = printed(
        plan.estimate_zero2_model_states_mem_needs_all_cold, **options, additional_buffer_factor=2
    )
    device, working, _, _ = sizes_in_row(two, "2", "none", "none")
    assert device - working == pytest.approx((2 + 14 / 8) * 2e9, rel=0.02)
    _, _, host, whole_host = sizes_in_row(two, "2", "cpu", "none")
    assert host == pytest.approx(14 / 8 * 2e9, rel=0.02)
    assert whole_host == pytest.approx(2 * 4 * host, rel=0.02)

    three = printed(
        plan.estimate_zero3_model_states_mem_needs_all_cold, **options, largest_layer_params=5e8
    )
    device, working, _, _ = sizes_in_row(three, "3", "none", "none")
    assert device - working == pytest.approx(16 / 8 * 2e9, rel=0.03)
    assert working > 4 * 5e8  # that layer's weights and gradient


def estimates_for_a_plain_and_a_sharded_model():
    with anyzero.zero.Init():
        sharded = LanguageModel(width=256, depth=2)
    if dist.get_rank():
        return None
    models = LanguageModel(width=256, depth=2), sharded
    return [[printed(estimate, model, 8, 1) for model in models] for estimate in LIVE]


def test_the_live_ones_see_through_zero_init_on_one_rank_alone():
    count = sum(p.numel() for p in LanguageModel(width=256, depth=2).parameters())
    for plain, sharded in run_on("shm", 2, estimates_for_a_plain_and_a_sharded_model)[0]:
        assert plain == sharded
        assert f"{count:,} parameters" in sharded


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0, 1), "total_params"), ((1e6, 1e7), "largest_layer"), ((1e6, 1e3, 0), "num_gpus_per_node")],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        plan.estimate_zero3_model_states_mem_needs_all_cold(*arguments)
