"""Compiled blocks train to the reference's weights, in whole graphs that are compiled once."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

import anyzero
from anyzero.errors import AnyzeroWarning
from tests.generation.support import counting_gathers, plain_copy, prompt_on, recipe_with, times
from tests.support import awkward
from tests.support.gathered import assert_right, train_gauged
from tests.support.models import LanguageModel, tokens_for
from tests.support.parity import Recipe
from tests.support.scenarios import run_scenarios
from tests.support.setups import STAGES, run_on

RECIPE = Recipe()


class Backend:
    """`aot_eager`, with a note of each graph's operators, and a count of the graphs that run."""

    def __init__(self):
        self.graphs, self.runs = [], 0
        torch.compiler.reset()
        counters.clear()

    def __call__(self, graph, inputs):
        self.graphs.append([getattr(node.target, "__name__", "") for node in graph.graph.nodes])
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*arguments):
            self.runs += 1
            return compiled(*arguments)

        return run


def in_place(model, **options):
    for block in model.blocks:
        block.compile(fullgraph=True, **options)


def wrapped(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, fullgraph=True, **options)


def whole_in_place(model, **options):
    model.compile(**options)


def train_compiled(recipe, stage, before=None, after=None, wrap=False):
    backend, model = Backend(), recipe.new_model()
    if before:
        before(model, backend=backend)
    optimizer, config = recipe.optimizer(model), recipe.config(stage)
    engine = anyzero.initialize(model=model, optimizer=optimizer, config=config)[0]
    if after:
        after(engine, backend=backend)
    forward, history = torch.compile(model, backend=backend) if wrap else engine, []

    def noting(batch):
        loss = forward(batch)
        history.append((len(backend.graphs), backend.runs))
        return loss

    run = train_gauged(engine, recipe, forward=noting)
    (graphs, runs), (final_graphs, _) = history[0], history[-1]
    assert graphs == final_graphs, "it compiled again"
    with_linear = [graph for graph in backend.graphs if "linear" in graph]
    assert with_linear, "no block was compiled"
    assert all(graph.count("linear") >= 2 for graph in with_linear), "a block was split"
    if stage == 3:
        assert len(with_linear) == 1, "the blocks do not share a graph"
        assert runs >= len(model.blocks)
    return run


def by_the_engine(engine, backend):
    assert not engine.is_compiled
    engine.compile(backend, compile_kwargs={"fullgraph": True})
    assert engine.is_compiled


WAYS = {
    "in place, before": {"before": in_place},
    "in place, after": {"after": in_place},
    "wrapped, before": {"before": wrapped},
    "wrapped, after": {"after": wrapped},
    "whole, before": {"before": whole_in_place},
    "whole, wrapped": {"wrap": True},
    "by the engine": {"after": by_the_engine},
}
CASES = [(RECIPE, way, 3) for way in WAYS]
CASES += [(RECIPE, "by the engine", stage) for stage in STAGES[:3]]
CASES += [
    (RECIPE, "wrapped, before", 1),
    (Recipe(partial(LanguageModel, depth=2)), "whole, wrapped", 2),
]
CASES += [
    (Recipe(partial(LanguageModel, block=awkward.Attention)), "by the engine", 3),
    (Recipe(partial(awkward.Checkpointed, reentrant=False)), "by the engine", 3),
]


def train_case(index):
    recipe, way, stage = CASES[index]
    return [train_compiled(recipe, stage, **WAYS[way])]


def test_every_way_of_compiling_matches_the_reference(subtests):
    indices = {f"{i}: {way} at stage {stage}": i for i, (_, way, stage) in enumerate(CASES)}

    def check(name, runs):
        assert_right(name, CASES[indices[name]][0], runs)

    scenarios = {name: partial(train_case, index) for name, index in indices.items()}
    run_scenarios(subtests, partial(run_on, "gloo", 2), scenarios, check, timeout=900)


OUTSIDE = Recipe(awkward.ReadsFromOutside)


def train_reading_from_outside():
    engine = OUTSIDE.new_engine(3)
    engine.module.compile(backend="aot_eager")
    return [train_gauged(engine, OUTSIDE)]


def test_compiled_code_may_read_a_weight_outside_its_module():
    assert_right("outside", OUTSIDE, run_on("shm", 2, train_reading_from_outside, timeout=600))


def train_with_the_default_backend():
    engine = RECIPE.new_engine(3)
    assert anyzero.get_accelerator().get_compile_backend() == "inductor"
    warns = pytest.warns(AnyzeroWarning, match="no effect")
    with warns if engine.global_rank == 0 else nullcontext():
        engine.compile(compiled_autograd_enabled=True)
    with anyzero.zero.GatheredParameters(engine.parameters()):
        twins = copy.deepcopy(engine.module), pickle.loads(pickle.dumps(engine.module))
    run = train_gauged(engine, RECIPE)
    assert counters["stats"]["unique_graphs"] == 1
    for twin in twins:
        batch = tokens_for(0, 0, 0)
        torch.testing.assert_close(twin(batch), RECIPE.new_model()(batch))
    return [run]


def test_inductor():
    assert_right("inductor", RECIPE, run_on("shm", 2, train_with_the_default_backend, timeout=900))


def compile_generate_and_its_caller():
    engine = recipe_with().new_engine(3)
    model, plain = engine.module, plain_copy(engine)
    for function in (model.generate, lambda tokens, count: model.generate(tokens + 0, count)):
        with counting_gathers() as gathers:
            found = torch.compile(function, backend="eager")(prompt_on(engine.device), 2)
        torch.testing.assert_close(found, plain.generate(prompt_on("cpu"), 2))
        assert set(times(gathers)) == {1}
        assert engine.footprint().gathered == 0


def test_generate_and_its_callers_compile():
    run_on("gloo", 2, compile_generate_and_its_caller)
