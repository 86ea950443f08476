"""DeepSpeed's data analyzers, which measure a dataset and write a curriculum's indexes."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset, default_collate

from anyzero.comm.process_group import init_distributed
from anyzero.engine.data.index_files import IndexedRows, Integers, write_rows
from anyzero.errors import ConfigError
from anyzero.mesh.coordinator import Coordinator

__all__ = ["DataAnalyzer", "DistributedDataAnalyzer"]

_PER_SAMPLE, _SUMMED = "single_value_per_sample", "accumulate_value_over_samples"
_MERGED_ROWS = 100


@dataclass
class DataAnalyzer:
    """Each of `num_workers` processes calls `run_map`, and then one of them calls `run_reduce`.

    A metric's function takes a collated batch and gives integers: one for each sample, or a vector
    to be summed over the batches. The files go to `save_path/NAME/`.
    """

    dataset: Any
    num_workers: int = 1
    worker_id: int = 0
    num_threads: int = 1
    """How many processes this worker measures with."""
    num_threads_reduce: int = 1
    specific_threads: Sequence[int] = ()
    """Which of this worker's `num_threads` parts to measure, if not all."""
    batch_size: int = 1
    metric_names: Sequence[str] = ()
    metric_functions: Sequence[Callable[[Any], Any]] = ()
    metric_types: Sequence[str] = ()
    metric_dtypes: Sequence[Any] = ()
    """Not needed: each file gets the narrowest dtype that holds its values."""
    save_path: str | os.PathLike[str] = "./"
    collate_fn: Callable[[list[Any]], Any] | None = None
    custom_map_init: Any = None
    custom_map_update: Any = None
    custom_map_finalize: Any = None
    custom_reduce: Any = None
    sample_indices: Sequence[int] | None = None
    """The number under which each sample goes into the index, if that is not its place."""

    def __post_init__(self) -> None:
        if not len(self.metric_names) == len(self.metric_functions) == len(self.metric_types):
            raise ConfigError("Give metric_names, metric_functions and metric_types equal lengths.")
        if unknown := set(self.metric_types) - {_PER_SAMPLE, _SUMMED}:
            raise ConfigError(f"A metric's type is {_PER_SAMPLE} or {_SUMMED}, not {unknown}.")
        if self.custom_map_init or self.custom_map_update or self.custom_map_finalize:
            raise ConfigError("The custom_map hooks are not built. Use metric_functions.")
        if self.custom_reduce:
            raise ConfigError("custom_reduce is not built. Read the files that run_reduce writes.")
        self.num_threads = self.num_threads or 1

    def run_map(self) -> None:
        """Measure this worker's share of the dataset."""
        for thread in self.specific_threads or range(self.num_threads):
            batches = DataLoader(
                Subset(self.dataset, self._part(self.worker_id, thread)),
                self.batch_size,
                collate_fn=partial(_measure, self.collate_fn, self.metric_functions),
                num_workers=self.num_threads if self.num_threads > 1 else 0,
                # Forked, since a metric's function is often a lambda, which has no pickle.
                multiprocessing_context="fork" if self.num_threads > 1 else None,
                generator=torch.Generator(),  # so that the script's is left alone
            )
            self._write_part(thread, list(batches))

    def run_reduce(self) -> None:
        """Join all the workers' measurements into the indexes."""
        for name, kind in zip(self.metric_names, self.metric_types, strict=True):
            parts, prefix = self._read_parts(name), Path(self.save_path, name, name)
            if kind == _SUMMED:
                total: Any = np.sum([part[0] for part in parts if len(part)], 0, dtype=np.int64)
                write_rows(f"{prefix}_metric_value", total, np.array([len(total)]))
                continue
            values, samples = (
                np.concatenate([part[row].astype(np.int64) for part in parts if len(part)])
                for row in (0, 1)
            )
            if len(values) != len(self.dataset):
                raise ConfigError(
                    f"The metric {name} has {len(values)} values for {len(self.dataset)} samples. "
                    "Its function must give one for each sample of a batch."
                )
            _write_indexes(prefix, values, samples)

    def run_map_reduce(self, comm_group: Any = None) -> None:
        """Both, on ranks that share `save_path`. Every rank of the group must call it."""
        is_alone = self.num_workers == 1 or not dist.is_initialized()
        coordinator = Coordinator.alone() if is_alone else Coordinator.of(comm_group)
        with coordinator.without_timeout():
            coordinator.run(self.run_map)
            coordinator.run(lambda: self.run_reduce() if self.worker_id == 0 else None)

    def _part(self, worker: int, thread: int) -> range:
        index, parts = worker * self.num_threads + thread, self.num_workers * self.num_threads
        return range(len(self.dataset) * index // parts, len(self.dataset) * (index + 1) // parts)

    def _file(self, name: str, worker: int, thread: int) -> Path:
        return Path(self.save_path, name, f"worker{worker}_thread{thread}", name)

    def _write_part(self, thread: int, batches: list[tuple[Any, list[Integers]]]) -> None:
        samples = np.array(self._part(self.worker_id, thread), np.int64)
        if batches and batches[0][0] is not None:
            samples = np.concatenate([numbers for numbers, _ in batches])
        elif self.sample_indices is not None:
            samples = np.asarray(self.sample_indices)[samples]
        for index, name in enumerate(self.metric_names):
            values = [metrics[index] for _, metrics in batches]
            rows = []
            if values and self.metric_types[index] == _SUMMED:
                rows = [np.sum(values, axis=0)]
            elif values:
                rows = [np.concatenate(values), samples]
            joined = np.concatenate([np.empty(0, np.int64), *rows])
            sizes = np.array([len(row) for row in rows])
            write_rows(self._file(name, self.worker_id, thread), joined, sizes)

    def _read_parts(self, name: str) -> list[IndexedRows]:
        parts = []
        for worker in range(self.num_workers):
            for thread in range(self.num_threads):
                if not IndexedRows.exists(file := self._file(name, worker, thread)):
                    raise ConfigError(f"Worker {worker} has not finished run_map: no {file}.idx.")
                parts.append(IndexedRows(file))
        return parts


class DistributedDataAnalyzer:
    """A `DataAnalyzer` for the ranks of a job, which all call `run_map_reduce`."""

    def __init__(
        self,
        dataset: Any,
        num_workers: int = 1,
        num_threads: int = 1,
        worker_id: int = 0,
        batch_size: int = 1,
        metric_names: Sequence[str] = (),
        metric_functions: Sequence[Callable[[Any], Any]] = (),
        metric_types: Sequence[str] = (),
        save_path: str | os.PathLike[str] = "./",
        collate_fn: Callable[[list[Any]], Any] | None = None,
        device: Any = None,
        comm_group: Any = None,
        sample_indices: Sequence[int] | None = None,
    ) -> None:
        init_distributed()
        if comm_group is not None:
            num_workers, worker_id = comm_group.size(), comm_group.rank()
        self._group = comm_group
        self._analyzer = DataAnalyzer(
            dataset,
            num_workers,
            worker_id,
            num_threads,
            batch_size=batch_size,
            metric_names=metric_names,
            metric_functions=metric_functions,
            metric_types=metric_types,
            save_path=save_path,
            collate_fn=collate_fn,
            sample_indices=sample_indices,
        )

    def run_map_reduce(self) -> None:
        self._analyzer.run_map_reduce(self._group)


def _measure(
    collate_fn: Any, functions: Sequence[Callable[[Any], Any]], samples: list[Any]
) -> tuple[Any, list[Integers]]:
    """The samples' own numbers, if the batch has them as Megatron's does, and each metric."""
    batch = (collate_fn or default_collate)(samples)
    has_numbers = isinstance(batch, dict) and "index" in batch
    numbers = np.asarray(batch["index"]).reshape(len(samples), -1)[:, 0] if has_numbers else None
    metrics = [function(batch) for function in functions]
    arrays = [np.asarray(each.cpu() if torch.is_tensor(each) else each) for each in metrics]
    if wrong := [array.dtype for array in arrays if array.dtype.kind not in "iub"]:
        raise ConfigError(f"A metric's function must give integers, not {wrong[0]}. Round them.")
    return numbers, [array.astype(np.int64).ravel() for array in arrays]


def _write_indexes(prefix: Path, values: Integers, samples: Integers) -> None:
    distinct, sizes = np.unique(values, return_counts=True)
    easiest_first = samples[np.argsort(values, kind="stable")]
    write_rows(f"{prefix}_sample_to_metric", values)
    write_rows(f"{prefix}_index_to_metric", distinct)
    write_rows(f"{prefix}_index_to_sample", easiest_first, sizes)
    merged = np.add.reduceat(sizes, np.arange(0, len(sizes), max(1, len(sizes) // _MERGED_ROWS)))
    write_rows(f"{prefix}_index_to_sample_percentile_merged", easiest_first, merged)
