"""A step with quantised collectives equals one process that rounds at the same places."""

import itertools
import tempfile
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from tests.bits.zeropp import DTYPES, LOCO, Run, assert_same, reference_weights, train
from tests.support.models import LanguageModel
from tests.support.scenarios import run_scenarios
from tests.support.setups import SETUPS, STAGES, run_on


class Uneven(LanguageModel):
    """It has a scalar, an empty tensor, frozen weights, and a layer that is never used."""

    def __init__(self):
        super().__init__(depth=2)
        self.gain, self.nothing = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.empty(0))
        self.spare = nn.Linear(3, 5)
        self.blocks[0].up.requires_grad_(False)

    def forward(self, tokens):
        return super().forward(tokens) * self.gain


def offload(device, *sections):
    return {name: {"device": device, "nvme_path": tempfile.gettempdir()} for name in sections}


BOTH = "offload_optimizer", "offload_param"
FED_BACK = Run(loco=LOCO, steps=5)
SKIPS = replace(FED_BACK, overflows=(1,))
EACH_STAGE = {f"stage {stage}": Run(stage) for stage in STAGES}
ON_TWO = {
    "only weights": Run(gradients=False),
    "only gradients": Run(weights=False, dtype="bf16"),
    "uneven": replace(FED_BACK, model=Uneven),
    "uneven at stage 1": Run(1, model=Uneven, dtype="bf16"),
    "a skipped step in fp16": replace(SKIPS, dtype="fp16"),
    "in files": Run(dtype="bf16", zero=offload("nvme", *BOTH)),
    "kept gathered": Run(accumulation=2, zero={"keep_gathered_bytes": 1e9}),
    "arriving in forward": Run(2, steps=6, zero={"overlap_param_gather": True}),
}
ON_THREE = {
    "accumulating": replace(FED_BACK, accumulation=2, dtype="bf16"),
    "accumulating at stage 1": replace(FED_BACK, stage=1, accumulation=2, dtype="bf16"),
    "a skipped step at stage 0": replace(SKIPS, stage=0),
}
ON_A_DEVICE = {
    "a skipped step that the host learns of late": replace(SKIPS, dtype="bf16"),
    "offloaded": replace(FED_BACK, dtype="bf16", zero=offload("cpu", *BOTH)),
    "offloaded at stage 2": Run(2, zero=offload("cpu", "offload_optimizer")),
    "arriving in forward": ON_TWO["arriving in forward"],
}
IN_GROUPS = {
    "fp32": Run(hpz=2, model=Uneven),
    "bf16, fed back": replace(SKIPS, hpz=2, dtype="bf16"),
    "fp16": Run(hpz=2, dtype="fp16", zero=offload("nvme", "offload_optimizer")),
}


def assert_each_matches(subtests, setup, ranks, runs):
    def check(name, results):
        expected = reference_weights(runs[name], ranks)
        for weights in results:
            assert_same(weights, expected)

    scenarios = {name: partial(train, run) for name, run in runs.items()}
    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check)


@pytest.mark.parametrize(
    ("setup", "ranks", "runs"),
    [
        pytest.param("gloo", 2, EACH_STAGE | ON_TWO, id="gloo"),
        pytest.param("shm", 3, EACH_STAGE | ON_THREE, id="shared memory"),
        pytest.param("sim", 2, EACH_STAGE | ON_A_DEVICE, id="a device"),
        pytest.param("gloo", 4, IN_GROUPS, id="hpZ"),
    ],
)
def test_a_step_equals_one_process_that_rounds_at_the_same_places(subtests, setup, ranks, runs):
    assert_each_matches(subtests, setup, ranks, runs)


@pytest.mark.sweep
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("setup", SETUPS)
def test_it_does_so_at_every_stage_in_every_dtype(subtests, setup, ranks):
    # A device divides a flat's gradients in one call, whose thirds differ in the last digit.
    run = Run(steps=2, averages=(setup, ranks) != ("sim", 3))
    choices = itertools.product(STAGES, DTYPES, [None, LOCO])
    runs = {
        f"stage {stage}, {dtype}, {loco}": replace(run, stage=stage, dtype=dtype, loco=loco)
        for stage, dtype, loco in choices
    }
    assert_each_matches(subtests, setup, ranks, runs)


@pytest.mark.sweep
@pytest.mark.parametrize(("setup", "ranks"), [("shm", 6), ("sim", 4)])
def test_it_does_so_in_groups_on_every_transport(subtests, setup, ranks):
    assert_each_matches(subtests, setup, ranks, IN_GROUPS)


def test_each_rounding_changes_the_reference():
    """Or the comparisons above could pass with a feature that does nothing."""
    runs = [Run(weights=False), Run(gradients=False), Run(), Run(loco=LOCO), Run(hpz=2)]
    results = [reference_weights(run, 4)["embed.weight"] for run in runs]
    assert not any(itertools.starmap(torch.equal, itertools.combinations(results, 2)))
