"""Optimizers from the config and from the caller give torch's result, or are refused by name."""

from functools import partial

import pytest
import torch
from torch import optim

from anyzero.errors import ConfigError
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe, adamw, assert_matches_reference, train_each
from tests.support.ranks import run_ranks

ADAM = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.3}


def build(optimizer_class, settings, model):
    return optimizer_class(model.parameters(), **settings)


def from_caller(optimizer_class, **settings):
    return Recipe(optimizer=partial(build, optimizer_class, settings), clipping=0.5)


def from_config(name, params, optimizer_class, settings):
    return Recipe(
        optimizer=partial(build, optimizer_class, settings),
        extra_config={"optimizer": {"type": name, "params": params}},
    )


class Softsign(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * self.direction(parameter.grad)

    def direction(self, gradient):
        return gradient / (0.1 + gradient.abs())


class Normalised(Softsign):
    def direction(self, gradient):
        return gradient / gradient.norm()


def with_state_already(model):
    optimizer = adamw(model)
    for parameter in model.parameters():
        moment = torch.linspace(0.01, 0.1, parameter.numel()).view_as(parameter)
        optimizer.state[parameter].update(
            step=torch.tensor(7.0), exp_avg=moment, exp_avg_sq=moment.clone()
        )
    return optimizer


def double_model():
    return LanguageModel().double()


class SometimesShallow(LanguageModel):
    def forward(self, tokens):
        self.depth = 2 if torch.equal(tokens, tokens_for(1, 0, 0)) else 6
        return super().forward(tokens)

    def body(self, x):
        return torch.nn.Sequential(*self.blocks[: self.depth])(x)


RECIPES = {
    "config-adam-is-decoupled": from_config("Adam", ADAM, optim.AdamW, ADAM),
    "config-adam-with-l2": from_config("adam", ADAM | {"adam_w_mode": False}, optim.Adam, ADAM),
    "config-adamw-has-no-decay-by-default": from_config(
        "AdamW", {"lr": 0.1, "eps": 1}, optim.AdamW, {"lr": 0.1, "eps": 1, "weight_decay": 0}
    ),
    "config-sgd": from_config("SGD", {"lr": 0.1}, optim.SGD, {"lr": 0.1}),
    "adam": from_caller(optim.Adam, **ADAM),
    "amsgrad": from_caller(optim.AdamW, amsgrad=True, **ADAM),
    "adagrad": from_caller(optim.Adagrad, initial_accumulator_value=0.1),
    "rmsprop": from_caller(optim.RMSprop, eps=0.01, momentum=0.5, centered=True),
    "unknown-but-element-wise": from_caller(Softsign, lr=0.01),
    "loaded-state": Recipe(optimizer=with_state_already),
    "fp64": Recipe(model=double_model, optimizer=adamw),
    "scheduled": Recipe(
        optimizer=adamw, scheduler=partial(optim.lr_scheduler.ExponentialLR, gamma=0.5)
    ),
}


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_it_matches_torch(recipe):
    assert_matches_reference(recipe, run_ranks(2, train_each, recipe, [0, 3]))


def test_a_parameter_that_sat_out_a_step_keeps_its_own_step_count():
    recipe = Recipe(model=SometimesShallow, optimizer=adamw, steps=4)
    assert_matches_reference(recipe, run_ranks(1, train_each, recipe, [1, 3]))


def test_stage_0_runs_an_optimizer_that_needs_whole_tensors():
    recipe = from_caller(Normalised, lr=0.1)
    assert_matches_reference(recipe, run_ranks(2, train_each, recipe, [0]))


def refusals(recipes):
    messages = []
    for recipe in recipes:
        with pytest.raises(ConfigError) as caught:
            recipe.new_engine(1)
        messages.append(str(caught.value))
    return messages


def test_what_cannot_run_on_shards_is_refused_by_name():
    cases = {
        "Normalised cannot step on flat shards": from_caller(Normalised, lr=0.0),
        "Adafactor cannot step on flat shards": from_caller(optim.Adafactor),
        "LBFGS cannot step on flat shards": from_caller(optim.LBFGS),
        "'Lamb', which anyzero has not built": from_config("Lamb", {}, None, None),
        "optimizer.type is ''": from_config(None, {"lr": 1}, None, None),
        "'Adan', which is unknown": from_config("Adan", {}, None, None),
        "optimizer.params.lr is -1": from_config("Adam", {"lr": -1}, None, None),
        "optimizer.params.betas.1 is 1": from_config("Adam", {"betas": [0.9, 1]}, None, None),
        'optimizer.params.lr is "auto"': from_config("Adam", {"lr": "auto"}, None, None),
        "does not suit SGD": from_config("SGD", {"betas": [0, 0]}, None, None),
    }
    (messages,) = run_ranks(1, refusals, list(cases.values()))
    for expected, message in zip(cases, messages, strict=True):
        assert expected in message
