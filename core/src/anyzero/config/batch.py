"""train_batch_size = micro-batch size x accumulation steps x ranks. Any two give the third."""

import math
from dataclasses import dataclass

from anyzero.config import elasticity
from anyzero.config.schema import Config
from anyzero.errors import ConfigError, warn

_KEYS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


@dataclass(frozen=True)
class BatchSizes:
    """The three batch sizes of a job, with those that the config left out worked out."""

    total: int
    micro: int
    accumulation_steps: int
    ranks: int
    """Those that have different samples."""

    @staticmethod
    def resolve(config: Config, ranks: int, may_be_uneven: bool = False) -> "BatchSizes":
        """If micro-batches `may_be_uneven`, the ranks need not divide the batch."""
        if config.elasticity.enabled:
            return _elastic_sizes(config, ranks)
        total = config.train_batch_size
        micro = config.train_micro_batch_size_per_gpu
        steps = config.gradient_accumulation_steps
        if total is None:
            if micro is None:
                raise ConfigError(
                    "The config must give train_batch_size or train_micro_batch_size_per_gpu "
                    'as a number. "auto" is for a client, such as transformers, to fill in.'
                )
            total = micro * (steps or 1) * ranks
        if may_be_uneven and not _gives_all(config):
            if micro:
                return BatchSizes.holding(total, micro, ranks)
            steps = steps or 1
            return BatchSizes(total, math.ceil(total / (steps * ranks)), steps, ranks)
        micro = micro or max(1, total // ((steps or 1) * ranks))
        steps = steps or max(1, total // (micro * ranks))
        if total == micro * steps * ranks * config.tensor_parallel.size and _gives_all(config):
            total = micro * steps * ranks  # clients count a tensor group's batch for each rank
        if total != micro * steps * ranks:
            raise ConfigError(
                f"The batch sizes disagree: train_batch_size is {total}, but "
                "train_micro_batch_size_per_gpu * gradient_accumulation_steps * ranks is "
                f"{micro} * {steps} * {ranks} = {micro * steps * ranks}. "
                "Change one of them, or leave train_batch_size out to have it worked out."
            )
        return BatchSizes(total, micro, steps, ranks)

    @staticmethod
    def holding(total: int, micro: int, ranks: int) -> "BatchSizes":
        """With the fewest accumulation steps for which no micro-batch is larger than `micro`."""
        return BatchSizes(total, micro, math.ceil(total / (micro * ranks)), ranks)


def _elastic_sizes(config: Config, ranks: int) -> BatchSizes:
    section = config.elasticity
    given = [key for key in _KEYS if getattr(config, key)]
    if given and not section.ignore_non_elastic_batch_info:
        raise elasticity.ElasticityConfigError(
            f"The elasticity section chooses the batch sizes, but the config gives "
            f"{' and '.join(given)}. Leave that out, or set "
            "elasticity.ignore_non_elastic_batch_info to have it replaced."
        )
    elasticity.require_schedulers_section(section)
    batch = elasticity.batch_for(section, ranks)
    micro = elasticity.micro_batch_for(section, batch, ranks)
    if not batch.size or batch.size % (micro * ranks):
        raise elasticity.ElasticityIncompatibleWorldSize(
            f"The elasticity section has no batch for {ranks} ranks. Raise max_train_batch_size, "
            f"or use one of these numbers: {elasticity.preferred_batch(section).ranks}."
        )
    sizes = BatchSizes.holding(batch.size, micro, ranks)
    steps = sizes.accumulation_steps
    has_other_micro = config.train_micro_batch_size_per_gpu not in (None, micro)
    if has_other_micro or config.gradient_accumulation_steps not in (None, steps):
        warn(
            f"The elasticity section replaces the config's sizes with a micro-batch of {micro} and "
            f"{steps} accumulation steps. A script or a trainer that loads its own data must be "
            "given those, or its batch will be another."
        )
    return sizes


def allows_ranks(config: Config, world_size: int) -> bool:
    """Whether a job of that many ranks can run the config, without a change to its batch.

    Under `checkpoint.auto_dir`, it assumes that the script passes `training_data=`.
    """
    sizes = config.parallel_sizes
    ranks, rest = divmod(world_size, math.prod(n for axis, n in sizes.items() if axis != "ep"))
    if rest or not ranks or ranks * sizes.get("sp", 1) % sizes.get("ep", 1):
        return False
    if config.elasticity.enabled:
        return ranks in elasticity.preferred_batch(config.elasticity).ranks
    if config.train_batch_size is None:
        return True
    try:
        BatchSizes.resolve(config, ranks, may_be_uneven=config.has_resumable_loader)
    except ConfigError:
        return False
    return True


def _gives_all(config: Config) -> bool:
    return bool(config.train_micro_batch_size_per_gpu and config.gradient_accumulation_steps)


def describe_ranks(config: Config) -> str:
    """The numbers of ranks that satisfy the sizes given. It is an error if there is none."""
    total, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    steps = config.gradient_accumulation_steps
    if config.elasticity.enabled:
        return ", ".join(map(str, elasticity.preferred_batch(config.elasticity).ranks)) or "none"
    if total is None:
        return "any number"
    if config.has_resumable_loader and not _gives_all(config):
        return "any number, with training_data="
    most, left_over = divmod(total, (micro or 1) * (steps or 1))
    if left_over:
        raise ConfigError(
            f"The batch sizes disagree: train_batch_size is {total}, but "
            "train_micro_batch_size_per_gpu * gradient_accumulation_steps * ranks is "
            f"{micro or 'any'} * {steps or 'any'} * ranks, which no number of ranks makes {total}. "
            "Change one of them, or leave train_batch_size out to have it worked out."
        )
    return str(most) if (micro and steps) or most == 1 else f"any divisor of {most}"
