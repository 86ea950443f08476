"""Ctrl-C or a handler that saves, at any line: a checkpoint is of a whole number of steps."""

import gc
import signal
import sys
import threading
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.errors import CheckpointError, DamagedStateError
from tests.checkpoint.faults import file_calls
from tests.checkpoint.support import (
    SAMPLE_OR_ALL,
    assert_identical,
    sample,
    skip_syncs,
    tiny_backward,
    tiny_engine,
    tiny_state,
)
from tests.support import scripts
from tests.support.ranks import run_alone, run_ranks
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

WATCHED = (str(Path(anyzero.__file__).parent), str(Path(torch.optim.__file__).parent))


@contextmanager
def lines(at=None, action=None):
    """Counts the runs of each line. `action` is called before `at`: a line, and which run of it."""
    runs = Counter()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(WATCHED):
            return None
        if event == "line":
            runs[line := (frame.f_code.co_filename, frame.f_lineno)] += 1
            if (line, runs[line]) == at:
                action()
        return trace

    sys.settrace(trace)
    try:
        yield runs
    finally:
        sys.settrace(None)


def moments(runs, is_whole):
    """The first and last run of each line. A sample has all of the engine's own."""
    every = sorted({(line, run) for line, count in runs.items() for run in (1, count)})
    own = [moment for moment in every if moment[0][0].endswith("engine.py")]
    return sorted({*own, *sample(every, 15, is_whole)})


def press_ctrl_c():
    raise KeyboardInterrupt


class Run:
    """An engine that goes from step 1 to step 2 again and again, and what each step should hold."""

    def __init__(self, folder, stage, background=False):
        skip_syncs()
        warnings.simplefilter("ignore")
        self.folder, self.loader = folder, tiny_engine(0)
        self.expected = {steps: tiny_state(tiny_engine(steps, stage)) for steps in (1, 2)}
        self.engine = tiny_engine(1, stage, checkpoint={"background": background})
        self.engine.save_checkpoint(folder, "start")
        self.outcomes = set()

    def rewind(self):
        self.engine.load_checkpoint(self.folder, "start")
        tiny_backward(self.engine)

    def steps_in(self, tag):
        self.loader.load_checkpoint(self.folder, tag)
        assert_identical(tiny_state(self.loader), self.expected[self.loader.global_steps])
        return self.loader.global_steps

    def try_to_save(self, refusal, tag="rescued"):
        try:
            self.engine.save_checkpoint(self.folder, tag)
        except refusal:
            self.outcomes.add("refused")
        else:
            self.outcomes.add(self.steps_in(tag))


@contextmanager
def naming(moment):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"after an interruption at {moment}") from error


def ctrl_c_in_step(folder, stage, is_whole):
    run = Run(folder, stage)
    for _ in range(3):  # the first steps do more
        run.rewind()
        with lines() as runs:
            run.engine.step()
    for moment in moments(runs, is_whole):
        with naming(moment):
            run.rewind()
            try:
                with lines(moment, press_ctrl_c):
                    run.engine.step()
            except KeyboardInterrupt:
                run.try_to_save(DamagedStateError)
            run.rewind()
            run.engine.step()
            assert_identical(tiny_state(run.engine), run.expected[2])
    assert run.outcomes == {1, 2, "refused"}


def handler_in_training(folder, stage, is_whole):
    """The handler's save does no harm, whether or not it is refused."""
    run = Run(folder, stage)

    def train():
        tiny_backward(run.engine)
        run.engine.step()

    for _ in range(3):
        run.engine.load_checkpoint(folder, "start")
        with lines() as runs:
            train()
    saved = []

    def save():
        with suppress(CheckpointError):
            saved.append(run.engine.save_checkpoint(folder, "rescued"))

    for moment in moments(runs, is_whole):
        with naming(moment):
            run.engine.load_checkpoint(folder, "start")
            with lines(moment, save):
                train()
            assert_identical(tiny_state(run.engine), run.expected[2])
            run.outcomes.add(run.steps_in("rescued") if saved and saved.pop() else "refused")
    assert "refused" in run.outcomes
    assert stage == 3 or 1 in run.outcomes


