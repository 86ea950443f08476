"""A step does not wait for the device, and no script can tell."""

import atexit
import copy
import ctypes
import gc
import logging
import math
import os
import pickle
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler

import anyzero
from anyzero.errors import CommunicationError, DamagedStateError
from anyzero.lr_schedules import WarmupLR
from tests.checkpoint.support import skip_syncs
from tests.checkpoint.test_interruptions import lines, press_ctrl_c
from tests.support import scripts
from tests.support.models import tokens_for
from tests.support.parity import Recipe, adamw, train_reference, weights_of
from tests.support.ranks import run_ranks
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import SETUPS, STAGES, run_on

BAD_STEP, STEPS = 2, 5


def warm_up(optimizer):
    return WarmupLR(optimizer, 0.001, 0.01, warmup_num_steps=10)


def ramp(step, *, steps):
    return min(1.0, math.sqrt((step + 1) / steps))


def in_sequence(optimizer):
    first = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)
    return lr_scheduler.SequentialLR(
        optimizer, [first, lr_scheduler.ExponentialLR(optimizer, 0.5)], [3]
    )


def counting(optimizer):
    factors = iter(range(1, 100))
    return lr_scheduler.LambdaLR(optimizer, lambda _: 1 / next(factors))


SCHEDULES = {
    "ours": warm_up,
    "a function": partial(lr_scheduler.LambdaLR, lr_lambda=partial(ramp, steps=10)),
    "nested": in_sequence,
    "with momentum": partial(lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=STEPS),
    "a function with state": counting,
}


def one_step(engine, step, is_bad=False):
    loss = engine(tokens_for(step, 0, engine.global_rank).to(engine.device))
    engine.backward(loss * (math.nan if is_bad and engine.global_rank else 1))
    engine.step()


def waits_for_its_own_work(engine, step):
    """A download reads as NaN, through its pointer, until the host has waited for it."""
    accelerator = anyzero.get_accelerator()
    tokens = tokens_for(step, 0, engine.global_rank).to(engine.device)
    canary = accelerator.pin_memory(torch.zeros(1))
    engine.backward(engine(tokens)), engine.step()  # which leaves an outcome to be settled
    canary.copy_(torch.ones(1, device=engine.device), non_blocking=True)
    engine.backward(engine(tokens)), engine.step()
    engine.optimizer.zero_grad(), engine.optimizer.optimizer.zero_grad(), engine.zero_grad()
    engine(tokens)
    has_waited = ctypes.c_float.from_address(canary.data_ptr()).value == 1
    accelerator.synchronize()
    return has_waited


def the_host_runs_ahead():
    cases = [(stage, "ours") for stage in STAGES] + [(2, name) for name in [*SCHEDULES][1:]]
    for stage, name in cases:
        engine = Recipe(optimizer=adamw, scheduler=SCHEDULES[name], bf16=True).new_engine(stage)
        one_step(engine, 0), one_step(engine, 1)
        assert engine.optimizer.state[first_parameter(engine)]["step"] == 2  # read, but not kept
        assert waits_for_its_own_work(engine, 2) == (name == "a function with state"), (stage, name)


def skipping_the_bad_step(step, micro_step, rank):
    return tokens_for(step + (step >= BAD_STEP), micro_step, rank)


def nan_with_nobody_looking(name):
    recipe = Recipe(optimizer=adamw, scheduler=SCHEDULES[name], clipping=0.3)
    engine = recipe.new_engine(2)
    for step in range(STEPS):
        one_step(engine, step, is_bad=step == BAD_STEP)
    assert (engine.global_steps, engine.skipped_steps) == (STEPS, 1)
    expected, _ = train_reference(replace(recipe, steps=STEPS - 1, batch=skipping_the_bad_step), 2)
    torch.testing.assert_close(weights_of(engine), expected, rtol=0, atol=1e-5)


def first_parameter(engine):
    return next(engine.module.parameters())


def kept_group(engine, optimizer, scheduler):
    group = optimizer.param_groups[0]
    return lambda: group["lr"]


