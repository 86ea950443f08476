"""Choose the order of a dataset's samples from the config, and check that all ranks agree on it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from anyzero._text import log_line
from anyzero.config import BatchSizes, Config
from anyzero.engine.data.curriculum import Curriculum
from anyzero.engine.data.index_files import Integers
from anyzero.engine.data.loader import Source
from anyzero.engine.data.order import Order, Shuffled
from anyzero.engine.data.packing import TokenPacks
from anyzero.engine.data.tokens import measure, pad_samples, shifts_labels
from anyzero.errors import ConfigError
from anyzero.mesh.coordinator import Coordinator

_SAME_DATA = "Give every rank the whole dataset, and the same config: the loader divides the data."


def make_source(
    dataset: Any,
    collate_fn: Callable[[list[Any]], Any] | None,
    model: nn.Module,
    config: Config,
    sizes: BatchSizes,
    coordinator: Coordinator,
    lengths: Integers | None = None,
    chosen: Sequence[int] | None = None,
) -> Source:
    """Collective. Batches by token count may be given the `lengths`, and use `chosen` samples."""
    efficiency = config.data_efficiency
    keys = f"train_batch_size {sizes.total}", f"data_sampling {efficiency.is_sampling}"
    coordinator.require_same([f"a dataset of {len(dataset)} samples", *keys], _SAME_DATA)
    order: Order
    if batching := efficiency.dynamic_batching:
        counts = measure(dataset, batching, shifts_labels(model, batching), coordinator, lengths)
        together = config.train_micro_batch_size_per_gpu or sizes.total
        order = packs = TokenPacks(counts, batching, efficiency.seed, together, chosen)
        collate_fn = collate_fn or pad_samples
        if batching.verbose and coordinator.rank == 0:
            log_line(f"{packs.packs_per_epoch()} packs, with {packs.padding():.1%} of padding")
    elif curriculum := efficiency.curriculum:
        epochs = efficiency.data_sampling.num_epochs
        with coordinator.failing_together():
            order = Curriculum(curriculum, len(dataset), epochs, efficiency.seed)
    else:
        order = Shuffled(len(dataset), efficiency.seed if efficiency.enabled else 0)
    facts = [f"the data's {name} {value}" for name, value in order.identity.items()]
    coordinator.require_same(facts, _SAME_DATA)
    if order.packs_per_epoch() < (sizes.total if config.dataloader_drop_last else 1):
        raise ConfigError(
            f"The dataset's {len(dataset)} samples make no batch. Give it more, or make "
            "train_batch_size smaller, or switch off dataloader_drop_last."
        )
    is_scaled = batching and "lr_scaling_method" in batching.model_fields_set
    rate_scaling = batching.lr_scaling_method if batching and is_scaled else "none"
    return Source(dataset, order, collate_fn, rate_scaling)
