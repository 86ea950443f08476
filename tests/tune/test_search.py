"""The search alone, on made-up clusters whose true times and memories it has no way to read."""

import random
from itertools import product
from statistics import median

import pytest

from anyzero.config.tuning_schema import Autotuning
from anyzero.tools.plan.cluster import Cluster
from anyzero.tools.tune.candidates import Candidate, Layout
from anyzero.tools.tune.messages import Hardware, Measurement, ModelFacts, Planned, Survey
from anyzero.tools.tune.noise import noise_of
from anyzero.tools.tune.search import Search
from anyzero.tools.tune.trial import Ending, Outcome

RANKS, SAMPLES, MEMORY = 8, 32, 80 << 30
LAYOUTS = [
    *map(Layout, range(4)),
    *(Layout(stage, "cpu") for stage in (1, 2, 3)),
    Layout(3, "cpu", "cpu"),
]


class World:
    """A job on eight GPUs, drawn at random."""

    def __init__(self, seed, drift=0.01, jitter=0, memory_noise=0):
        """`drift` slows a whole trial by chance, and `jitter` one step."""
        self.drift, self.jitter, self.memory_noise = drift, jitter, memory_noise
        self.draw = draw = random.Random(seed)
        self.parameters = round(draw.uniform(1e9, 20e9))
        self.per_sample = draw.uniform(1, 20) * 2**30
        self.compute = self.parameters * draw.uniform(2e-10, 1e-9)
        self.link, self.host = draw.uniform(20e9, 300e9), draw.uniform(8e9, 30e9)
        self.unfilled, self.replay = draw.uniform(0.05, 1), draw.uniform(0.2, 0.35)
        size = draw.choice([1, 4, 16])
        self.given = Candidate(draw.choice(LAYOUTS), size, SAMPLES // size, draw.random() < 0.5)

    def state(self, layout):
        weights = 0 if layout.weights == "cpu" else 2 / (RANKS if layout.stage == 3 else 1)
        gradients, optimizer = 4 / (RANKS if layout.stage >= 2 else 1), 12 / RANKS
        optimizer = 0 if layout.optimizer == "cpu" else optimizer if layout.stage else 12
        return round(self.parameters * (weights + gradients + optimizer))

    def activations(self, candidate):
        return round(self.per_sample * candidate.micro_batch * (0.12 if candidate.recompute else 1))

    def peak(self, candidate):
        return round(1.04 * self.state(candidate.layout)) + self.activations(candidate) + (1 << 30)

    def seconds(self, candidate):
        layout, passes, nbytes = candidate.layout, candidate.accumulation, 2 * self.parameters
        compute = self.compute * (1 + self.unfilled / candidate.micro_batch)
        compute *= 1 + self.replay * candidate.recompute
        sent = nbytes * [4, 3, passes + 1, 3 * passes][layout.stage] / self.link
        moved = 8 * (layout.optimizer == "cpu") + 2 * passes * (layout.weights == "cpu")
        return compute + max(0.2 * sent, sent - compute / 2) + moved * nbytes / RANKS / self.host

    def outcome(self, candidate):
        if (peak := self.peak(candidate)) > MEMORY:
            return Outcome(Ending.OUT_OF_MEMORY)
        seconds, chance = self.seconds(candidate), self.draw.lognormvariate
        seconds *= chance(0, self.drift)
        # The second step has longer samples in every trial.
        steps = [seconds * length * chance(0, self.jitter) for length in (0.8, 1.3, 1)]
        measurement = Measurement(
            seconds=median(steps),
            step_seconds=steps,
            peak=round(peak * chance(0, self.memory_noise)),
            activations=round(0.8 * self.activations(candidate)),
            micro_batches=candidate.accumulation,
        )
        return Outcome(Ending.MEASURED, measurement=measurement)

    def search(self):
        sizes = {"weight_bytes": 2 * self.parameters, "trained_bytes": 2 * self.parameters}
        survey = Survey(
            document={},
            client=None,
            given=self.given,
            global_batch=RANKS * SAMPLES,
            replicas=RANKS,
            kept={},
            nvme_path=None,
            planned=[
                Planned(
                    layout=layout,
                    accumulates=accumulates,
                    device=self.state(layout),
                    host=self.state(Layout(layout.stage)) - self.state(layout),
                    disk=0,
                )
                for layout, accumulates in product(LAYOUTS, (False, True))
            ],
            model=ModelFacts(
                **sizes, trained=self.parameters, state_tensors=2, tensors=300, blocks=32
            ),
            hardware=Hardware(
                ranks=RANKS,
                ranks_per_host=RANKS,
                device_is_host=False,
                rank_memory=MEMORY,
                host_memory=1 << 41,
                other_memory=0,
                nvme_space=0,
                shares_folder=True,
            ),
        )
        return Search(survey, Autotuning(), Cluster(ranks=RANKS), round(0.9 * MEMORY), kept={})


def run(search, outcome_of):
    candidate = search.survey.given
    while candidate:
        assert candidate.micro_batch * candidate.accumulation == SAMPLES
        search.record(candidate, outcome_of(candidate))
        candidate = search.next()


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 40), marks=pytest.mark.sweep)])
def test_it_comes_within_a_twentieth_of_the_best_in_a_quarter_of_the_trials(seeds):
    slowdowns, counts = {}, []
    for seed in seeds:
        run(search := (world := World(seed)).search(), world.outcome)
        fitting = [each for each in search.candidates if world.peak(each) <= search.limit]
        assert search.best in fitting
        slowdowns[seed] = world.seconds(search.best) / min(map(world.seconds, fitting))
        counts.append(len(search.outcomes) + len(search.repeats))
    assert {seed: ratio for seed, ratio in slowdowns.items() if ratio > 1.05} == {}
    assert max(counts) <= len(search.candidates) / 4


