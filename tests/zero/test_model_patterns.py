"""Awkward models train to the reference's weights, and not by staying gathered."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import anyzero
from tests.support import awkward
from tests.support.gathered import Gauge, assert_right, plainly, train_gauged
from tests.support.models import Block, LanguageModel, tokens_for
from tests.support.parity import Recipe, adamw, run_steps, weights_of
from tests.support.scenarios import for_each, run_scenarios
from tests.support.setups import SETUPS, STAGES, run_on

MODELS = {
    "reentrant": partial(awkward.Checkpointed, reentrant=True),
    "non-reentrant and frozen": partial(awkward.Checkpointed, reentrant=False, frozen=True),
    "non-reentrant pairs": awkward.FrozenNormsInPairs,
    "frozen": awkward.PartlyFrozen,
    "bf16 with fp32 adapters": partial(LanguageModel, block=awkward.AdaptedBlock),
    "integer weights": partial(LanguageModel, block=awkward.QuantisedBlock),
    "sparse gradients": partial(awkward.Lookups, sparse=True),
    "unused and empty": awkward.UnusedParameters,
    "read from outside": awkward.ReadsFromOutside,
    "attention": partial(LanguageModel, block=awkward.Attention),
    "unusual outputs": awkward.UnusualOutputs,
    "held and parametrised": awkward.HeldParameters,
    "gradient penalty": awkward.GradientPenalty,
}
ONLY_AWKWARD_AT_STAGE_3 = {
    "outputs in closures": awkward.OutputsInClosures,
    "stashed loss": awkward.StashedLoss,
    "loss in a global": awkward.LossInAGlobal,
    "hooked features": awkward.HookedFeatures,
    "leaked features": awkward.LeakedFeatures,
    "custom function": awkward.CustomFunction,
    "views and in place": awkward.ViewsAndInPlace,
}
RECIPES = {
    name: Recipe(model=model, optimizer=adamw, clipping=0.5, steps=2)
    for name, model in (MODELS | ONLY_AWKWARD_AT_STAGE_3).items()
}
UNBOUNDED = {"gradient penalty"}  # a second-order graph has no hooks


def reference_for(recipe):
    is_sparse = recipe.model is MODELS["sparse gradients"]  # torch cannot clip those
    return replace(recipe, model=partial(awkward.Lookups, sparse=False)) if is_sparse else recipe


def train_pattern(name):
    recipe = RECIPES[name]
    return [train_gauged(recipe.new_engine(s), recipe) for s in STAGES if name in MODELS or s == 3]


def check_pattern(recipes, name, runs):
    assert_right(name, reference_for(recipes[name]), runs, bounded=name not in UNBOUNDED)


@pytest.mark.parametrize("setup", SETUPS)
def test_they_match_the_reference(setup, subtests):
    scenarios, check = for_each(RECIPES, train_pattern), partial(check_pattern, RECIPES)
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check, timeout=600)


PLAIN = {name: replace(recipe, accumulation=2) for name, recipe in RECIPES.items()}


def train_pattern_plainly(name):
    return [
        train_gauged(PLAIN[name].new_engine(stage), PLAIN[name], plainly)
        for stage in (STAGES if name == "reentrant" else [3])
    ]


@pytest.mark.parametrize("setup", ["gloo", "sim"])
def test_they_match_it_after_a_plain_backward(setup, subtests):
    scenarios, check = for_each(PLAIN, train_pattern_plainly), partial(check_pattern, PLAIN)
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios, check, timeout=600)


TWICE = Recipe(model=awkward.TwiceUnderAutocast, steps=1)


def train_twice_under_autocast():
    return [train_gauged(TWICE.new_engine(3), TWICE)]


def test_a_second_forward_under_one_autocast_does_not_reuse_a_released_cast():
    assert_right("autocast", TWICE, run_on("shm", 2, train_twice_under_autocast))


def start(model, stage=3):
    """Every rank has the same batches here, so a copy of the model is the reference."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return anyzero.initialize(model=model, optimizer=optimizer, config=Recipe().config(stage))[0]


def pair(kind=LanguageModel, stage=3, prepare=lambda model: None):
    torch.manual_seed(0)
    model = kind()
    reference = copy.deepcopy(model)
    prepare(model)
    return start(model, stage), reference


def batch(engine, step=0):
    return tokens_for(step, 0, 0).to(engine.device)


def step_both(engine, reference, step=0):
    engine.backward(engine(batch(engine, step)))
    engine.step()
    reference(tokens_for(step, 0, 0)).backward()
    step_reference(reference)


def step_reference(reference):
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    reference.zero_grad()


def assert_same_weights(engine, reference):
    torch.testing.assert_close(weights_of(engine), dict(reference.named_parameters()))


def add_hooks(model, seen):
    def look(name, weight, *_):
        seen.append((name, weight.shape, weight.detach().sum().item()))

    for module in (model.blocks[1], model.blocks[3].up, model.head):
        weight = list(module.parameters())[-2]
        module.register_forward_pre_hook(partial(look, "before", weight), prepend=True)
        module.register_forward_hook(partial(look, "after", weight))
        module.register_full_backward_pre_hook(partial(look, "before backward", weight))
        module.register_full_backward_hook(partial(look, "after backward", weight))
        weight.register_hook(partial(look, "gradient", weight))
        weight.register_hook(lambda gradient: 2 * gradient)


