"""Make sense of the several forms that `initialize`'s arguments can take."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from anyzero.config import BatchSizes, Config, ConfigSource
from anyzero.errors import ConfigError
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.mesh import Mesh
from anyzero.optim.from_config.factory import build_optimizer
from anyzero.optim.optimizer import ShardedOptimizer, has_lost_its_state
from anyzero.optim.probe.needs import require_steppable


def one_config(args: Any, *given: ConfigSource | None) -> ConfigSource:
    passed = next((source for source in given if source is not None), None)
    in_args = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    if passed is not None and in_args is not None and passed != in_args:
        raise ConfigError("Both config= and args.deepspeed_config give a config. Keep one.")
    if (source := in_args if passed is None else passed) is None:
        raise ConfigError("initialize needs config=, a dict or a path, or args.deepspeed_config.")
    return source


def choose_optimizer(
    given: Any, model: nn.Module, parameters: Iterable[Any] | None, config: Config
) -> Optimizer | None:
    parameters = model.parameters() if parameters is None else parameters
    if given is None and not config.optimizer.model_fields_set:
        return None
    if isinstance(given, ShardedOptimizer) or has_lost_its_state(given):
        raise ConfigError(
            "optimizer= belongs to another engine, which has its state. Pass a new torch "
            "optimizer, and carry the state over in a checkpoint."
        )
    if given is None:
        optimizer = build_optimizer(config, list(parameters), model)
    else:
        optimizer = given(list(parameters)) if callable(given) else given
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"optimizer= must be a torch optimizer, not {type(optimizer).__name__}.")
    require_steppable(optimizer, torch.device(get_accelerator().current_device_name()))
    return optimizer


def data_loader(
    dataset: Dataset[Any] | None,
    collate_fn: Callable[[list[Any]], Any] | None,
    batch_sizes: BatchSizes,
    config: Config,
    mesh: Mesh,
) -> DataLoader[Any] | None:
    if dataset is None:
        return None
    if isinstance(dataset, IterableDataset):
        raise ConfigError("training_data= needs a dataset with a length. Load a stream yourself.")
    return DataLoader(
        dataset,
        batch_sizes.micro,
        sampler=DistributedSampler(dataset, mesh.data_size, mesh.data_rank),
        collate_fn=collate_fn,
        drop_last=config.dataloader_drop_last,
    )
