"""A small model for pipelines of up to eight stages, and jobs that train it."""

from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.parallel.support import Job, assert_matches, train, train_reference
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

WORDS, WIDTH, DEPTH = 23, 8, 8
SCHEDULES = {
    "1f1b": {"schedule": "1f1b"},
    "interleaved": {"schedule": "interleaved"},
    "zero-bubble": {"schedule": "zero_bubble"},
    "interleaved zero-bubble": {"schedule": "zero_bubble", "stages_per_rank": 2},
    "V": {"schedule": "zero_bubble_v"},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.inner, self.outer = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH, False)

    def forward(self, x):
        return x + self.outer(self.inner(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, is_tied=True, frozen=0, reentrant=None, block=Block):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(DEPTH))
        self.head, self.reentrant = nn.Linear(WIDTH, WORDS, bias=False), reentrant
        self.embed.weight.data.mul_(0.3)
        if is_tied:
            self.head.weight = self.embed.weight
        for module in (self.embed, *self.blocks)[:frozen]:
            module.requires_grad_(False)

    def forward(self, tokens, labels):
        x = self.embed(tokens)
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), labels.flatten())


def ragged(step, micro_step, data_rank):
    """No two neighbours have one shape."""
    generator = torch.Generator().manual_seed(10_000 * step + 100 * micro_step + data_rank)
    shape = 1 + (micro_step + data_rank) % 2, 4 + (step + micro_step) % 3
    tokens = torch.randint(WORDS, shape, generator=generator)
    return {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}


def batches(engine, step=0):
    return (ragged(step, index, engine.dp_rank) for index in range(engine.micro_batches))


def own_loss(model, batch):
    return model(**batch)


def train_batch(engine, micro_batches):
    return engine.train_batch(iter(micro_batches))


def job(schedule, ranks, zero=None, config=None, **settings):
    """`ranks` is the size of pp. The job's other ranks are replicas."""
    section = {"split": "blocks", "stages": ranks, **SCHEDULES[schedule]}
    config = {"pipeline": section, "zero_optimization": zero or {}, **(config or {})}
    usual = Job(Model, config, accumulation=5, batch=ragged, loss=own_loss, run_step=train_batch)
    return replace(usual, **settings)


def assert_right(job, outcomes):
    """As `assert_matches`, but every rank of a pipeline gets the mean loss of all the replicas."""
    references = train_reference(job, outcomes[0].data_ranks)
    means = [fmean(step) for step in zip(*(each.losses for each in references), strict=True)]
    for outcome in outcomes:
        assert outcome.losses == outcomes[0].losses == pytest.approx(means, rel=job.tolerance)
    assert_matches(job, [o._replace(losses=references[o.data_rank].losses) for o in outcomes])


def run_jobs(subtests, setup, ranks, jobs):
    scenarios = {name: partial(train, job) for name, job in jobs.items()}

    def check(name, outcomes):
        assert_right(jobs[name], outcomes)

    run_scenarios(subtests, partial(run_on, setup, ranks), scenarios, check, timeout=400)
