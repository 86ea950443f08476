"""A slow rank, an interruption or an error that is caught does no lasting harm."""

import signal
import time

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.errors import CommunicationError, ConfigError, DamagedStateError
from anyzero.zero.params.flat import Flat
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, adamw, assert_matches_reference, run_steps, weights_of
from tests.support.setups import STAGES, run_on


def train_beside_a_stalling_rank():
    engine, scratch = Recipe().new_engine(2), []
    blocks = engine.module.blocks
    if dist.get_rank() == 1:
        blocks[4].up.weight.register_hook(lambda _: time.sleep(1.5))
    blocks[0].norm.weight.register_hook(lambda _: scratch.append(engine.footprint().scratch))
    run_steps(engine, [0])
    return scratch[0] / engine.footprint().weights


def test_a_slow_rank_does_not_make_the_others_hold_whole_gradients():
    assert max(run_on("gloo", 2, train_beside_a_stalling_rank)) < 0.3


def interrupt_a_wait(folder):
    engine = Recipe().new_engine(3)
    if dist.get_rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            engine.save_checkpoint(folder)
    dist.barrier()
    norms = run_steps(engine, range(3))
    return [(weights_of(engine), norms)]


def test_ctrl_c_in_a_wait_leaves_the_ranks_in_step(tmp_path):
    assert_matches_reference(Recipe(), run_on("shm", 2, interrupt_a_wait, tmp_path))


def give_up(*_):
    raise ValueError("a bad hook")


def fail_in_a_step(folder):
    engine = Recipe().new_engine(1)
    norms = run_steps(engine, [0])
    engine.save_checkpoint(folder)
    is_guilty = dist.get_rank() == 1
    hook = engine.optimizer.optimizer.register_step_pre_hook(
        give_up if is_guilty else lambda *_: None
    )
    with hook, pytest.raises(ValueError if is_guilty else CommunicationError, match="a bad hook"):
        run_steps(engine, [1])
    dist.barrier()
    with pytest.raises(DamagedStateError, match="A step was cut short"):
        engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    norms += run_steps(engine, [1, 2])
    return [(weights_of(engine), norms)]


def test_a_step_that_is_cut_short_is_named_and_cannot_be_saved(tmp_path):
    assert_matches_reference(Recipe(), run_on("gloo", 2, fail_in_a_step, tmp_path))


def discard_gradients():
    for stage in STAGES:
        engine = Recipe().new_engine(stage)
        before, model = weights_of(engine), engine.module
        engine.backward(engine(tokens_for(0, 0, dist.get_rank())))
        if dist.get_rank() == 1:
            engine.zero_grad()
        with pytest.raises(CommunicationError, match="call zero_grad at the same points"):
            engine.step()
        torch.testing.assert_close(weights_of(engine), before, rtol=0, atol=0)

        plain = Recipe().new_model()
        for batch in range(2):
            engine.backward(engine(tokens_for(0, batch, 0)))
            plain(tokens_for(0, batch, 0)).backward()
            for each in (model, plain):
                each.blocks[2 + batch].up.zero_grad()
        gradients = [anyzero.utils.safe_get_full_grad(p) for p in model.parameters()]
        torch.testing.assert_close(gradients, [p.grad for p in plain.parameters()])


def test_zero_grad_works_on_a_part_of_the_model_but_not_on_a_part_of_the_ranks():
    run_on("shm", 2, discard_gradients)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def start_again():
    recipe = Recipe(optimizer=adamw)
    engine = recipe.new_engine(3)
    model, norms = engine.module, run_steps(engine, [0])
    for spent in (engine.optimizer, engine.optimizer.optimizer):
        with pytest.raises(ConfigError, match="belongs to another engine"):
            anyzero.initialize(model=model, optimizer=spent, config=recipe.config(3))

    summon = Flat.summon
    Flat.summon = lambda flat, position: (run_out_of_memory if position else summon)(flat, position)
    with pytest.raises(torch.OutOfMemoryError), anyzero.zero.GatheredParameters(model.parameters()):
        pass
    Flat.summon = summon
    norms += run_steps(engine, [1, 2])
    return [(weights_of(engine), norms)]


def test_a_refused_initialize_or_a_failed_gather_leaves_the_engine_working():
    assert_matches_reference(Recipe(optimizer=adamw), run_on("shm", 2, start_again))


def initialize_an_inference_model():
    with torch.inference_mode():
        model = LanguageModel()
    with pytest.raises(ConfigError, match=r"embed\.weight was made under inference_mode"):
        anyzero.initialize(model=model, config=Recipe().config(3))


def test_a_model_made_under_inference_mode_is_refused_by_name():
    run_on("shm", 1, initialize_an_inference_model)
