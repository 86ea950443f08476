"""The order of a curriculum: each batch is drawn from the samples that are easy enough so far."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from anyzero.config.data_schema import CurriculumSampling, Metric
from anyzero.engine.data.index_files import IndexedRows, Integers
from anyzero.engine.data.order import GlobalBatch, Pack, Position
from anyzero.engine.data.schedules import CurriculumScheduler
from anyzero.errors import ConfigError

_Difficulties = tuple[Any, ...]
"""One for each metric."""


class _Progress(NamedTuple):
    """What a curriculum keeps in its position."""

    step: int = 0
    difficulties: _Difficulties = ()
    admissions: tuple[_Difficulties, ...] = ()
    """Those at which each cluster was let in."""
    drawn: tuple[int, ...] = ()
    """How many samples have come from each cluster."""


class Curriculum:
    """An order in which each rise in difficulty lets in a *cluster* of samples.

    A batch draws from the clusters in proportion to their sizes. Within a cluster, no sample comes
    again before all have come. Every rank works out the same batches, so none sends or writes any.
    """

    keeps_neighbours = False

    def __init__(self, section: CurriculumSampling, length: int, epochs: int, seed: int) -> None:
        metrics = section.curriculum_metrics
        self.schedulers = {name: CurriculumScheduler(each) for name, each in metrics.items()}
        self._gates = [_Gate(each, length) for each in metrics.values()]
        self._length, self._epochs, self._seed = length, epochs, seed
        self._clusters: dict[tuple[_Difficulties, ...], Integers] = {}
        self._shuffled: dict[int, tuple[Any, Integers]] = {}

    @property
    def identity(self) -> dict[str, Any]:
        metrics = zip(self.schedulers, self._gates, strict=True)
        return {
            "order": "a curriculum",
            "number of samples": self._length,
            "seed": self._seed,
            "list of metrics": [f"{name} ({gate.digest:08x})" for name, gate in metrics],
        }

    def packs_per_epoch(self) -> int:
        return self._length * self._epochs

    def describe(self, position: Position) -> dict[str, Any]:
        """Of the step that ends there, under the names that DeepSpeed's sampler uses."""
        progress = _Progress(*position.state)
        return {
            "curriculum_step": progress.step,
            "current_difficulties": dict(zip(self.schedulers, progress.difficulties, strict=False)),
            "consumed_samples": position.epoch * self.packs_per_epoch() + position.offset,
        }

    def take(self, position: Position, size: int) -> GlobalBatch | None:
        if (size := min(size, self.packs_per_epoch() - position.offset)) <= 0:
            return None
        step, difficulties, admissions, drawn = self._next_step(_Progress(*position.state))
        clusters = [self._cluster(admissions[: index + 1]) for index in range(len(admissions))]
        sizes = np.array([len(cluster) for cluster in clusters])
        generator = np.random.default_rng([self._seed, 0, step])
        counts = generator.multinomial(size, sizes / sizes.sum()).tolist()
        samples = []
        for index, (cluster, start, count) in enumerate(zip(clusters, drawn, counts, strict=True)):
            for place in range(start, start + count):
                lap, place_in_lap = divmod(place, len(cluster))
                samples.append(int(self._in_order(cluster, index, lap)[place_in_lap]))
        drawn = tuple(start + count for start, count in zip(drawn, counts, strict=True))
        end = Position(
            position.epoch, position.offset + size, (step, difficulties, admissions, drawn)
        )
        return GlobalBatch([Pack((s,)) for s in generator.permutation(samples).tolist()], end)

    def _next_step(self, last: _Progress) -> _Progress:
        schedulers = self.schedulers.values()
        previous = last.difficulties or [each.state["min_difficulty"] for each in schedulers]
        difficulties = tuple(
            np.asarray(scheduler.difficulty_after(difficulty, last.step + 1)).item()
            for scheduler, difficulty in zip(schedulers, previous, strict=True)
        )
        admissions, drawn = last.admissions, last.drawn
        if difficulties != last.difficulties and len(self._cluster((*admissions, difficulties))):
            admissions, drawn = (*admissions, difficulties), (*drawn, 0)
        if not admissions:
            raise ConfigError(
                "No sample is easy enough for the curriculum's first step, whose difficulties are "
                f"{dict(zip(self.schedulers, difficulties, strict=True))}. Raise min_difficulty."
            )
        return _Progress(last.step + 1, difficulties, admissions, drawn)

    def _cluster(self, admissions: tuple[_Difficulties, ...]) -> Integers:
        """The samples that the last of these let in, and none before it did."""
        if admissions not in self._clusters:
            is_new = np.ones(self._length, bool)
            for gate, difficulty in zip(self._gates, admissions[-1], strict=True):
                is_new &= gate.admits(difficulty)
            for count in range(1, len(admissions)):
                is_new[self._cluster(admissions[:count])] = False
            dtype = np.min_scalar_type(self._length)
            self._clusters[admissions] = np.flatnonzero(is_new).astype(dtype)
        return self._clusters[admissions]

    def _in_order(self, cluster: Integers, index: int, lap: int) -> Integers:
        key = id(cluster), lap
        if index not in self._shuffled or self._shuffled[index][0] != key:
            generator = np.random.default_rng([self._seed, 1 + index, lap])
            self._shuffled[index] = key, generator.permutation(cluster)
        return self._shuffled[index][1]


class _Gate:
    """The samples that one metric lets in at each difficulty."""

    def __init__(self, metric: Metric, length: int) -> None:
        self._metric, self._length, self.digest = metric, length, 0
        if not metric.chooses_samples:
            return
        assert metric.index_to_sample_path is not None
        rows = IndexedRows(metric.index_to_sample_path)
        self._samples, self._sizes = rows.values, rows.sizes
        self.digest = zlib.crc32(np.ascontiguousarray(rows.values).data)
        if not len(rows.values) or rows.values.min() < 0 or rows.values.max() >= length:
            raise ConfigError(
                f"{metric.index_to_sample_path} is not an index of training_data=, which has "
                f"{length} samples. Run the DataAnalyzer on this dataset."
            )
        if metric.difficulty_type == "value":
            assert metric.index_to_metric_path is not None
            self._values = IndexedRows(metric.index_to_metric_path).values
            if len(self._values) != len(rows):
                raise ConfigError(
                    f"{metric.index_to_metric_path} has {len(self._values)} values, but "
                    f"{metric.index_to_sample_path} has {len(rows)} rows. Give both of one run of "
                    "the DataAnalyzer. Its merged index serves only percentiles."
                )

    def admits(self, difficulty: float) -> Integers:
        """A flag for each sample."""
        metric = self._metric
        if not metric.chooses_samples:
            return np.ones(self._length, bool)
        if metric.difficulty_type == "value":
            is_easy = self._values.astype(np.float64) <= difficulty
            chosen = self._samples[np.repeat(is_easy, self._sizes)]
        elif difficulty >= metric.max_difficulty:
            chosen = self._samples
        else:
            chosen = self._samples[: int(len(self._samples) // metric.max_difficulty * difficulty)]
        flags = np.zeros(self._length, bool)
        flags[chosen] = True
        return flags
