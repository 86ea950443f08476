"""Training with divided experts gives plain PyTorch's losses, norms and weights."""

from dataclasses import replace
from itertools import product

import pytest

from tests.parallel.experts.models import (
    by_token,
    job,
    ragged_tokens,
    to_one_expert,
    tokens_of_few_experts,
)
from tests.parallel.support import run_jobs, train_reference
from tests.support.parity import adamw, sgd

KINDS = "stacked", "listed"
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}

CASES = {
    "SGD": {"optimizer": sgd},
    "AdamW": {"optimizer": adamw, "steps": 3},
    "accumulation": {"accumulation": 2, "clipping": 0.1},
    "one expert": {"model": {"choose": to_one_expert}},
    "idle experts": {"model": {"choose": by_token}, "batch": tokens_of_few_experts, "steps": 3},
    "ragged batches": {"batch": ragged_tokens},
    "checkpoints": {"model": {"reentrant": False}, "batch": ragged_tokens},
    "reentrant checkpoints": {"model": {"reentrant": True}},
    "uneven shares": {"model": {"experts": 5}},
    "a lone expert": {"model": {"experts": 1}},
    "only experts train": {"model": {"trained": ".experts", "choose": to_one_expert}},
    "only routers train": {"model": {"trained": "router", "reentrant": False}},
    "offload": {"config": {"zero_optimization": OFFLOAD}},
}


def clipping_some_steps(job, ranks):
    norms = train_reference(job, ranks)[0].norms
    return replace(job, clipping=(min(norms) + max(norms)) / 2)


def jobs_for(ranks, size, first_stage, at_all_stages=()):
    """The other cases take the stages in turn."""
    jobs = {}
    for index, (kind, case) in enumerate(product(KINDS, CASES)):
        in_turn = 3 if case == "offload" else (first_stage + index) % 4
        for stage in range(4) if case in at_all_stages else [in_turn]:
            name = f"{kind}, size {size}, {case}, stage {stage}"
            jobs[name] = job(kind, size, stage=stage, **CASES[case])
            if case == "AdamW":
                jobs[name] = clipping_some_steps(jobs[name], ranks)
    return jobs


def test_experts_with_copies_match_one_process(subtests):
    calling_all = job("listed, calling all", 2, **CASES["idle experts"])
    within_groups = job(
        "stacked", 2, {"zero_optimization": {"zero_hpz_partition_size": 2}}, stage=3
    )
    crowded = job("stacked", 4, model={"experts": 3}, stage=3)
    others = {"calling all": calling_all, "hpZ": within_groups, "crowded": crowded}
    sample = dict(list(jobs_for(4, 2, first_stage=3).items())[1::3])
    run_jobs(subtests, "shm", 4, sample | others)


@pytest.mark.parametrize("setup", ["gloo", "sim"])
def test_other_transports_match_one_process(subtests, setup):
    jobs = {kind: job(kind, 2, stage=3, **CASES["checkpoints"]) for kind in KINDS}
    idle_rank = {"choose": to_one_expert, "depth": 1}
    jobs["a child"] = job("stacked, with a child", 2, model=idle_rank, stage=3)
    jobs["accumulation"] = job("stacked", 2, stage=2, **CASES["accumulation"])
    run_jobs(subtests, setup, 2, jobs)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("setup", "ranks", "size", "first_stage"),
    [("shm", 2, 2, 0), ("shm", 4, 4, 1), ("gloo", 4, 2, 2), ("sim", 4, 2, 1)],
)
def test_every_case_matches_one_process(subtests, setup, ranks, size, first_stage):
    at_all_stages = () if setup == "sim" else ("SGD", "AdamW")
    run_jobs(subtests, setup, ranks, jobs_for(ranks, size, first_stage, at_all_stages))