def test_a_setting_that_fails_is_not_tried_over_and_over():
    for seed in range(10):
        world = World(seed)
        world.given = Candidate(Layout(3, "cpu", "cpu"), 1, SAMPLES, False)

        def outcome_of(candidate, world=world):
            return Outcome(Ending.FAILED) if candidate.recompute else world.outcome(candidate)

        run(search := world.search(), outcome_of)
        assert sum(candidate.recompute for candidate in search.outcomes) <= len(LAYOUTS)
        assert search.best and not search.best.recompute


def test_a_winner_that_was_only_lucky_is_run_again():
    world = World(0)
    world.given = Candidate(Layout(3), 1, SAMPLES, True)
    search, sound = world.search(), world.given._replace(recompute=False)
    search.kept = dict.fromkeys(["stage", "offload", "micro-batch"], "")
    times = {world.given: iter([0.9, 1.4]), sound: iter([1.0, 1.0])}

    def outcome_of(candidate):
        sizes = {"peak": MEMORY // 2, "activations": 1 << 20, "micro_batches": SAMPLES}
        measurement = Measurement(seconds=next(times[candidate]), **sizes)
        return Outcome(Ending.MEASURED, measurement=measurement)

    run(search, outcome_of)
    assert search.repeats.keys() == times.keys() and search.best == sound


def timed(*steps):
    sizes = {"peak": MEMORY // 2, "activations": 1 << 20, "micro_batches": SAMPLES}
    return Measurement(seconds=median(steps), step_seconds=steps, **sizes)


def test_noise_is_what_differs_between_trials_and_not_between_samples():
    assert noise_of([[timed(1, 2, 1)], [timed(3, 6, 3)]]) == 0.01
    assert noise_of([[timed(1, 2, 1)], [timed(6, 3, 3)]]) > 0.2
    assert noise_of([[timed(1, 1, 1), timed(1.4, 1.4, 1.4)]]) > 0.2


@pytest.mark.parametrize(("jitter", "is_believed"), [(1, True), (1.3, False)])
def test_a_surprising_time_is_believed_only_on_a_quiet_machine(jitter, is_believed):
    world = World(0)
    plain = world.given = Candidate(Layout(3), 1, SAMPLES, False)
    search, recomputing = world.search(), plain._replace(recompute=True)
    for candidate, steps in ((plain, (1 / jitter, 1, jitter)), (recomputing, (0.85,) * 3)):
        search.record(candidate, Outcome(Ending.MEASURED, measurement=timed(*steps)))
    assert search.best == (recomputing if is_believed else plain)


def test_noise_does_not_draw_the_search_out():
    for seed in range(5):
        world = World(seed, drift=0.15, jitter=0.15, memory_noise=0.02)
        run(search := world.search(), world.outcome)
        assert search.measured[search.best].peak <= search.limit
        assert len(search.outcomes) + len(search.repeats) <= len(search.candidates) / 4


def test_no_candidate_adds_up_more_micro_batches_than_is_accurate():
    world = World(0)
    world.given = Candidate(Layout(3), 8, 4, False)
    (search := world.search()).survey.most_accumulation = 8
    assert {each.accumulation for each in search.candidates} == {1, 2, 4, 8}
