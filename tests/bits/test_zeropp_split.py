"""Quantised collectives in split models, and with optimizers that have no fused op.

These differ from one process in their last digits, which rounding magnifies. So they are compared
with exact training, within the codes' noise. That is far less than a wrong scale or a lost term.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.bits.zeropp import LOCO
from tests.parallel.support import Job, tiny_model, train, train_reference
from tests.parallel.test_all_kinds import adafactor, pipeline_step
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

pytestmark = pytest.mark.sweep

KEYS = {"zero_quantized_weights": True, "zero_quantized_gradients": True, "zeropp_loco_param": LOCO}
KEYS |= {"allow_rounded_parameters": True}
PLAIN = Job(config={"zero_optimization": KEYS}, steps=1)


def with_config(config, **changes):
    return replace(PLAIN, config=PLAIN.config | config, **changes)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), lr=0.1, eps=1.0)


TENSORS = with_config({"tensor_parallel": {"autotp_size": 2}}, steps=2)
PIPELINE = with_config(
    {"pipeline": {"split": True, "stages": 2}},
    model=partial(tiny_model, tie_word_embeddings=True),
    accumulation=2,
    run_step=pipeline_step,
)
EXPERTS = with_config(
    {"expert_parallel": {"enabled": True, "autoep_size": 2}}, model=partial(tiny_model, "qwen3_moe")
)
JOBS = {
    **TENSORS.at_stages("tensors", (1, 3)),
    **PIPELINE.at_stages("a pipeline", (1, 3)),
    **EXPERTS.at_stages("experts", (2, 3)),
    **with_config({"sequence_parallel_size": 2}).at_stages("sequences", (3,)),
    **replace(PLAIN, optimizer=rmsprop, steps=2).at_stages("RMSprop", (1,)),
    **replace(PLAIN, optimizer=adafactor, steps=2).at_stages("Adafactor", (2, 3)),
}


def joined(weights):
    return torch.cat([weights[name].detach().cpu().flatten() for name in sorted(weights)])


def test_it_trains_as_exact_collectives_do_but_for_the_rounding(subtests):
    def check(name, outcomes):
        job, found = JOBS[name], joined(outcomes[0].weights)
        expected = joined(train_reference(job, outcomes[0].data_ranks)[0].weights)
        start = joined(dict(job.new_model().named_parameters()))
        assert 0.01 < (found - expected).norm() / (expected - start).norm() < 0.25
        assert all(torch.equal(joined(outcome.weights), found) for outcome in outcomes)

    scenarios = {name: partial(train, job) for name, job in JOBS.items()}
    run_scenarios(subtests, partial(run_on, "sim", 4), scenarios, check, timeout=400)