def kept_groups(engine, optimizer, scheduler):
    groups = optimizer.param_groups
    return lambda: groups[0]["lr"]


def kept_count(engine, optimizer, scheduler):
    return optimizer.state[first_parameter(engine)]["step"].item


def kept_view_of_count(engine, optimizer, scheduler):
    return optimizer.state[first_parameter(engine)]["step"].detach().item


def hook_calls(engine, optimizer, scheduler):
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append(None))
    return calls.__len__


def wrapped_step_calls(engine, optimizer, scheduler):
    calls, step = [], optimizer.step
    optimizer.step = lambda: calls.append(step())
    return calls.__len__


def later(read):
    return lambda *objects: partial(read, *objects)


def rate_once_set(engine, optimizer, scheduler):
    scheduler.last_epoch += 1
    scheduler.step()
    return engine.get_lr()


READERS = {
    "global_steps": later(lambda e, o, s: e.global_steps),
    "global_samples": later(lambda e, o, s: e.global_samples),
    "skipped_steps": later(lambda e, o, s: e.skipped_steps),
    "was_step_applied": later(lambda e, o, s: e.was_step_applied()),
    "the norm": later(lambda e, o, s: math.isnan(e.get_global_grad_norm())),
    "overflow": later(lambda e, o, s: e.optimizer.overflow),
    "get_lr": later(lambda e, o, s: e.get_lr()),
    "our groups": later(lambda e, o, s: e.optimizer.param_groups[0]["lr"]),
    "the caller's groups": later(lambda e, o, s: o.param_groups[0]["lr"]),
    "the caller's state_dict": later(lambda e, o, s: o.state_dict()["param_groups"][0]["lr"]),
    "our state_dict": later(lambda e, o, s: e.optimizer.state_dict()["param_groups"][0]["lr"]),
    "get_last_lr": later(lambda e, o, s: s.get_last_lr()),
    "a kept method": lambda e, o, s: s.get_last_lr,
    "the scheduler's state": later(lambda e, o, s: s.state_dict()),
    "the scheduler's attributes": later(lambda e, o, s: sorted(vars(s))),
    "a copy": later(lambda e, o, s: (type(other := copy.copy(s)), other.last_epoch)),
    "a pickle": later(lambda e, o, s: pickle.loads(pickle.dumps(s)).last_epoch),
    "a write": later(rate_once_set),
    "the state": later(lambda e, o, s: int(o.state[first_parameter(e)]["step"])),
    **{
        f.__name__: f
        for f in (
            kept_group,
            kept_groups,
            kept_count,
            kept_view_of_count,
            hook_calls,
            wrapped_step_calls,
        )
    },
}


def readings(make_reader):
    model = scripts.mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    engine = scripts.start(model, 0, optimizer)
    engine.lr_scheduler, values = warm_up(optimizer), []
    for step in range(4):
        engine.backward(scripts.loss_of(engine, step) * (math.nan if step == BAD_STEP else 1))
        engine.step()
        if step == 0:
            read = make_reader(engine, optimizer, engine.lr_scheduler)
        values.append(read())
    return values


def every_reader():
    return {name: readings(reader) for name, reader in READERS.items()}


def test_every_way_to_read_the_outcome_gives_what_it_does_on_the_host():
    assert run_on("sim", 1, every_reader) == run_on("shm", 1, every_reader)


def a_save_counts_the_last_step(folder):
    recipe = Recipe(optimizer=adamw, scheduler=warm_up, bf16=True)
    engine, other = recipe.new_engine(1), recipe.new_engine(1)
    one_step(engine, 0)
    rates = engine.get_lr()
    one_step(engine, 1, is_bad=True)
    engine.save_checkpoint(folder, "last")
    one_step(other, 0), one_step(other, 1), one_step(other, 2)
    other.load_checkpoint(folder)
    assert (other.global_steps, other.skipped_steps, other.get_lr()) == (2, 1, rates)


