"""`activation_checkpointing.recompute_blocks` changes the memory, and never the result."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import anyzero
from anyzero.errors import ConfigError
from tests.parallel.support import Job, run_jobs
from tests.support.models import Block, LanguageModel
from tests.support.parity import Recipe, assert_matches_reference, train_each
from tests.support.ranks import run_alone
from tests.support.setups import STAGES, run_on

ON = {"activation_checkpointing": {"recompute_blocks": True}}


@pytest.mark.parametrize("setup", ["shm", pytest.param("sim", marks=pytest.mark.sweep)])
def test_each_stage_trains_as_one_process_does(setup):
    section = {"recompute_blocks": True, "cpu_checkpointing": True}
    recipe = Recipe(accumulation=2, steps=2, extra_config={"activation_checkpointing": section})
    assert_matches_reference(recipe, run_on(setup, 2, train_each, recipe, STAGES))


class StatefulBlock(Block):
    """It draws random numbers, and has buffers that change in each of three ways."""

    def __init__(self, width):
        super().__init__(width)
        self.batch_norm, self.dropout = nn.BatchNorm1d(7), nn.Dropout(0.3)
        self.down = nn.utils.parametrizations.spectral_norm(self.down)
        self.register_buffer("scale", torch.ones(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        output = super().forward(self.dropout(self.batch_norm(x)) * self.scale)
        self.scale = 0.5 * self.scale + x.detach().std()
        return output


def _with_and_without(stage):
    results = []
    for extra in ({}, ON):
        recipe = Recipe(partial(LanguageModel, depth=2, block=StatefulBlock), extra_config=extra)
        engine = recipe.new_engine(stage)
        for step in range(2):
            engine.backward(engine(recipe.batch(step, 0, 0)))
            engine.step()
        with anyzero.zero.GatheredParameters(list(engine.parameters())):
            results.append((copy.deepcopy(engine.module.state_dict()), engine.blocks[0].calls))
    return results


def test_buffers_and_dropout_are_as_without_it():
    (expected, plain_calls), (state, calls) = run_on("shm", 2, _with_and_without, 3)[0]
    assert (plain_calls, calls) == (2, 4)
    torch.testing.assert_close(state, expected, rtol=0, atol=1e-6)


def _refusal():
    with pytest.raises(ConfigError, match="no ModuleList or Sequential of blocks"):
        anyzero.initialize(model=nn.Linear(2, 2), config={"train_batch_size": 1, **ON})


def test_a_model_without_blocks_is_refused():
    run_alone(_refusal)


def _train_batch(engine, batches):
    return engine.train_batch(iter(batches))


def _loss(model, tokens):
    return model(tokens)


def _loss_if_recomputed(model, tokens):
    assert not isinstance(model, anyzero.Engine) or model.model.layers[0].gradient_checkpointing
    return model(input_ids=tokens, labels=tokens).loss


def _tokens(step, micro_step, rank):
    return Recipe().batch(step, micro_step, rank)


@pytest.mark.sweep
def test_split_models_and_transformers(subtests):
    llama = Job(config=ON, stage=3, loss=_loss_if_recomputed)
    pipeline = ON | {"pipeline": {"split": True, "stages": 2}}
    jobs = {
        "transformers": llama,
        "tp": replace(llama, config=ON | {"tensor_parallel": {"autotp_size": 2}}),
        "sp": replace(llama, config=ON | {"sequence_parallel_size": 2}),
        "pp": Job(
            LanguageModel,
            pipeline,
            accumulation=2,
            batch=_tokens,
            loss=_loss,
            run_step=_train_batch,
        ),
    }
    run_jobs(subtests, "shm", 2, jobs)