def hooks_see_whole_weights():
    for is_early in (True, False):
        seen, expected = [], []
        hook = partial(add_hooks, seen=seen)
        engine, reference = pair(prepare=hook) if is_early else pair()
        if not is_early:
            hook(engine.module)
        add_hooks(reference, expected)
        step_both(engine, reference)
        assert [entry[:2] for entry in seen] == [entry[:2] for entry in expected]
        assert [entry[2] for entry in seen] == pytest.approx([entry[2] for entry in expected], 1e-4)
        assert_same_weights(engine, reference)


def a_hook_may_keep_a_view():
    engine, reference = pair()
    views = {}

    def keep_view(module, *_):
        if module in (engine.blocks[0].up, engine.blocks[1].up, engine.blocks[2].up):
            views[module] = module.weight.detach()[1:]

    with (
        engine.blocks[0].up.register_forward_pre_hook(keep_view),
        engine.blocks[1].up.register_forward_hook(keep_view),
    ):
        loss = engine(batch(engine))
    with nn.modules.module.register_module_forward_hook(keep_view):
        loss = loss + engine(batch(engine))
    for view, block in zip(views.values(), reference.blocks[:3], strict=True):
        assert view.untyped_storage().nbytes()
        torch.testing.assert_close(view.cpu(), block.up.weight[1:])
    engine.backward(loss / 2)
    engine.step()
    reference(tokens_for(0, 0, 0)).backward()
    step_reference(reference)
    assert_same_weights(engine, reference)


class ClampingBlock(Block):
    def forward(self, x):
        self.constrain()
        return super().forward(x)

    def constrain(self):
        self.up.weight.data.clamp_(-0.1, 0.1)


def clamp_in_a_hook(model):
    def clamp(module, inputs):
        module.weight.data.clamp_(-0.2, 0.2)

    model.head.register_forward_pre_hook(clamp)


def writes_through_data_take_effect():
    engine, reference = pair(partial(LanguageModel, block=ClampingBlock))
    for step in range(2):
        step_both(engine, reference, step)
    assert_same_weights(engine, reference)
    engine, reference = pair(partial(awkward.Lookups, sparse=False), prepare=clamp_in_a_hook)
    clamp_in_a_hook(reference)
    step_both(engine, reference)
    assert_same_weights(engine, reference)


def a_loss_may_use_only_what_a_hook_saw():
    for backward in ("engine", "plain"):
        engine, reference = pair()
        losses = []
        for model in (engine, reference):
            with model.blocks[3].up.register_forward_hook(
                lambda module, inputs, output, losses=losses: losses.append(output)
            ):
                model(tokens_for(0, 0, 0).to(getattr(model, "device", "cpu")))
        ours, theirs = (features.square().mean() for features in losses)
        engine.backward(ours) if backward == "engine" else ours.backward()
        engine.step()
        theirs.backward()
        step_reference(reference)
        assert_same_weights(engine, reference)


def interruptions_leave_it_sane():
    def interrupt(*_):
        raise failure

    def interrupt_backward(module, inputs, output):
        output.register_hook(interrupt)

    engine, reference = pair()
    gauge, layer = Gauge(engine), engine.blocks[2].up
    for failure in (KeyboardInterrupt, ZeroDivisionError):
        with layer.register_forward_pre_hook(interrupt), pytest.raises(failure):
            engine(batch(engine))
        assert gauge.now == 0
        assert layer.weight.numel() == 0
        for backward in (engine.backward, torch.Tensor.backward):
            with layer.register_forward_hook(interrupt_backward), pytest.raises(failure):
                backward(engine(batch(engine)))
            engine.zero_grad()
            with torch.no_grad():
                engine(batch(engine))
            assert gauge.now == 0
        step_both(engine, reference)
    assert_same_weights(engine, reference)
    assert gauge.peak <= gauge.bound


def parameters_may_be_frozen_later():
    for stage in STAGES:
        engine, reference = pair(stage=stage)
        for step, trains in enumerate([True, False, True]):
            for model in (engine, reference):
                model.blocks[1].requires_grad_(trains)
                model.blocks[4].up.weight.requires_grad = trains
            step_both(engine, reference, step)
        assert_same_weights(engine, reference)


def a_loss_may_need_no_gradient():
    for stage in STAGES:
        engine, reference = pair(stage=stage)
        engine.backward(engine(batch(engine)).detach())
        engine.step()
        assert engine.global_steps == 0
        step_both(engine, reference)
        assert_same_weights(engine, reference)


def a_copy_of_the_model_has_its_own_weights():
    engine, reference = pair()
    with anyzero.zero.GatheredParameters(engine.parameters()):
        twin = copy.deepcopy(engine.module)
    run_steps(engine, [0])
    with torch.no_grad():
        torch.testing.assert_close(twin(batch(engine)).cpu(), reference(tokens_for(0, 0, 0)))


HABITS = [
    hooks_see_whole_weights,
    a_hook_may_keep_a_view,
    writes_through_data_take_effect,
    a_loss_may_use_only_what_a_hook_saw,
    interruptions_leave_it_sane,
    parameters_may_be_frozen_later,
    a_loss_may_need_no_gradient,
    a_copy_of_the_model_has_its_own_weights,
]


@pytest.mark.parametrize("setup", SETUPS)
def test_what_scripts_do_to_a_model_works(setup, subtests):
    run_scenarios(subtests, partial(run_on, setup, 2), HABITS, timeout=600)
