"""The calls of `variable_batch_size_and_lr`, which make batches by token count for an engine."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from anyzero.engine.data.loader import ResumableLoader
from anyzero.engine.data.sources import make_source
from anyzero.engine.data.tokens import count_tokens, in_shares, kept_metric
from anyzero.engine.engine import Engine
from anyzero.engine.pipeline.engine import PipelineEngine
from anyzero.errors import ConfigError

__all__ = ["get_dataloader_and_lr_scheduler_for_variable_batch_size_deepspeed", "scale_lr"]

Collate = Callable[[list[Any]], Any]
_MEASURED_AT_ONCE = 1024


def get_dataloader_and_lr_scheduler_for_variable_batch_size_deepspeed(
    dataset: Any,
    engine: Engine,
    dataset_seqlens: Sequence[int] | None = None,
    dataset_filter_ids: Sequence[int] | None = None,
    dataloader_collate_fn: Collate | None = None,
    sample_padding_fn: Callable[[Any, int], Any] | None = None,
    batch_seqlens_fn: Callable[[Any], Any] | None = None,
) -> tuple[ResumableLoader, Any, dict[str, Any]]:
    """A loader of batches by token count, a scheduler, and an empty dict. Every rank must call it.

    The engine scales each update's learning rate itself, so the scheduler is the engine's own, or
    one that changes nothing.
    """
    settings, coordinator = engine._settings, engine._sharded.transport.coordinator
    collate_fn, is_pipeline = dataloader_collate_fn or list, isinstance(engine, PipelineEngine)
    with coordinator.failing_together():
        if (section := settings.data_efficiency.dynamic_batching) is None:
            raise ConfigError(
                "The config must switch on data_efficiency.data_sampling.dynamic_batching."
            )
        if engine._feed.loader or engine.optimizer is None:
            raise ConfigError(
                "Batches by token count need an engine that has an optimizer, and no loader yet. "
                "Leave training_data= out of initialize, and make this call once."
            )
        lengths = None if dataset_seqlens is None else np.asarray(dataset_seqlens, np.int64).ravel()
        if lengths is not None and len(lengths) != len(dataset):
            raise ConfigError(
                f"dataset_seqlens has {len(lengths)} lengths, but there are {len(dataset)} samples."
            )
    is_measured_here = lengths is None and batch_seqlens_fn is not None
    if is_measured_here and kept_metric(section, "seqlen", dataset, coordinator) is None:
        measure = partial(_lengths_of, dataset, collate_fn, batch_seqlens_fn)
        lengths = in_shares(measure, len(dataset), 1, coordinator).ravel()
    if sample_padding_fn and is_pipeline:
        collate_fn = partial(_collate_padded, collate_fn, sample_padding_fn)
    job = engine.module, settings, engine._batch_sizes, coordinator
    source = make_source(dataset, collate_fn, *job, lengths, dataset_filter_ids)
    source = replace(source, rate_scaling=section.lr_scaling_method, has_whole_passes=True)
    loader = engine._feed.attach(source, is_pipeline)
    return loader, engine.lr_scheduler or _Unchanging(engine.optimizer), {}


def scale_lr(
    base_batch_size: int, batch_size: int, base_lr: float = 1, method: str | None = "linear"
) -> float:
    """The rate for a batch of another size."""
    factor = batch_size / base_batch_size
    factors = {"linear": factor, "sqrt": math.sqrt(factor), "none": 1}
    if (name := str(method).lower()) not in factors:
        raise ValueError(f"The method must be linear, sqrt or none, not {method!r}.")
    return base_lr * factors[name]


class _Unchanging:
    """A scheduler for an engine that has none, since scripts assign and step what they get."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def step(self, epoch: int | None = None) -> None:
        pass

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _lengths_of(
    dataset: Any, collate_fn: Collate, batch_seqlens_fn: Any, indices: range
) -> list[int]:
    lengths: list[int] = []
    for start in range(0, len(indices), _MEASURED_AT_ONCE):
        batch = collate_fn([dataset[i] for i in indices[start : start + _MEASURED_AT_ONCE]])
        lengths += map(int, batch_seqlens_fn(batch))
    return lengths


def _collate_padded(collate_fn: Collate, pad: Callable[[Any, int], Any], samples: list[Any]) -> Any:
    longest = max(count_tokens(sample, is_shifted=False)[0] for sample in samples)
    return collate_fn([pad(sample, longest) for sample in samples])
