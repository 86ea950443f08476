"""`generate` on a stage-3 model: its tokens, its gathers and its memory."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import anyzero
from anyzero.errors import AnyzeroWarning, ConfigError
from anyzero.utils import safe_set_full_fp32_param
from anyzero.zero import GatheredParameters
from anyzero.zero.agreement.agent import Agent
from anyzero.zero.gather.gatherer import Gatherer
from tests.generation.support import (
    BLOCK_BYTES,
    PART_OF_THE_MODEL,
    Writer,
    assert_generates_as,
    counting_gathers,
    plain_copy,
    prompt_on,
    recipe_with,
    times,
)
from tests.support.gathered import Gauge
from tests.support.models import tokens_for
from tests.support.parity import assert_matches_reference, run_steps, weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import SETUPS, run_on

UNITS = 8
BUDGETS = {"default": None, "part": PART_OF_THE_MODEL, "none": 0}

# ---- Tokens and weights --------------------------------------------------------------------------


def train_between_generations(recipe, generate=assert_generates_as):
    """It generates before a step, between micro-batches, before a backward and after the last."""
    engine, norms = recipe.new_engine(3), []
    for step in range(recipe.steps):
        plain = plain_copy(engine)
        for micro_step in range(recipe.accumulation):
            if micro_step == step:
                generate(plain, engine)
            loss = engine(tokens_for(step, micro_step, engine.global_rank).to(engine.device))
            if micro_step != step:
                generate(plain, engine)
            engine.backward(loss)
            engine.step()
        norms.append(engine.get_global_grad_norm())
    generate(plain_copy(engine), engine)
    kept = engine.config["zero_optimization"].get("keep_gathered_bytes", 0)
    assert engine.footprint().gathered <= kept
    return weights_of(engine), norms


def train_without_generating(recipe):
    engine = recipe.new_engine(3)
    norms = run_steps(engine, range(recipe.steps))
    return weights_of(engine), norms


def assert_each_trains_alike(subtests, launch, scenarios, recipe):
    """To the last bit, as a run of that recipe that never generates."""
    expected = []

    def check(name, results):
        assert_matches_reference(recipe, [[result] for result in results])
        expected.append(results[0][0])
        torch.testing.assert_close(expected[-1], expected[0], rtol=0, atol=0)

    never = {"never": partial(train_without_generating, recipe)}
    run_scenarios(subtests, launch, never | scenarios, check)


def sample_and_sweep(sample, setups):
    """Each setup with the names of its sample, and with `None` for all of the scenarios."""
    return [*sample.items(), *(pytest.param(s, None, marks=pytest.mark.sweep) for s in setups)]


@pytest.mark.parametrize(
    ("setup", "names"),
    sample_and_sweep(
        {"shm": ["default"], "gloo": ["default", "kept too"], "sim": ["offloaded, part"]}, SETUPS
    ),
)
def test_tokens_are_the_plain_models_and_training_is_undisturbed(setup, names, tmp_path, subtests):
    place = {"device": "cpu"} if setup == "sim" else {"device": "nvme", "nvme_path": str(tmp_path)}
    recipes = {name: recipe_with(budget) for name, budget in BUDGETS.items()} | {
        "offloaded": recipe_with(offload_param=place),
        "offloaded, part": recipe_with(PART_OF_THE_MODEL, offload_param=place),
        "lockstep": recipe_with(config={"ranks_may_diverge": False}),
        "kept too": recipe_with(2 * BLOCK_BYTES, keep_gathered_bytes=2 * BLOCK_BYTES),
    }
    scenarios = {n: partial(train_between_generations, recipes[n]) for n in names or recipes}
    assert_each_trains_alike(subtests, partial(run_on, setup, 2), scenarios, recipe_with())


@pytest.mark.parametrize(("setup", "names"), sample_and_sweep({"gloo": ["default"]}, SETUPS))
def test_the_same_with_weights_sharded_within_groups(setup, names, subtests):
    grouped = partial(recipe_with, zero_hpz_partition_size=2)
    scenarios = {
        n: partial(train_between_generations, grouped(BUDGETS[n])) for n in names or BUDGETS
    }
    assert_each_trains_alike(subtests, partial(run_on, setup, 4), scenarios, grouped())


# ---- Ranks that differ ---------------------------------------------------------------------------


def unevenly(plain, engine, synced):
    assert_generates_as(plain, engine, 1 + 2 * engine.global_rank, synced=synced)


def on_one_rank(plain, engine):
    """The other goes on to train, and so serves from there."""
    if engine.global_rank == 1:
        assert_generates_as(plain, engine, 2)


def raising_on_one_rank(plain, engine):
    with suppress(ZeroDivisionError):
        assert_generates_as(plain, engine, 3, after_each=lambda: 1 / engine.global_rank)
        assert engine.global_rank == 1


def alone_while_the_other_is_blocked(recipe):
    engine = recipe.new_engine(3)
    plain = plain_copy(engine)
    assert_generates_as(plain, engine, 2)  # so that there is a schedule to leave
    if engine.global_rank == 0:
        assert_generates_as(plain, engine, 2)
    dist.barrier()
    norms = run_steps(engine, range(recipe.steps))
    return weights_of(engine), norms


@pytest.mark.parametrize(
    ("setup", "names"),
    sample_and_sweep(
        {"gloo": ["default, alone", "default, on one rank", "part, unevenly", "part, raising"]},
        SETUPS,
    ),
)
def test_ranks_may_generate_differently(setup, names, subtests):
    ways = {
        "unevenly": partial(unevenly, synced=False),
        "unevenly, synced": partial(unevenly, synced=True),
        "on one rank": on_one_rank,
        "raising": raising_on_one_rank,
    }
    scenarios = {}
    for budget in ("default", "part"):
        recipe = recipe_with(BUDGETS[budget])
        for way, generate in ways.items():
            scenarios[f"{budget}, {way}"] = partial(train_between_generations, recipe, generate)
        scenarios[f"{budget}, alone"] = partial(alone_while_the_other_is_blocked, recipe)
    lockstep = recipe_with(config={"ranks_may_diverge": False})
    scenarios["all held, in lockstep"] = partial(
        train_between_generations, lockstep, ways["unevenly"]
    )
    scenarios = {name: scenarios[name] for name in names or scenarios}
    assert_each_trains_alike(subtests, partial(run_on, setup, 2), scenarios, recipe_with())


# ---- Threads -------------------------------------------------------------------------------------


def generate_in_a_new_thread(recipe):
    """As transformers' streamers have it. That thread's device is the first, on every rank."""
    engine, accelerator, devices = recipe.new_engine(3), anyzero.get_accelerator(), set()
    plain, available_memory = plain_copy(engine), accelerator.available_memory

    def note_device(index=None):
        devices.add(accelerator.current_device() if index is None else index)
        return available_memory(index)

    with (
        ThreadPoolExecutor(1) as thread,
        patch.object(accelerator, "available_memory", note_device),
    ):
        thread.submit(assert_generates_as, plain, engine).result()
    assert devices <= {engine.device.index}


def test_a_new_thread_generates_on_the_engines_device(subtests):
    recipes = {
        "held": recipe_with(),
        "offloaded": recipe_with(PART_OF_THE_MODEL, offload_param={"device": "cpu"}),
    }
    scenarios = {name: partial(generate_in_a_new_thread, each) for name, each in recipes.items()}
    run_scenarios(subtests, partial(run_on, "sim", 2), scenarios)


# ---- What it costs -------------------------------------------------------------------------------


def a_token_costs_nothing_when_all_is_held():
    engine = recipe_with().new_engine(3)
    plain = plain_copy(engine)
    for summoned in (False, True):
        costs = []
        with (
            GatheredParameters(engine.parameters()) if summoned else nullcontext(),
            counting_gathers() as gathers,
            patch.object(Agent, "tell", autospec=True, side_effect=Agent.tell) as messages,
            patch.object(
                Gatherer, "enter_forward", autospec=True, side_effect=Gatherer.enter_forward
            ) as calls,
        ):
            dist.barrier()  # no rank is late, so there is no roll call to answer

            def note_costs(costs=costs):
                costs.append((gathers.total(), messages.call_count, calls.call_count))

            assert_generates_as(plain, engine, 5, after_each=note_costs)
        assert times(gathers) == ([] if summoned else [1] * UNITS)
        assert costs == [(*costs[0][:2], token) for token in range(1, 6)]  # only the model's call
        assert engine.footprint().gathered == 0


def the_budget_bounds_what_is_gathered():
    for blocks, held in [(1, 0), (2, 0), (3, 1), (5, 3), (8, UNITS)]:
        engine = recipe_with(budget := blocks * BLOCK_BYTES).new_engine(3)
        plain, gauge = plain_copy(engine), Gauge(engine)
        with counting_gathers() as gathers:
            assert_generates_as(plain, engine, 5)
        assert times(gathers).count(1) == held
        assert gauge.now == 0 < gauge.peak <= budget
        # Even the tied embedding, which ends one token and starts the next.
        assert blocks == 1 or max(times(gathers)) <= 6


def streamed_units_are_gathered_ahead_from_the_first_token():
    engine, ahead = recipe_with(PART_OF_THE_MODEL).new_engine(3), []
    with counting_gathers() as gathers:
        engine.module.blocks[4].register_forward_hook(
            lambda *_: ahead.append(sum(n for name, n in gathers.items() if "blocks.5" in name))
        )
        engine.generate(prompt_on(engine.device), 3)
    assert ahead == [1, 2, 3]


def the_rank_with_the_least_memory_decides():
    accelerator = anyzero.get_accelerator()
    for config in ({}, {"ranks_may_diverge": False}):
        engine = recipe_with(config=config).new_engine(3)
        plain, gauge = plain_copy(engine), Gauge(engine)
        # Half is left for a model whose needs are unknown.
        free = 2 * PART_OF_THE_MODEL if engine.global_rank else 1 << 30
        with (
            patch("anyzero.zero.generation.budget._free_bytes", return_value=free),
            counting_gathers() as gathers,
            nullcontext() if engine.global_rank else pytest.warns(AnyzeroWarning, match="slow"),
        ):
            assert_generates_as(plain, engine)
        assert times(gathers).count(1) == 3
        assert gauge.peak <= PART_OF_THE_MODEL
    with (
        patch.object(type(accelerator), "available_memory", side_effect=NotImplementedError),
        counting_gathers() as gathers,
    ):
        assert_generates_as(plain, engine)
    assert 1 not in times(gathers)


def memory_goes_back():
    model = Writer(width=128)  # whose units are large enough for a pool to keep
    engine = anyzero.initialize(model=model, config=recipe_with().config(3))[0]
    with pytest.raises(KeyboardInterrupt):
        engine.generate(prompt_on(engine.device), 2, after_each=interrupt)
    assert engine.footprint().gathered == engine.footprint().scratch == 0
    assert all(parameter.numel() == 0 for parameter in model.parameters())


def interrupt():
    raise KeyboardInterrupt


def a_budget_below_one_unit_is_refused():
    model = Writer()
    message = (
        rf"generation_gathered_bytes is 1,000.*blocks\.0.*{BLOCK_BYTES:,} bytes.*Give at least"
    )
    with pytest.raises(ConfigError, match=message):
        anyzero.initialize(model=model, config=recipe_with(1000).config(3))
    assert all(parameter.numel() for parameter in model.parameters())


# ---- Unusual generation --------------------------------------------------------------------------


class Differentiable(Writer):
    def generate(self, tokens):
        return self(tokens)


class Checkpointed(Differentiable):
    def body(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)  # which calls it without gradients
        return x


def generation_with_gradients_trains_and_holds_nothing():
    recipe = recipe_with()
    engine = recipe.new_engine(3)
    norms = run_steps(engine, range(recipe.steps))
    for build in (Differentiable, Checkpointed):
        torch.manual_seed(0)
        optimizer = recipe.optimizer(model := build())
        other = anyzero.initialize(model=model, optimizer=optimizer, config=engine.config)[0]
        other.forward, gauge = other.generate, Gauge(other)
        assert run_steps(other, range(recipe.steps)) == norms
        assert gauge.peak <= gauge.bound < gauge.total


class Summoning(Writer):
    @torch.no_grad()
    def generate(self, tokens, count):
        with GatheredParameters(self.parameters()):
            longer, _ = super().generate(tokens, 1)
        return super().generate(longer.to(tokens.device), count)


def units_are_held_once_gathered_parameters_has_ended():
    engine = anyzero.initialize(model=Summoning(), config=recipe_with().config(3))[0]
    with counting_gathers() as gathers:
        found = engine.generate(prompt_on(engine.device), 3)
    assert times(gathers) == [1] * UNITS
    assert torch.equal(found[0], plain_copy(engine).generate(prompt_on("cpu"), 4)[0])


def weights_may_change_in_mid_generation():
    engine = recipe_with().new_engine(3)
    plain = plain_copy(engine)
    weight, plain_weight = (model.blocks[1].up.weight for model in (engine.module, plain))
    found = engine.generate(
        prompt_on(engine.device),
        3,
        after_each=lambda: safe_set_full_fp32_param(weight, torch.full(plain_weight.shape, 0.1)),
    )
    expected = plain.generate(prompt_on("cpu"), 3, after_each=lambda: plain_weight.fill_(0.1))
    torch.testing.assert_close(found, expected)


def a_view_that_a_hook_keeps_outlives_generation():
    engine, kept = recipe_with().new_engine(3), []
    plain, layer = plain_copy(engine), engine.module.blocks[1].up
    loss = engine(prompt_on(engine.device))
    hook = layer.register_forward_hook(lambda *_: kept.append(layer.weight.t()))
    assert_generates_as(plain, engine, 1)
    hook.remove()
    torch.testing.assert_close(kept[0].cpu(), plain.blocks[1].up.weight.t())
    engine.backward(loss)


def a_held_model_compiles_as_one_graph():
    engine = recipe_with().new_engine(3)
    model, plain = engine.module, plain_copy(engine)
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True, dynamic=True)
    assert_generates_as(plain, engine, 2)


class Decorated(Writer):
    generate = lambda self, *args: Writer.generate(self, *args)  # noqa: E731


def a_method_of_another_name_pickles():
    engine = anyzero.initialize(model=Decorated(), config=recipe_with().config(3))[0]
    with GatheredParameters(engine.parameters()):
        other = pickle.loads(pickle.dumps(engine.module))
    assert other.generate.__self__ is other


def the_method_looks_and_copies_as_it_did():
    engine = recipe_with().new_engine(3)
    model, plain = engine.module, plain_copy(engine)
    assert inspect.signature(model.generate) == inspect.signature(plain.generate)
    assert (model.generate.__name__, model.generate.__doc__) == (
        "generate",
        Writer.generate.__doc__,
    )
    assert model.generate.__wrapped__ is Writer.generate.__wrapped__
    with GatheredParameters(model.parameters()):
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for other in copies:
        assert other.generate.__self__ is other
        found = other.generate(prompt_on(engine.device), 2)
        torch.testing.assert_close(found, plain.generate(prompt_on("cpu"), 2))


def it_outlives_the_engine_and_follows_a_new_one():
    engine = recipe_with().new_engine(3)
    plain = plain_copy(engine)
    engine.destroy()
    for _ in range(2):
        with counting_gathers() as gathers, torch.inference_mode():
            assert_generates_as(plain, engine)
        assert len(times(gathers)) == UNITS
        assert len(set(times(gathers))) == 1 and times(gathers)[0] <= 2
        engine = anyzero.initialize(model=engine.module, config=engine.config)[0]  # no optimizer
    anyzero.initialize(model=engine.module, config=engine.config | {"zero_optimization": {}})
    assert "generate" not in vars(engine.module)


@pytest.mark.parametrize("setup", ["gloo", pytest.param("sim", marks=pytest.mark.sweep)])
def test_its_costs_and_its_corners(setup, subtests):
    scenarios = [
        a_token_costs_nothing_when_all_is_held,
        the_budget_bounds_what_is_gathered,
        streamed_units_are_gathered_ahead_from_the_first_token,
        the_rank_with_the_least_memory_decides,
        memory_goes_back,
        a_budget_below_one_unit_is_refused,
        generation_with_gradients_trains_and_holds_nothing,
        units_are_held_once_gathered_parameters_has_ended,
        weights_may_change_in_mid_generation,
        a_view_that_a_hook_keeps_outlives_generation,
        a_held_model_compiles_as_one_graph,
        a_method_of_another_name_pickles,
        the_method_looks_and_copies_as_it_did,
        it_outlives_the_engine_and_follows_a_new_one,
    ]
    run_scenarios(subtests, partial(run_on, setup, 2), scenarios)