def a_last_step_that_nobody_reads_is_still_reported():
    logging.getLogger("anyzero").addHandler(log := BufferingHandler(100))
    engine = Recipe(optimizer=adamw, scheduler=warm_up).new_engine(2)
    one_step(engine, 0, is_bad=True)
    assert log.buffer == []
    del engine
    gc.collect(), gc.collect()
    assert ["was infinite or NaN" in record.getMessage() for record in log.buffer] == [True]


def ranks_that_differ_raise_at_the_same_call():
    engine = scripts.start(model := scripts.mlp(), 0)
    before = scripts.weights(model)
    engine.backward(scripts.loss_of(engine, 0))
    if dist.get_rank() == 0:
        model[0].weight.grad.mul_(2)
    engine.step()
    assert dist.get_rank() or (engine.global_steps, engine.was_step_applied()) == (0, False)
    engine.backward(scripts.loss_of(engine, 1))
    with pytest.raises(CommunicationError, match="the last step was not applied"):
        engine.step()
    torch.testing.assert_close(scripts.weights(model), before, rtol=0, atol=0)
    engine.backward(scripts.loss_of(engine, 2))
    engine.step()
    assert engine.global_steps == 1


def test_steps_whose_outcome_is_read_late(subtests, tmp_path):
    scenarios = for_each(SCHEDULES, nan_with_nobody_looking) | {
        "running ahead": the_host_runs_ahead,
        "a save": partial(a_save_counts_the_last_step, tmp_path),
        "the last step": a_last_step_that_nobody_reads_is_still_reported,
        "ranks that differ": ranks_that_differ_raise_at_the_same_call,
    }
    run_scenarios(subtests, partial(run_on, "sim", 2), scenarios)


def end_after_a_bad_step():
    engine = scripts.start(scripts.mlp(), 1)
    engine.backward(scripts.loss_of(engine, 0) * math.nan)
    engine.step()
    logging.getLogger("anyzero").addHandler(log := BufferingHandler(100))
    log.flush = lambda: None  # logging's own exit handler would empty it
    atexit._run_exitfuncs()
    return [record.getMessage() for record in log.buffer]


def test_a_bad_last_step_is_reported_as_the_program_ends():
    ((message,),) = run_ranks(1, end_after_a_bad_step, env=SETUPS["sim"])
    assert "0.weight was infinite or NaN" in message


def skipped_steps_in_a_forked_worker():
    engine = scripts.start(scripts.mlp(), 1)
    engine.backward(scripts.loss_of(engine, 0) * math.nan)
    engine.step()
    if not (child := os.fork()):
        try:
            logging.getLogger("anyzero").addHandler(log := BufferingHandler(100))
            skipped = engine.skipped_steps
            assert not log.buffer, "The child asked the device, which a real one would refuse."
            os._exit(skipped)
        finally:
            os._exit(100)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_data_loaders_worker_can_read_the_counters():
    assert run_on("sim", 1, skipped_steps_in_a_forked_worker) == [1]


def ctrl_c_while_settling(folder):
    skip_syncs()
    model = scripts.mlp()
    engine = scripts.start(model, 1, optimizer := torch.optim.AdamW(model.parameters()))
    engine.lr_scheduler = warm_up(optimizer)
    engine.save_checkpoint(folder)
    rates, outcomes = engine.get_lr(), set()

    def skip_a_step():
        engine.load_checkpoint(folder)
        engine.backward(scripts.loss_of(engine, 0) * math.nan)
        engine.step()

    skip_a_step()
    with lines() as runs:
        engine.was_step_applied()
    for line in runs:
        skip_a_step()
        with pytest.raises(KeyboardInterrupt), lines((line, 1), press_ctrl_c):
            engine.was_step_applied()
        try:
            engine.save_checkpoint(folder / "after", "tag")
        except DamagedStateError:
            outcomes.add("refused")
        else:
            outcomes.add("saved")
            assert (engine.global_steps, engine.skipped_steps, engine.get_lr()) == (1, 1, rates)
    assert outcomes == {"refused", "saved"}


def test_ctrl_c_at_any_line_of_settling_leaves_the_step_whole_or_the_state_damaged(tmp_path):
    run_on("sim", 1, ctrl_c_while_settling, tmp_path)
