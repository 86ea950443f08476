"""The search alone, on made-up clusters whose true times and memories it has no way to read."""

import random
from itertools import product

from anyzero.config.tuning_schema import Autotuning
from anyzero.tools.plan.cluster import Cluster
from anyzero.tools.tune.candidates import Candidate, Layout
from anyzero.tools.tune.messages import Hardware, Measurement, ModelFacts, Planned, Survey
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

    def __init__(self, seed):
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
        measurement = Measurement(
            seconds=self.seconds(candidate) * self.draw.gauss(1, 0.01),
            peak=peak,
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


def test_it_comes_within_a_twentieth_of_the_best_in_a_quarter_of_the_trials():
    slowdowns, counts = {}, []
    for seed in range(40):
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
