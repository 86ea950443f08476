"""The engine on an asynchronous device: right results, every wait needed, and no others."""

import pytest
import torch

import anyzero_sim
from anyzero.zero.streams import CommStream
from anyzero.zero.transport import Transport
from tests.sim.support import on_sim_ranks, synchronisations_in
from tests.support.models import tokens_for
from tests.support.parity import Recipe, adamw, assert_matches_reference, run_steps, sgd, train_each

STAGES = [0, 1, 2, 3]
RECIPES = {
    "sgd-accumulating": Recipe(optimizer=sgd, accumulation=2, clipping=0.3),
    "adamw-small-resident": Recipe(optimizer=adamw, clipping=0.3, persistence=100),
    "bf16-sgd-accumulating": Recipe(optimizer=sgd, bf16=True, accumulation=2, persistence=100),
    "bf16-adamw": Recipe(optimizer=adamw, bf16=True, clipping=0.3),
}


def train_recipes(sim, recipes):
    return [train_each(recipe, STAGES) for recipe in recipes]


@pytest.mark.parametrize("without", [None, "all"])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_stage_matches_the_reference_with_no_fault(ranks, without):
    recipes = [recipe for recipe in RECIPES.values() if not (without and recipe.bf16)]
    results, faults = on_sim_ranks(ranks, train_recipes, recipes, without=without)
    assert faults == ([],) * ranks
    for recipe, on_each_rank in zip(recipes, zip(*results, strict=True), strict=True):
        assert_matches_reference(recipe, on_each_rank)


def test_staging_on_side_streams_matches_the_reference_with_no_fault():
    recipe = RECIPES["bf16-adamw"]
    results, faults = on_sim_ranks(2, train_recipes, [recipe], without="collectives")
    assert faults == ([], [])
    assert_matches_reference(recipe, [result for (result,) in results])


def train_without_a_wait(sim, lane, wait, stages):
    """For each stage, the faults of steady-state steps in which one lane skips one wait."""
    lanes, construct = {}, Transport.__init__

    def construct_and_note(transport, *args, **kwargs):
        construct(transport, *args, **kwargs)
        lanes.update(gather=transport._gathers, reduction=transport._reductions)

    Transport.__init__ = construct_and_note
    found = []
    for stage in stages:
        # It updates after the step's wait for the device, so only the lanes order what follows.
        engine = Recipe(optimizer=lambda m: torch.optim.RMSprop(m.parameters())).new_engine(stage)
        run_steps(engine, [0])
        assert anyzero_sim.take_faults() == []
        setattr(lanes[lane], wait.__name__, lambda: None)
        run_steps(engine, [1, 2])  # below stage 3, one step gathers what the next one reads
        sim.synchronize()
        engine.destroy()
        found.append(anyzero_sim.take_faults())
    return found


@pytest.mark.parametrize(
    "wait", [CommStream.follow_compute, CommStream.lead_compute], ids=lambda f: f.__name__
)
@pytest.mark.parametrize(
    ("lane", "stages"), [("gather", [1, 2, 3]), ("reduction", STAGES)], ids=["gather", "reduction"]
)
def test_removing_any_one_stream_wait_is_a_fault(lane, stages, wait):
    results, _ = on_sim_ranks(2, train_without_a_wait, lane, wait, stages)
    collectives = ["the all-gather"] if lane == "gather" else ["the all-reduce", "reduce-scatter"]
    for on_rank in results:
        for stage, faults in zip(stages, on_rank, strict=True):
            assert any(name in fault for name in collectives for fault in faults), stage


def compute_beside_collectives(sim):
    """How many blocks ran, forward and backward, with a gather or a reduction still in flight."""
    in_flight, seen = {"gather": set(), "reduce": set()}, []

    def follow(name):
        start = getattr(Transport, name)

        def start_and_note(*args, **kwargs):
            in_flight[name].add(handle := _Noted(start(*args, **kwargs), in_flight[name]))
            return handle

        setattr(Transport, name, start_and_note)

    def note(*_):
        seen.append({name for name, handles in in_flight.items() if handles})

    def note_now_and_in_backward(module, inputs, output):
        note()
        output.register_hook(note)

    follow("gather"), follow("reduce")
    engine = Recipe().new_engine(3)
    run_steps(engine, range(2))
    for block in engine.module.blocks[1:-1]:
        block.up.register_forward_hook(note_now_and_in_backward)
    run_steps(engine, [2])
    return seen


class _Noted:
    def __init__(self, handle, in_flight):
        self._handle, self._in_flight = handle, in_flight

    def wait(self):
        self._in_flight.discard(self)
        self._handle.wait()


def test_prefetches_and_reductions_are_in_flight_during_compute():
    (seen, _), faults = on_sim_ranks(2, compute_beside_collectives)
    assert faults == ([], [])
    assert seen == [{"gather"}] * 4 + [{"gather", "reduce"}] * 4


def synchronisations_per_step(sim):
    counts = {}
    for name, recipe in RECIPES.items():
        for stage in STAGES:
            engine = recipe.new_engine(stage)
            run_steps(engine, range(2))
            tokens = tokens_for(2, 0, engine.global_rank).to(engine.device)

            def step(engine=engine, tokens=tokens):
                for _ in range(engine.gradient_accumulation_steps()):
                    engine.backward(engine(tokens))
                    engine.step()

            counts[name, stage] = synchronisations_in(step)
            assert engine.global_steps == 3
            engine.destroy()
    return counts


def test_a_steady_state_step_waits_for_the_device_at_most_once():
    results, faults = on_sim_ranks(2, synchronisations_per_step)
    assert faults == ([], [])
    for counts in results:
        assert {case: count for case, count in counts.items() if count > 1} == {}
