"""Ranks that hold nothing of some parameters make other collectives, and train rightly."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyzero.errors import CommunicationError
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.mesh import Mesh
from anyzero.parallel.communication import Communicator
from anyzero.parallel.splitting import held_if
from tests.parallel.support import Job, assert_matches, run_steps
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

WIDTH, MESH = 8, {"dp": 2, "tp": 2}
HOLDERS = [0, 0, 1]
"""The rank along tp that has each branch."""


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.branches = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in HOLDERS)
        self.ranks = None

    def forward(self, x):
        x, ranks = self.first(x), self.ranks
        if ranks is None:
            return self.last(sum(branch(x).tanh() for branch in self.branches)).square().mean()
        x = ranks.copy_in(x)
        own = (b for b, holder in zip(self.branches, HOLDERS, strict=True) if holder == ranks.rank)
        return self.last(ranks.sum(sum(branch(x).tanh() for branch in own))).square().mean()


class SplitJob(Job):
    def new_engine(self):
        model, specs = self.new_model(), {}
        model.ranks = Communicator(Mesh(MeshShape(MESH)).group(["tp"]))
        for branch, holder in zip(model.branches, HOLDERS, strict=True):
            for parameter in branch.parameters():
                specs[parameter] = held_if("tp", parameter.shape, holder == model.ranks.rank)
                if holder != model.ranks.rank:
                    parameter.data = parameter.new_empty([0] * parameter.dim())
        return Job.new_engine(replace(self, model=lambda: model), param_specs=specs)


def samples(step, micro_step, data_rank):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro_step + data_rank)
    return torch.randn(2, WIDTH, generator=generator)


def call(model, batch):
    return model(batch)


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), eps=0.1)


JOB = SplitJob(model=Branches, mesh=MESH, batch=samples, loss=call, accumulation=2, clipping=0.5)
JOBS = {**JOB.at_stages("sgd"), "no fused op": replace(JOB, optimizer=rmsprop, stage=3)}


def train(job):
    return run_steps(job, job.new_engine(), range(job.steps))


def discard_on_one_rank():
    engine = replace(JOB, accumulation=1).new_engine()
    engine.backward(engine(samples(0, 0, engine.dp_rank).to(engine.device)))
    if dist.get_rank() == 3:
        engine.module.branches[2].zero_grad()
    with pytest.raises(CommunicationError, match="do not belong together"):
        engine.step()
        engine.optimizer.finish_last_step()


@pytest.mark.parametrize("setup", ["shm", "gloo", "sim"])
def test_training_matches_one_process_and_a_difference_within_a_group_is_seen(setup, subtests):
    def check(name, outcomes):
        if name in JOBS:
            assert_matches(JOBS[name], outcomes)

    scenarios = {name: partial(train, job) for name, job in JOBS.items()}
    scenarios["a difference"] = discard_on_one_rank
    run_scenarios(subtests, partial(run_on, setup, 4), scenarios, check)