def interrupted_save(folder, background, by_handler, is_whole):
    """Step 2 is being saved over step 1."""
    run, older = Run(folder, 3, background), tiny_engine(1)
    run.rewind()
    run.engine.step()

    def save():
        run.engine.save_checkpoint(folder, "over")
        run.engine.wait_for_checkpoint()

    def save_again():
        with suppress(CheckpointError):
            save()

    older.save_checkpoint(folder, "over")
    with lines() as runs:
        save()
    for moment in moments(runs, is_whole):
        with naming(moment):
            older.save_checkpoint(folder, "over")
            try:
                with lines(moment, save_again if by_handler else press_ctrl_c):
                    save()
            except KeyboardInterrupt:
                run.outcomes.add(run.steps_in("over"))
                save()
            assert run.steps_in("over") == 2
            assert torch.is_grad_enabled()
    gc.collect()
    save()
    assert len(list((folder / "over").iterdir())) == 3
    assert by_handler or 1 in run.outcomes


@SAMPLE_OR_ALL
def test_an_interruption_at_each_line(subtests, tmp_path, is_whole):
    cases = [(ctrl_c_in_step, 1), (ctrl_c_in_step, 3), (handler_in_training, 1)]
    cases += [(handler_in_training, 3), (interrupted_save, False, False)]
    cases += [(interrupted_save, True, False), (interrupted_save, False, True)]
    scenarios = {
        f"{function.__name__}{arguments}": partial(
            function, tmp_path / str(i), *arguments, is_whole
        )
        for i, (function, *arguments) in enumerate(cases)
    }
    run_scenarios(subtests, partial(run_ranks, 1), scenarios, timeout=3000 if is_whole else 600)


def raise_an_ordinary_error(*_):
    raise TimeoutError


def errors_in_the_scheduler(folder):
    engine = tiny_engine(1)
    engine.save_checkpoint(folder, "start")
    signal.signal(signal.SIGUSR1, raise_an_ordinary_error)
    step, rank = engine.lr_scheduler.step, dist.get_rank()

    engine.lr_scheduler.step = partial(signal.raise_signal, signal.SIGUSR1) if rank else step
    tiny_backward(engine)
    with suppress(TimeoutError):
        engine.step()
    with pytest.raises(DamagedStateError, match="A step was cut short"):
        engine.save_checkpoint(folder, "torn")
    assert not (folder / "torn").exists()

    del engine.lr_scheduler.step
    engine.load_checkpoint(folder, "start")
    tiny_backward(engine)
    with pytest.raises(TypeError, match="unknown"):
        engine.step({"unknown": 1})
    assert engine.save_checkpoint(folder)


def test_a_signal_on_one_rank_stops_every_ranks_save_but_a_schedulers_own_error_does_not(tmp_path):
    run_ranks(2, errors_in_the_scheduler, tmp_path)


def ctrl_c_in_a_wait(folder):
    engine, go_on = tiny_engine(1, checkpoint={"background": True}), threading.Event()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with file_calls(0, go_on.wait):
        engine.save_checkpoint(folder, "first")
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            engine.wait_for_checkpoint()
        expected = tiny_state(engine)
        tiny_backward(engine)
        engine.step()
        threading.Timer(0.3, go_on.set).start()
        engine.save_checkpoint(folder, "second")
        assert go_on.is_set()
        engine.load_checkpoint(folder, "first")
    assert_identical(tiny_state(engine), expected)


def test_the_save_after_an_interrupted_wait_still_waits_for_the_one_in_the_background(tmp_path):
    run_alone(ctrl_c_in_a_wait, tmp_path)


def saving_in_forward(stage, folder):
    """As a Lightning module may, whose training step runs inside the engine's forward."""
    engine = scripts.start(model := scripts.mlp(), stage)
    if stage is not None:
        model[2].register_forward_hook(lambda *_: engine.save_checkpoint(folder) and None)
    for step in range(3):
        before = scripts.weights(model)
        engine.backward(scripts.loss_of(engine, step))
        engine.step()
    after = scripts.weights(model)
    if stage is not None:
        engine.load_checkpoint(folder)
        torch.testing.assert_close(scripts.weights(model), before, rtol=0, atol=0)
    return after


@pytest.mark.parametrize("setup", ["shm", "gloo"])
def test_a_model_may_save_in_its_own_forward_at_stage_three(setup, tmp_path):
    run_on(setup, 2, scripts.assert_as_plain, saving_in_forward, 3, tmp_path)
