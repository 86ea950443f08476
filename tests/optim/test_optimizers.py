"""Optimizers from the config and from the caller give torch's result, or are refused by name."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import optim

from anyzero import get_accelerator, zero
from anyzero.compat import optimizers as deepspeeds
from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.optim import classes
from anyzero.optim.kinds import thin_subclass
from anyzero.optim.rules.kernels import load_kernels
from tests.optim import oracles
from tests.optim.support import (
    RANKS,
    Exact,
    Small,
    assert_within_fp16_rounding,
    from_caller,
    from_config,
)
from tests.support.models import tokens_for
from tests.support.parity import (
    Recipe,
    adamw,
    assert_matches_reference,
    train_each,
    train_reference,
)
from tests.support.ranks import run_ranks
from tests.support.scenarios import run_scenarios
from tests.support.setups import STAGES, run_on

ADAM = {"lr": 0.01, "eps": 0.01, "weight_decay": 0.3}
# With round betas, integer gradients can cancel exactly, which leaves the sign to rounding.
LION = {"lr": 0.01, "betas": [0.8137, 0.9071], "weight_decay": 0.3}
LAMB = ADAM | {"max_coeff": 3.0, "min_coeff": 0.5}
ADAGRAD = {"lr_decay": 0.2, "initial_accumulator_value": 0.1, "weight_decay": 0.1}
MUON = {"muon_lr": 0.05, "adam_lr": 0.01, "eps": 1.0, "weight_decay": 0.1}


class Softsign(oracles.Formula):
    def direction(self, weights, state, **_):
        return weights.grad / (0.1 + weights.grad.abs())


class Normalised(oracles.Formula):
    def direction(self, weights, state, **_):
        return weights.grad / weights.grad.norm()


class GloballyNormalised(oracles.Formula):
    def direction(self, weights, state, params, **_):
        gradients = [other.grad for other in params if other.grad is not None]
        return weights.grad / sum(gradient.square().sum() for gradient in gradients).sqrt()


class EagerState(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        for weights in self.param_groups[0]["params"]:
            self.state[weights]["start"] = weights.detach().clone()

    def step(self):
        for weights in self.param_groups[0]["params"]:
            if weights.grad is not None:
                weights.grad += weights.detach() - self.state[weights]["start"]
        super().step()


class OwnList(optim.SGD):
    def __init__(self, parameters):
        self.weights = list(parameters)
        super().__init__(self.weights)

    def step(self):
        for weights in self.weights:
            if weights.grad is not None:
                weights -= weights.grad


def muon_oracle(model):
    hidden = [p for p in model.weights if p.dim() > 1]
    rest = [model.embed, *(p for p in model.weights if p.dim() <= 1)]
    groups = [{"params": hidden, "hidden": True, "lr": 0.05}, {"params": rest, "hidden": False}]
    return oracles.Muon(groups, lr=0.01, eps=1.0, weight_decay=0.1)


def muon(**params):
    return replace(from_config("Muon", MUON | params, model=Exact), optimizer=muon_oracle)


def with_state_already(model):
    optimizer = adamw(model)
    for parameter in model.parameters():
        moment = torch.linspace(0.01, 0.1, parameter.numel()).view_as(parameter)
        optimizer.state[parameter].update(
            step=torch.tensor(7.0), exp_avg=moment, exp_avg_sq=moment.clone()
        )
    return optimizer


def double_model():
    return Small().double()


# These run at every stage, everywhere. Each has a parameter that no rank uses, or awkward shapes.
RULES = {
    "adamw": from_caller(optim.AdamW, **ADAM),
    "sgd": from_caller(optim.SGD, lr=0.1, momentum=0.8, dampening=0.3, weight_decay=0.1),
    "adagrad": from_caller(optim.Adagrad, **ADAGRAD),
    "lion": from_config("Lion", LION, oracles.Lion, model=Exact),
    "lamb": from_config("Lamb", LAMB, oracles.Lamb),
    "muon": muon(),
    "rmsprop": from_caller(optim.RMSprop, eps=0.01, momentum=0.5, centered=True),
}
if hasattr(optim, "Muon"):
    matrices = partial(Exact, [(23, 9), (3, 5), (7, 30)])
    RULES["torch-muon"] = from_caller(optim.Muon, matrices, clipping=0, lr=0.05)

SETTINGS = {
    "config-adam-is-decoupled": from_config("Adam", ADAM, optim.AdamW),
    "config-adam-with-l2": from_config("adam", ADAM | {"adam_w_mode": False}, optim.Adam, ADAM),
    "config-adamw-has-no-decay-by-default": from_config(
        "AdamW", {"lr": 0.1, "eps": 1}, optim.AdamW, {"lr": 0.1, "eps": 1, "weight_decay": 0}
    ),
    "no-bias-correction": from_config(
        "Adam", ADAM | {"bias_correction": False}, oracles.UncorrectedAdam
    ),
    "config-sgd": from_config("SGD", {"lr": 0.1}, optim.SGD),
    "nesterov": from_caller(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "momentum-from-a-schedule": replace(
        from_caller(optim.SGD),
        scheduler=partial(optim.lr_scheduler.CyclicLR, base_lr=0.1, max_lr=0.2, step_size_up=2),
    ),
    "adam": from_caller(optim.Adam, **ADAM),
    "amsgrad": from_caller(optim.AdamW, amsgrad=True, **ADAM),
    "unfused-adagrad": from_caller(optim.Adagrad, maximize=True, **ADAGRAD),
    "muon-standard": muon(ns_method="standard"),
    "lamb-in-bf16": replace(RULES["lamb"], bf16=True),
    "unknown-but-element-wise": from_caller(Softsign, lr=0.01),
    "loaded-state": Recipe(Small, with_state_already),
    "fp64": Recipe(double_model, adamw),
}


def train_all(recipes, stages):
    return {name: train_each(recipe, stages) for name, recipe in recipes.items()}


def training_each(recipes, stages):
    return {name: partial(train_each, recipe, stages) for name, recipe in recipes.items()}


@pytest.mark.parametrize("setup", RANKS)
def test_each_rule_matches_the_reference_at_every_stage(setup, subtests):
    def check(name, results):
        recipe = RULES[name]
        if (setup, name) == ("sim", "muon"):  # on a device, it orthogonalises in fp16
            assert_within_fp16_rounding(recipe, results[0], len(results))
        else:
            assert_matches_reference(recipe, results)
        for key, start in recipe.new_model().named_parameters():
            assert all(torch.equal(run[0][key], start) == ("unused" in key) for run in results[0])

    launch = partial(run_on, setup, RANKS[setup])
    run_scenarios(subtests, launch, training_each(RULES, STAGES), check, timeout=300)


def test_each_setting_means_what_it_does_in_torch(subtests):
    def check(name, results):
        assert_matches_reference(SETTINGS[name], results)

    scenarios = training_each(SETTINGS, [0, 3])
    run_scenarios(subtests, partial(run_ranks, 2), scenarios, check, timeout=300)


@pytest.mark.parametrize(
    ("recipe", "oracle"),
    [
        (from_caller(classes.Lion, Exact, 0, **LION), RULES["lion"]),
        (from_caller(classes.Lamb, Small, 0, **LAMB), RULES["lamb"]),
        (
            from_caller(classes.Adam, Small, 0, bias_correction=False, **ADAM),
            SETTINGS["no-bias-correction"],
        ),
        (from_caller(classes.Adam, decoupled_weight_decay=False, **ADAM), SETTINGS["adam"]),
    ],
)
def test_the_classes_work_without_an_engine(recipe, oracle):
    torch.testing.assert_close(train_reference(recipe, 1)[0], train_reference(oracle, 1)[0])


class SometimesShallow(Small):
    def forward(self, tokens):
        self.depth = 1 if torch.equal(tokens, tokens_for(1, 0, 0)) else 2
        return super().forward(tokens)

    def body(self, x):
        return torch.nn.Sequential(*self.blocks[: self.depth])(x)


def test_a_parameter_that_sat_out_a_step_keeps_its_own_step_count():
    names = "adamw", "adagrad", "lamb"
    recipes = {name: replace(RULES[name], model=SometimesShallow, steps=4) for name in names}
    (results,) = run_ranks(1, train_all, recipes, [1, 3])
    for name, recipe in recipes.items():
        assert_matches_reference(recipe, [results[name]])


def test_optimizers_that_need_whole_tensors_get_them():
    recipes = {
        "normalised": from_caller(Normalised, lr=0.1),
        "globally normalised": from_caller(GloballyNormalised, lr=0.1),
        "adafactor": from_caller(optim.Adafactor),
        "eager": from_caller(EagerState),
    }
    results = run_ranks(2, train_all, recipes, [0, 3])
    for name, recipe in recipes.items():
        assert_matches_reference(recipe, [on_rank[name] for on_rank in results])


def built_sharded(model_class):
    with zero.Init():
        return model_class()


def test_an_optimizer_may_be_built_while_the_parameters_are_placeholders():
    recipes = {name: (RULES | SETTINGS)[name] for name in ("adagrad", "unfused-adagrad", "muon")}
    sharded = {n: replace(r, model=partial(built_sharded, r.model)) for n, r in recipes.items()}
    results = run_ranks(2, train_all, sharded, [3])
    for name, recipe in recipes.items():
        assert_matches_reference(recipe, [on_rank[name] for on_rank in results])


def fused_ops():
    class Strangers(classes.Lion):
        pass

    @thin_subclass
    class Ours(classes.Lion):
        pass

    kinds = optim.Adam, optim.AdamW, classes.Adam, optim.SGD, optim.Adagrad, Ours, Strangers
    steps = [load_kernels(get_accelerator(), kind(Small().parameters())).step for kind in kinds]
    return [step and step.rule for step in steps]


def test_known_classes_and_marked_subclasses_are_fused():
    assert run_ranks(1, fused_ops) == [["adam", "adam", "adam", "sgd", "adagrad", "lion", None]]


def refusals(recipes):
    messages = []
    for recipe in recipes:
        with pytest.raises(ConfigError) as caught:
            recipe.new_engine(1)
        messages.append(str(caught.value))
    return messages


def test_what_cannot_run_is_refused_by_name():
    cases = {
        "LBFGS cannot be stepped": from_caller(optim.LBFGS),
        "SparseAdam cannot be stepped": from_caller(optim.SparseAdam),
        "OwnList cannot be stepped": from_caller(OwnList),
        "'MuAdam', which anyzero has not built": from_config("MuAdam", {}),
        "optimizer.type is ''": from_config(None, {"lr": 1}),
        "'Adan', which is unknown": from_config("Adan", {}),
        "optimizer.params.lr is -1": from_config("Adam", {"lr": -1}),
        "optimizer.params.betas.1 is 1": from_config("Lion", {"betas": [0.9, 1]}),
        'optimizer.params.lr is "auto"': from_config("Adam", {"lr": "auto"}),
        "optimizer.params.amsgrad is True": from_config("Lamb", {"amsgrad": True}),
        "optimizer.params.ns_method is 'svd'": from_config("Muon", {"ns_method": "svd"}),
        "per_head_muon": from_config("Muon", {"per_head_muon": True}),
        "cannot be off with": from_config("Adam", {"bias_correction": False, "amsgrad": True}),
        "does not suit SGD": from_config("SGD", {"betas": [0, 0]}),
    }
    (messages,) = run_ranks(1, refusals, list(cases.values()))
    for expected, message in zip(cases, messages, strict=True):
        assert expected in message


def rate_of_null():
    with pytest.warns(AnyzeroWarning, match="optimizer.params.lr is null, so Adam uses its"):
        return from_config("Adam", {"lr": None}).new_engine(0).get_lr()


def test_a_rate_of_null_draws_a_warning():
    assert run_ranks(1, rate_of_null) == [[1e-3]]


@pytest.mark.parametrize(
    "name",
    "DeepSpeedCPUAdam FusedAdam DeepSpeedCPULion FusedLion DeepSpeedCPUAdagrad FusedLamb".split(),
)
def test_without_an_engine_the_state_is_fp32(name):
    kind, gradient = getattr(deepspeeds, name), torch.linspace(1e-5, 1e-4, 8).half()
    half, exact = (torch.ones(8, dtype=dtype) for dtype in (torch.float16, torch.float32))
    half.grad, exact.grad = gradient, gradient.float()  # its square is 0 in fp16
    first, second, reference = (kind([weights], lr=0.1) for weights in (half, half, exact))
    first.step()
    second.load_state_dict(first.state_dict())
    second.step()
    reference.step()
    reference.step()
    torch.testing.assert_close(second.state[half], reference.state[exact], rtol=1e-5, atol=0)
    torch.testing.assert_close(half, exact.half())
