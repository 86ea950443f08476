"""`mpu=`, `mesh_param=` and `utils.groups`."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyzero
from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from anyzero.utils import groups
from tests.mesh.megatron_model import Model, make_mpu, marked, members, own_loss
from tests.parallel.support import Job, assert_matches, run_steps
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

JOB = Job(model=Model, loss=own_loss, clipping=0.8)
CONFIG = {"train_micro_batch_size_per_gpu": 1}


def train(stage, sizes, under_init=False):
    mpu = make_mpu(**sizes)

    def build():
        with anyzero.zero.Init(mpu=mpu) if under_init else nullcontext():
            return Model(mpu.get_model_parallel_group())

    engine = replace(JOB, model=build, stage=stage).new_engine(mpu=mpu)
    assert engine.mpu is mpu and engine.dp_rank == mpu.get_data_parallel_rank()
    assert engine.data_parallel_group is groups.get_data_parallel_group()
    assert groups.get_tensor_model_parallel_group() is mpu.get_model_parallel_group()
    assert groups.get_tensor_model_parallel_src_rank() == members(mpu.get_model_parallel_group())[0]
    return run_steps(JOB, engine, range(JOB.steps))


def parts_that_do_not_say_how():
    mpu = make_mpu(data=2, model=2)

    def build():
        model = nn.Module()
        model.weight = marked(torch.full((2, 3), 1.0 + mpu.get_model_parallel_rank()), 0, 1, False)
        return model

    warns = pytest.warns(
        AnyzeroWarning, match="weight is marked as split, but has no partition_dim"
    )
    with nullcontext() if dist.get_rank() else warns:
        engine = replace(JOB, model=build, clipping=0).new_engine(mpu=mpu)
        with pytest.raises(ConfigError, match="weight does not say how it is split"):
            adafactor = lambda model: torch.optim.Adafactor(model.parameters())  # noqa: E731
            replace(JOB, model=build, optimizer=adafactor).new_engine(mpu=mpu)
    engine.backward(engine.module.weight.square().sum() / 2)
    engine.step()
    assert engine.get_global_grad_norm() == pytest.approx((6 * 1 + 6 * 4) ** 0.5)


def sequence_groups():
    assert groups._get_data_parallel_world_size() * groups.get_model_parallel_world_size() == 4
    rank = dist.get_rank()
    for arguments in ({"mpu": make_mpu(other=2, sequence=2)}, {"mesh_param": (2, 2)}):
        engine = anyzero.initialize(model=nn.Linear(2, 2), config=CONFIG, **arguments)[0]
        assert (engine.dp_rank, engine.train_batch_size()) == (rank // 2, 2)
        assert members(groups._get_sequence_parallel_group()) == [rank // 2 * 2, rank // 2 * 2 + 1]
        assert members(groups._get_data_parallel_group()) == [rank % 2, rank % 2 + 2]
        assert groups._get_sequence_parallel_rank() == rank % 2
        assert groups._get_sequence_data_parallel_group() is dist.group.WORLD
    anyzero.initialize(model=nn.Linear(2, 2), config=CONFIG)  # as for a reference model
    assert groups._get_sequence_parallel_world_size() == 2
    with pytest.raises(AnyzeroError, match="no tensor parallel group"):
        groups.get_tensor_model_parallel_group()


def refusals():
    rank, mpu = dist.get_rank(), make_mpu(data=2, model=2)
    crossed = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])[0]
    unmarked, misshapen = (Model(mpu.get_model_parallel_group()) for _ in range(2))
    nn.init.constant_(unmarked.embed.weight, rank)
    misshapen.layers[0].fused.partition_stride = 3
    for message, arguments in {
        "form no mesh": {"mpu": SimpleNamespace(get_model_parallel_group=lambda: crossed)},
        "pipeline_model_parallel groups": {"mpu": make_mpu(pipeline_model=2, data=2)},
        "but the job has 4 ranks": {"mpu": make_mpu(other=2, data=2)},
        "no tensor is split over tp": {"mpu": mpu},
        "embed.weight differs between the ranks": {"mpu": mpu, "model": unmarked},
        "layers.0.fused has (14|8) along its partition_dim": {"mpu": mpu, "model": misshapen},
        "Both mesh= and mpu=": {"mpu": mpu, "mesh": {"dp": 4}},
        "rank 0 has no mpu=": {"mpu": mpu if rank else None},
        "a pair of sizes": {"mesh_param": 2},
    }.items():
        torch.manual_seed(0)
        with pytest.raises(ConfigError, match=message):
            anyzero.initialize(**{"model": nn.Linear(2, 2), "config": CONFIG} | arguments)


def test_a_model_that_splits_itself(subtests):
    training = {
        "stage 1": partial(train, 1, {"data": 2, "model": 2}),
        "stage 2, data ranks consecutive": partial(train, 2, {"model": 2, "data": 2}),
        "stage 3, under zero.Init": partial(train, 3, {"data": 2, "model": 2}, under_init=True),
    }
    others = {f.__name__: f for f in (parts_that_do_not_say_how, sequence_groups, refusals)}

    def check(name, outcomes):
        if name in training:
            assert_matches(JOB, outcomes)

    run_scenarios(subtests, partial(run_on, "shm", 4), training | others, check)
