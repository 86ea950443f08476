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
from anyzero import checkpointing
from anyzero.compat.clipping import clip_grad_norm_
from anyzero.errors import AnyzeroError, AnyzeroWarning, ConfigError
from anyzero.utils import groups
from tests.mesh.megatron_model import Model, make_mpu, marked, members, own_loss
from tests.parallel.support import Job, assert_matches, run_steps, tokens_for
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


def dropout_is_the_same_when_recomputed_or_resumed(folder):
    mpu = make_mpu(data=2, model=2)
    checkpointing.configure(mpu)

    def drop(x):
        with checkpointing.get_cuda_rng_tracker().fork():
            return nn.functional.dropout(x, 0.5)

    def start(recomputes, seed=7):
        def build():
            model = Model(mpu.get_model_parallel_group())
            for layer in model.layers:
                layer.drop = drop
                if recomputes:
                    layer.forward = partial(checkpointing.checkpoint, layer.forward)
            return model

        engine = replace(JOB, model=build, stage=3).new_engine(mpu=mpu)
        checkpointing.model_parallel_cuda_manual_seed(seed)
        return engine

    expected = run_steps(JOB, start(False), range(2)).weights
    run_steps(JOB, engine := start(True), [0])
    engine.save_checkpoint(folder)
    (engine := start(True, seed=8)).load_checkpoint(folder)
    torch.testing.assert_close(run_steps(JOB, engine, [1]).weights, expected)
    other = run_steps(JOB, start(False, seed=8), range(2)).weights
    assert not torch.allclose(other["head.weight"], expected["head.weight"])


def inference_leaves_the_split_as_it_is():
    mpu, tokens = make_mpu(data=2, model=2), tokens_for(0, 0, 0)
    model = replace(JOB, model=partial(Model, mpu.get_model_parallel_group())).new_model()
    engine = anyzero.init_inference(model, dtype="fp32", tensor_parallel={"mpu": mpu})
    with torch.no_grad():
        torch.testing.assert_close(engine(tokens), JOB.new_model()(tokens))


def clipping_without_an_engine_uses_the_whole_norm():
    mpu, tokens = make_mpu(data=2, model=2), tokens_for(0, 0, 0)
    split = replace(JOB, model=partial(Model, mpu.get_model_parallel_group())).new_model()
    plain = JOB.new_model()
    for model in (split, plain):
        for layer in model.layers:
            layer.gain.requires_grad_(False)  # only an engine would sum its gradient
        model(tokens).backward()
    expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    torch.testing.assert_close(clip_grad_norm_(split.parameters(), 0.1, mpu=mpu), expected)
    torch.testing.assert_close(split.head.weight.grad, plain.head.weight.grad)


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


def test_a_model_that_splits_itself(subtests, tmp_path):
    training = {
        "stage 1": partial(train, 1, {"data": 2, "model": 2}),
        "stage 2, data ranks consecutive": partial(train, 2, {"model": 2, "data": 2}),
        "stage 3, under zero.Init": partial(train, 3, {"data": 2, "model": 2}, under_init=True),
    }
    others = {f.__name__: f for f in (parts_that_do_not_say_how, sequence_groups, refusals)}
    others["dropout"] = partial(dropout_is_the_same_when_recomputed_or_resumed, tmp_path)
    others["inference"] = inference_leaves_the_split_as_it_is
    others["clipping"] = clipping_without_an_engine_uses_the_whole_norm

    def check(name, outcomes):
        if name in training:
            assert_matches(JOB, outcomes)

    run_scenarios(subtests, partial(run_on, "shm", 4), training | others, check)
