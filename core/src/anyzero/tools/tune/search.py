"""Which candidates there are, which are ruled out, and which is most worth a trial."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import product
from statistics import NormalDist

from anyzero.config.tuning_schema import Autotuning
from anyzero.tools.plan.cluster import Cluster
from anyzero.tools.tune import estimates
from anyzero.tools.tune.candidates import Candidate
from anyzero.tools.tune.messages import Measurement, Planned, Survey
from anyzero.tools.tune.trial import Ending, Outcome

LEAST_GAIN = 0.02
"""What a candidate must save of a step to count as faster."""
_WORTH_A_TRIAL = 0.002  # of a step: the gain beyond that one which a trial is expected to find
_PLAN_ERROR = 0.1
_MOST_LUCK = 0.3  # of a step, on a machine that has other work
_LEAST_CHANCE = 0.02  # of fitting
_SHARE_OF_CANDIDATES = 0.25  # that are tried at most, unless that is under _LEAST_TRIALS
_LEAST_TRIALS = 8
_MOST_REPEATS = 2

_Setting = tuple[str, object]


class Search:
    """One job's candidates, and the outcomes of those that have been tried."""

    def __init__(
        self,
        survey: Survey,
        section: Autotuning,
        cluster: Cluster,
        limit: int,
        kept: Mapping[str, str],
    ) -> None:
        """`limit` is a rank's memory. `kept` has the choices that must stay, and why."""
        self.survey, self.limit, self.kept = survey, limit, dict(kept)
        self._section, self._cluster = section, cluster
        self._planned = {(each.layout, each.accumulates): each for each in survey.planned}
        self.outcomes: dict[Candidate, Outcome] = {}
        self.repeats: dict[Candidate, Outcome] = {}
        """The second outcomes of those that have been run again."""

    def record(self, candidate: Candidate, outcome: Outcome) -> None:
        (self.repeats if candidate in self.outcomes else self.outcomes)[candidate] = outcome
        vars(self).pop("times", None)

    @property
    def candidates(self) -> list[Candidate]:
        """All that keep the global batch, and the choices that must stay."""
        given = self.survey.given
        return [
            candidate
            for candidate in dict.fromkeys([given, *self._all()])
            if all(candidate.choices[name] == given.choices[name] for name in self.kept)
        ]

    @property
    def runs(self) -> dict[Candidate, list[Measurement]]:
        """The trials of each candidate that has never failed."""
        found: dict[Candidate, list[Measurement]] = {}
        for candidate, outcome in (*self.outcomes.items(), *self.repeats.items()):
            if outcome.ending is Ending.MEASURED and outcome.measurement:
                found.setdefault(candidate, []).append(outcome.measurement)
            else:
                found.pop(candidate, None)
        return found

    @property
    def measured(self) -> dict[Candidate, Measurement]:
        """Of two trials, the one with the higher peak."""
        return {c: max(trials, key=lambda each: each.peak) for c, trials in self.runs.items()}

    @cached_property
    def times(self) -> estimates.Estimate:
        """Of a step. At least one candidate must have been measured."""
        return estimates.step_times(self.survey, self._cluster, self.runs)

    @property
    def best(self) -> Candidate | None:
        """The fastest that fits. The job as it was given stays, unless another is really faster."""
        given = self.survey.given
        times = {c: self.times.corrected(c) * (1 - LEAST_GAIN * (c == given)) for c in self.fitting}
        return min(times, key=times.__getitem__, default=None)

    @property
    def fitting(self) -> list[Candidate]:
        """Those that have run within the limit, in the order of their trials."""
        allowed = set(self.candidates)
        return [c for c, each in self.measured.items() if each.peak <= self.limit and c in allowed]

    def planned(self, candidate: Candidate) -> Planned:
        return self._planned[candidate.layout, candidate.accumulation > 1]

    def shortages(self, candidate: Candidate) -> dict[str, tuple[int, int]]:
        """What its state alone needs too much of, by the plan: how much, and what there is."""
        planned, hardware = self.planned(candidate), self.survey.hardware
        amounts = {
            "memory on each rank": (planned.device + hardware.other_memory, self.limit),
            "host memory": (planned.host * hardware.ranks_per_host, hardware.host_memory),
            "NVMe space": (planned.disk * hardware.ranks_per_host, hardware.nvme_space),
        }
        return {
            name: (needed, present)
            for name, (needed, present) in amounts.items()
            if needed * (1 - _PLAN_ERROR) > present
        }

    def next(self) -> Candidate | None:
        """The one to try next, unless none is worth it."""
        left = self._trials_left()
        if (repeat := self._next_repeat()) and 0 < left <= _MOST_REPEATS:
            return repeat
        return (self._next_new() or repeat) if left > 0 else None

    def _trials_left(self) -> float:
        """There is no end to them while nothing fits."""
        most = max(_LEAST_TRIALS, int(_SHARE_OF_CANDIDATES * len(self.candidates)))
        return most - len(self.outcomes) - len(self.repeats) if self.fitting else math.inf

    def _next_new(self) -> Candidate | None:
        if self._trials_since_best() >= max(1, self._section.tuner_early_stopping):
            return None
        suspects = list(self._suspects())
        untried = [
            candidate
            for candidate in self.candidates
            if not (candidate in self.outcomes or self.shortages(candidate))
            and not any(each <= set(candidate.choices.items()) for each in suspects)
            and not self._needs_more_than_one_that_did_not_fit(candidate)
        ]
        worth = self._worth_of(untried) if self.measured else {}
        if self.best is None and not worth:
            return min(untried, key=self._frugality, default=None)
        return max(worth, key=worth.__getitem__, default=None)

    def _next_repeat(self) -> Candidate | None:
        """A winner that should have lost to another may have been lucky, so both run again."""
        if (best := self.best) is None or len(self.repeats) >= _MOST_REPEATS:
            return None
        time_of, expected = self.times.corrected, self.times.prior
        rivals = (
            candidate
            for candidate in self.fitting
            if time_of(candidate) < (1 + _MOST_LUCK) * time_of(best)
            and expected(candidate) < (1 - 2 * LEAST_GAIN) * expected(best)
        )
        rival = min(rivals, key=expected, default=None)
        return next((c for c in (rival, best) if rival and c not in self.repeats), None)

    def _all(self) -> Iterator[Candidate]:
        survey, given = self.survey, self.survey.given
        ranks = survey.replicas * given.layout.tp * given.layout.sp
        for layout in dict.fromkeys(each.layout for each in survey.planned):
            samples, rest = divmod(survey.global_batch * layout.tp * layout.sp, ranks)
            batches = [(size, samples // size) for size in self._micro_batches(samples) if not rest]
            if "micro-batch" in self.kept and layout.mesh == given.layout.mesh:
                batches = [given.batch]  # which need not divide the samples
            most = survey.most_accumulation or math.inf
            batches = [(size, count) for size, count in batches if count <= most]
            for batch, recompute in product(batches, (False, True)):
                yield Candidate(layout, *batch, recompute)

    def _micro_batches(self, samples: int) -> list[int]:
        """Those that divide a replica's samples. Near ones differ little, so some are left out."""
        section, given = self._section, self.survey.given.micro_batch
        least = section.min_train_micro_batch_size_per_gpu
        sizes: list[int] = []
        for size in range(min(samples, section.max_train_micro_batch_size_per_gpu), least - 1, -1):
            if samples % size == 0 and (not sizes or size <= 0.75 * sizes[-1] or size == given):
                sizes.append(size)
        return [*sizes, given] if "micro-batch" in self.kept and samples % given == 0 else sizes

    def _worth_of(self, candidates: list[Candidate]) -> dict[Candidate, float]:
        """What a trial of each is expected to gain, for those that are worth one."""
        measured, best = self.measured, self.best
        ran_out = [c for c, o in self.outcomes.items() if self._ran_out_on_device(o)]
        peak_of = estimates.peaks(self.survey, self.planned, measured, ran_out)
        time_of = self.times
        chances = {
            candidate: peak_of.chance_below(candidate, self.limit) for candidate in candidates
        }
        chances = {c: chance for c, chance in chances.items() if chance >= _LEAST_CHANCE}
        if best is None:
            return {c: chance / time_of.likeliest(c) for c, chance in chances.items()}
        to_beat = math.log(time_of.corrected(best) * (1 - LEAST_GAIN))
        gains = {
            candidate: chance * _expected_gain(time_of.logarithm(candidate), to_beat)
            for candidate, chance in chances.items()
        }
        return {c: gain for c, gain in gains.items() if gain >= _WORTH_A_TRIAL}

    def _frugality(self, candidate: Candidate) -> tuple[object, ...]:
        """While nothing fits: the least memory without offload, then with the host, then disk."""
        planned, layout = self.planned(candidate), candidate.layout
        tier = planned.disk > 0, planned.host > 0, bool(layout.mesh)
        return *tier, not candidate.recompute, candidate.micro_batch, planned.device

    def _needs_more_than_one_that_did_not_fit(self, candidate: Candidate) -> bool:
        planned = self.planned(candidate)
        for other, outcome in self.outcomes.items():
            if self._ran_out_on_device(outcome) or self._is_well_over_limit(outcome):
                if (
                    candidate.layout.mesh == other.layout.mesh
                    and planned.device >= self.planned(other).device
                    and candidate.micro_batch >= other.micro_batch
                    and candidate.recompute <= other.recompute
                ):
                    return True
            elif outcome.ending is Ending.OUT_OF_HOST_MEMORY and planned.host >= (
                self.planned(other).host or float("inf")
            ):
                return True
        return False

    def _ran_out_on_device(self, outcome: Outcome) -> bool:
        on_host = outcome.ending is Ending.OUT_OF_HOST_MEMORY
        is_same = self.survey.hardware.device_is_host
        return outcome.ending is Ending.OUT_OF_MEMORY or (on_host and is_same)

    def _is_well_over_limit(self, outcome: Outcome) -> bool:
        """By more than two layouts that the plan ranks in one order could differ in the other."""
        peak = outcome.measurement.peak if outcome.measurement else 0
        return outcome.ending is Ending.MEASURED and peak > (1 + _PLAN_ERROR / 2) * self.limit

    def _suspects(self) -> Iterator[set[_Setting]]:
        """For each trial that failed or hung, its settings that no good trial has had."""
        good = (self.survey.given, *self.measured)
        cleared = {setting for candidate in good for setting in candidate.choices.items()}
        for candidate, outcome in self.outcomes.items():
            if outcome.ending in (Ending.FAILED, Ending.HUNG):
                new = set(candidate.choices.items()) - cleared
                beside_batch = {s for s in new if s[0] not in ("micro-batch", "accumulation")}
                if new:
                    yield beside_batch or new

    def _trials_since_best(self) -> int:
        """Those that did not fit do not count: they tell nothing against a faster one."""
        if (best := self.best) is None:
            return 0
        return self.fitting[::-1].index(best)


def _expected_gain(time: NormalDist, to_beat: float) -> float:
    """As a share of a step, since both are logarithms."""
    return (to_beat - time.mean) * time.cdf(to_beat) + time.variance * time.pdf(to_beat)
