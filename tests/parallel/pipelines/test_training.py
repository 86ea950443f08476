"""Every schedule trains as one process does, at every ZeRO stage."""

from dataclasses import replace
from functools import partial
from itertools import cycle, islice, product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.parallel.pipelines.support import SCHEDULES, WIDTH, Block, Model, job, run_jobs
from tests.parallel.support import train_reference
from tests.support.parity import adamw

CLIPPING = 1.8
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


class Products(nn.Module):
    """Each kind of product whose weight gradient can wait, and some uses of weights that cannot."""

    def __init__(self):
        super().__init__()
        self.conv, self.twice = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.Linear(WIDTH, WIDTH)
        self.stack = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / WIDTH)
        self.masked, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.masked.weight.register_hook(torch.tril)

    def forward(self, x):
        y = self.conv(x.mT).mT.tanh() @ self.stack[0]
        y = y + torch.einsum("bti,eio->bto", x, self.stack)
        y = y + torch.addmm(self.twice.bias, x.flatten(0, 1), self.stack[1].T).view_as(x)
        y = y + F.linear(x, 2 * self.stack[2]) + self.masked(x)
        self.unused(x)
        return x + self.twice(self.twice(y).relu_())


class Skipping(Block):
    """With one micro-batch, one replica uses these weights and the other does not."""

    def forward(self, x):
        return super().forward(x) if len(x) > 1 else x.tanh()


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), eps=0.1)


CASES = {
    "clipping": {"clipping": CLIPPING, "steps": 3},
    "untied, adamw": {"model": partial(Model, is_tied=False), "optimizer": adamw},
    "one micro-batch": {"accumulation": 1},
    "frozen first stages": {"model": partial(Model, frozen=6)},
    "checkpoints": {"model": partial(Model, reentrant=False)},
    "reentrant checkpoints": {"model": partial(Model, reentrant=True)},
    "products": {"model": partial(Model, block=Products)},
    "products in checkpoints": {"model": partial(Model, block=Products, reentrant=False)},
    "no budget": {"zero": {"keep_gathered_bytes": 0}},
    "some budget": {"zero": {"keep_gathered_bytes": 2500}, "model": partial(Model, is_tied=False)},
    "no fused op": {"optimizer": rmsprop},
    "overlapping gathers": {"zero": {"overlap_param_gather": True}, "steps": 4},
}


def test_the_clipping_is_of_some_steps_only():
    norms = train_reference(job("1f1b", 2, **CASES["clipping"]), 1)[0].norms
    assert min(norms) < CLIPPING < max(norms)


def sample(ranks, third):
    """A third of the cases, by turns with each schedule and each stage."""
    turns = list(zip(CASES, cycle(SCHEDULES), cycle([3, 0, 2, 1])))[third::3]
    return {
        f"{case}, {schedule}, stage {stage}": job(schedule, ranks, stage=stage, **CASES[case])
        for case, schedule, stage in turns
    }


@pytest.mark.parametrize(
    ("setup", "ranks", "stages"), [("shm", 3, 3), ("gloo", 4, 2), ("sim", 2, 2)]
)
def test_a_sample_of_jobs_matches_one_process(setup, ranks, stages, subtests):
    jobs = sample(stages, third=ranks % 3)
    jobs["offload"] = job("zero-bubble", stages, OFFLOAD, stage=3)
    jobs["streaming"] = job("V", stages, stage=3, **CASES["no budget"])
    jobs["products apart"] = job("zero-bubble", stages, stage=2, **CASES["products in checkpoints"])
    jobs["plain products apart"] = job("V", stages, stage=0, **CASES["products"])
    run_jobs(subtests, setup, ranks, jobs)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("setup", "ranks", "stages"),
    [("shm", 2, 2), ("gloo", 3, 3), ("shm", 4, 4), ("gloo", 4, 2), ("sim", 4, 2)],
)
def test_each_schedule_matches_one_process_at_each_stage(setup, ranks, stages, subtests):
    jobs, cases = {}, islice(cycle(CASES), ranks + stages + len(setup), None)
    for (schedule, stage), case in zip(product(SCHEDULES, range(4)), cases, strict=False):
        settings = {"clipping": CLIPPING, **CASES[case]}
        jobs[f"{case}, {schedule}, stage {stage}"] = job(schedule, stages, stage=stage, **settings)
    run_jobs(subtests, setup, ranks, jobs)


def test_replicas_may_use_different_weights(subtests):
    uneven = job("zero-bubble", 2, model=partial(Model, block=Skipping), accumulation=1)
    run_jobs(subtests, "gloo", 4, uneven.at_stages("skipped blocks", (0, 2, 3)))


def test_low_precision_is_close(subtests):
    bf16 = job("zero-bubble", 2, config={"bf16": {"enabled": True}}, tolerance=0.03)
    cast = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    checkpointed = partial(Model, reentrant=False, block=Block)
    autocast = job("V", 2, config=cast, model=checkpointed, tolerance=0.03)
    run_jobs(subtests, "shm", 4, {"bf16": replace(bf16, stage=2), "autocast": autocast})
