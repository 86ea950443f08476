"""What a sample's tokens are: how many it has, how many count in the loss, and how to pad them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from anyzero.config.data_schema import DynamicBatching
from anyzero.engine.data.index_files import IndexedRows, Integers, write_rows
from anyzero.errors import ConfigError
from anyzero.mesh.coordinator import Coordinator

IGNORED_LABEL = -100
_LABEL_KEYS = "shift_labels", "labels", "label"
_SAMPLES_PER_EXCHANGE = 1 << 16
_PROBED_SAMPLES = 64


class TokenCounts(NamedTuple):
    """Two numbers for each sample of a dataset."""

    lengths: Integers
    terms: Integers
    """How many terms it adds to the mean that is the loss."""


def shifts_labels(model: nn.Module, section: DynamicBatching) -> bool:
    """Whether the loss leaves out a sample's first token, as in transformers' causal models."""
    if section.shifted_labels is not None:
        return section.shifted_labels
    names = (kind.__name__ for module in model.modules() for kind in type(module).__mro__)
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def count_tokens(sample: Any, is_shifted: bool) -> tuple[int, int]:
    """The sample's length, and its terms in the loss."""
    tokens, labels, mask = sample, None, None
    if isinstance(sample, Mapping):
        tokens = sample.get("input_ids", next(filter(_is_sequence, sample.values()), None))
        labels = next((sample[key] for key in _LABEL_KEYS if key in sample), None)
        mask, is_shifted = sample.get("attention_mask"), is_shifted and "shift_labels" not in sample
    elif _is_record(sample):
        tokens, labels = sample[0], sample[1] if len(sample) > 1 else None
    if not _is_sequence(tokens):
        raise ConfigError(
            f"dynamic_batching finds no tokens in a sample of the type {type(sample).__name__}. A "
            "sample must be a sequence, a pair (tokens, labels), or a dict with input_ids."
        )
    if labels is None:
        attended = len(tokens) if mask is None else int(np.count_nonzero(mask))
        return len(tokens), max(0, attended - is_shifted)
    if not _is_sequence(labels):
        return len(tokens), 1
    labels = torch.as_tensor(labels)
    if labels.is_floating_point():
        return len(tokens), len(tokens) if len(labels) == len(tokens) else 1
    return len(tokens), int((labels[int(is_shifted) :] != IGNORED_LABEL).sum())


def measure(
    dataset: Any,
    section: DynamicBatching,
    is_shifted: bool,
    coordinator: Coordinator,
    lengths: Integers | None = None,
) -> TokenCounts:
    """The counts of the whole dataset, reading no more of it than is needed. Collective."""
    folder = section.metrics_path
    terms_name = "shifted_loss_terms" if is_shifted else "loss_terms"
    if lengths is None:
        lengths = kept_metric(section, "seqlen", dataset, coordinator)
    terms = kept_metric(section, terms_name, dataset, coordinator)
    if lengths is not None and terms is None:
        is_plain = all(coordinator.run(partial(_counts_every_token, dataset, is_shifted)))
        terms = np.maximum(lengths - is_shifted, 0) if is_plain else None
    if lengths is not None and terms is not None:
        return TokenCounts(lengths, terms)

    def count(indices: range) -> list[tuple[int, int]]:
        return [count_tokens(dataset[index], is_shifted) for index in indices]

    measured = TokenCounts(*in_shares(count, len(dataset), 2, coordinator).T)
    with coordinator.failing_together():
        if folder and coordinator.rank == 0:
            write_rows(_metric_file(folder, terms_name), measured.terms)
            if lengths is None:
                write_rows(_metric_file(folder, "seqlen"), measured.lengths)
    return measured if lengths is None else TokenCounts(lengths, measured.terms)


def _metric_file(folder: Path, name: str) -> Path:
    return folder / name / f"{name}_sample_to_metric"


def pad_samples(samples: list[Any]) -> Any:
    """Collate samples of different lengths. Labels are padded with -100, and all else with 0."""
    first = samples[0]
    if isinstance(first, Mapping):
        batch = {key: _pad([each[key] for each in samples], key in _LABEL_KEYS) for key in first}
        if "input_ids" in first and "attention_mask" not in first:
            ones = [torch.ones(len(each["input_ids"]), dtype=torch.long) for each in samples]
            batch["attention_mask"] = _pad(ones, is_label=False)
        return batch
    if _is_record(first):
        return [_pad(field, index == 1) for index, field in enumerate(zip(*samples, strict=True))]
    return _pad(samples, is_label=False)


def _pad(values: Sequence[Any], is_label: bool) -> Any:
    if not _is_sequence(values[0]):
        return default_collate(list(values))
    tensors = [torch.as_tensor(value) for value in values]
    filler = IGNORED_LABEL if is_label and not tensors[0].is_floating_point() else 0
    return pad_sequence(tensors, batch_first=True, padding_value=filler)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple) and not (value and isinstance(value[0], str))


def _is_record(sample: Any) -> bool:
    """Whether it is a tuple of fields, and not a list of tokens."""
    if not isinstance(sample, list | tuple) or not sample:
        return False
    return not isinstance(sample[0], Number)


def kept_metric(
    section: DynamicBatching, name: str, dataset: Any, coordinator: Coordinator
) -> Integers | None:
    """A metric that every rank finds in `metrics_path`. Collective."""
    folder = section.metrics_path
    if not folder or not all(coordinator.exchange(IndexedRows.exists(_metric_file(folder, name)))):
        return None
    with coordinator.failing_together():
        values = IndexedRows(_metric_file(folder, name)).values.astype(np.int64)
        if len(values) != len(dataset):
            raise ConfigError(
                f"{folder} has the lengths of {len(values)} samples, but the dataset has "
                f"{len(dataset)}. Give dynamic_batching another metrics_path, or empty that one."
            )
    return values


def _counts_every_token(dataset: Any, is_shifted: bool) -> bool:
    """Whether samples from all over the dataset have no label that the loss ignores."""
    for index in range(0, len(dataset), max(1, len(dataset) // _PROBED_SAMPLES)):
        try:
            length, terms = count_tokens(dataset[index], is_shifted)
        except ConfigError:  # only the collate function knows its tokens
            return True
        if terms != max(0, length - is_shifted):
            return False
    return True


def in_shares(
    work: Callable[[range], list[Any]], length: int, width: int, coordinator: Coordinator
) -> Integers:
    """`width` numbers for each sample. Each rank works out those of its share. Collective."""
    numbers, ranks = np.empty((length, width), np.int64), coordinator.size
    with coordinator.without_timeout():
        for start in range(0, length, _SAMPLES_PER_EXCHANGE):
            stop = min(start + _SAMPLES_PER_EXCHANGE, length)
            parts = coordinator.run(partial(work, range(start + coordinator.rank, stop, ranks)))
            for rank, part in enumerate(parts):
                numbers[start + rank : stop : ranks] = np.reshape(part, (-1, width))
    return numbers
