"""A user's objects and training job. A release saves them, and later code must go on with them.

Each archive has its own copy of this file, and the tests run that copy. So it uses only public
names, and a change here shows first in the next release's archive.
"""

import copy
import dataclasses
from functools import partial
from operator import attrgetter, methodcaller
from pathlib import Path

import torch
from torch import nn

import anyzero
from anyzero import comm, conformance, errors, lr_schedules, ops, utils, zero
from anyzero.ops.adagrad import DeepSpeedCPUAdagrad
from anyzero.ops.adam import DeepSpeedCPUAdam, FusedAdam
from anyzero.ops.lamb import FusedLamb
from anyzero.ops.lion import DeepSpeedCPULion, FusedLion

# The training job


def new_model():
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).cos().view(parameter.shape) / 2
    return model


def loss_of(model):
    """The same on every rank, so that any number of ranks trains alike."""
    return model(torch.arange(20.0).sin().view(4, 5)).square().mean()


def new_engine(stage, optimizer="AdamW", model=None):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": optimizer, "params": {"lr": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 6}},
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 4},
    }
    return anyzero.initialize(model=model or new_model(), config=config)[0]


def train(engine, steps):
    """The weights after that many more steps."""
    for _ in range(steps):
        engine.backward(loss_of(engine))
        engine.step()
    return {
        n: utils.safe_get_full_fp32_param(p).clone() for n, p in engine.module.named_parameters()
    }


# The objects to pickle, and what a user then does with each kind


def use_model(model):
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
    loss_of(model).backward()
    model.zero_grad()  # or the gradients below are twice as large
    loss_of(model).backward()
    return [parameter.grad for parameter in model.parameters()]


def use_parameter(parameter):
    marks = parameter.ds_numel, parameter.ds_tensor.numel(), parameter.partition_numel()
    return parameter.detach(), marks, parameter.ds_status is zero.ZeroParamStatus.AVAILABLE


def use_optimizer(optimizer):
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for parameter in parameters:
        parameter.grad = parameter.detach().sin()
    optimizer.step()
    return [parameter.detach() for parameter in parameters]


def use_schedule(schedule):
    schedule.step()
    return schedule.last_batch_iteration, [g["lr"] for g in schedule.optimizer.param_groups]


def use_init(context):
    with context:
        layer = nn.Linear(3, 2)
    return layer.weight.ds_numel


def use_block(block):
    with block:
        pass


def use_loader(loader):
    return [next(loader) for _ in range(3)]


def use_step(arguments):
    op, chunk, control, groups = arguments
    op(chunk, control, groups)
    return chunk.master, list(chunk.state)


def use_builder(builder):
    return builder.name, builder.is_compatible(), type(builder.load()).__name__


def use_error(error):
    return isinstance(error, getattr(errors, type(error).__name__)), str(error)


def use_record(record):
    return [str(getattr(record, field.name)) for field in dataclasses.fields(record)]


def _stepped(kind):
    optimizer = kind(new_model().parameters(), lr=0.1)
    use_optimizer(optimizer)
    return optimizer


def _step_arguments(op, group):
    state = [torch.ones(4) for _ in op.state_names]
    chunk = ops.Chunk(master=torch.ones(4), gradient=torch.arange(4.0), state=state)
    control = ops.StepControl(
        segments=ops.SegmentTable([(0, 3, 0)]),
        steps=torch.tensor([2], dtype=torch.int32),
        scale=torch.tensor(0.5),
        skip=torch.tensor(False),
    )
    return op, chunk, control, [group]


def _engines_objects():
    for stage, optimizer in enumerate(["AdamW", "Lamb", "Muon", "Lion"]):
        engine = new_engine(stage, optimizer)
        train(engine, 2)
        with zero.GatheredParameters(engine.module.parameters()):
            yield f"a model at stage {stage}", engine.module, use_model
            yield f"a copy of a model at stage {stage}", copy.deepcopy(engine.module), use_model
            yield f"the schedule of {optimizer}", engine.lr_scheduler, use_schedule
            yield f"the config's {optimizer}", engine.optimizer.optimizer, use_optimizer
            if stage == 3:
                yield "a parameter at stage 3", engine.module[0].weight, use_parameter
    yield "a footprint", engine.footprint(), attrgetter("model_state")
    yield "engine.optimizer", new_engine(1).optimizer, attrgetter("defaults")


def _plain_objects():
    optimizers = FusedAdam, FusedLamb, FusedLion
    for kind in (*optimizers, DeepSpeedCPUAdam, DeepSpeedCPUAdagrad, DeepSpeedCPULion):
        yield kind.__name__, _stepped(kind), use_optimizer
    for kind in (
        partial(lr_schedules.LRRangeTest, lr_range_test_step_size=2),
        partial(lr_schedules.OneCycle, cycle_min_lr=0.1, cycle_max_lr=1, cycle_first_step_size=3),
        partial(lr_schedules.WarmupCosineLR, total_num_steps=9, warmup_num_steps=2),
        partial(lr_schedules.WarmupDecayLR, total_num_steps=9, warmup_num_steps=2),
        partial(lr_schedules.WarmupLR, warmup_num_steps=9),
    ):
        yield kind.func.__name__, kind(_stepped(FusedAdam), last_batch_iteration=2), use_schedule
    for name in ("Adagrad", "Adam", "Lion", "Sgd"):
        builder, group = getattr(ops, f"{name}Builder")(), getattr(ops, f"{name}Group")(lr=0.1)
        yield f"{name}Op", _step_arguments(builder.load(), group), use_step
    yield "TorchFusedAdam", _step_arguments(ops.TorchFusedAdam(), ops.AdamGroup(0.1)), use_step
    for kind in (ops.AdamBuilder, ops.NormBuilder, ops.AsyncIOBuilder):
        yield kind.__name__, kind(), use_builder
    for kind in errors.AnyzeroError.__subclasses__():
        yield kind.__name__, kind("the cause"), use_error
    timing = conformance.Timing(1.0, "torch", 2.0, 8)
    result = conformance.Result("ops.adam", conformance.Status.FAILED, "off", timing=timing)
    yield "Results", conformance.Results("acme", 2, (result,)), str
    yield "Call", comm.Call(comm.Kind.ALL_REDUCE, None, reduction=comm.Reduction.MAX), use_record
    yield "CMakeBuild", ops.CMakeBuild(Path("sources"), Path("package")), use_record
    yield "Term", comm.Term(1, torch.ones(2)), tuple
    yield "DONE", comm.DONE, methodcaller("wait")
    yield "comms_logger", comm.comms_logger, attrgetter("enabled")
    yield "Init", zero.Init(), use_init
    yield "GatheredParameters", zero.GatheredParameters([]), use_block
    yield "RepeatingLoader", utils.RepeatingLoader([1, 2]), use_loader


def objects():
    """(label, object, how it is used). Pickle each before asking for the next."""
    yield from _plain_objects()
    yield from _engines_objects()
