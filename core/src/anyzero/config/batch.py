"""train_batch_size = micro-batch size x accumulation steps x ranks. Any two give the third."""

from dataclasses import dataclass

from anyzero.config.schema import Config
from anyzero.errors import ConfigError


@dataclass(frozen=True)
class BatchSizes:
    """The three batch sizes of a job, with those that the config left out worked out."""

    total: int
    micro: int
    accumulation_steps: int

    @staticmethod
    def resolve(config: Config, ranks: int) -> "BatchSizes":
        """`ranks` counts those that have different samples."""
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
        return BatchSizes(total, micro, steps)


def _gives_all(config: Config) -> bool:
    return bool(config.train_micro_batch_size_per_gpu and config.gradient_accumulation_steps)


def describe_ranks(config: Config) -> str:
    """The numbers of ranks that satisfy the sizes given. It is an error if there is none."""
    total, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    steps = config.gradient_accumulation_steps
    if total is None:
        return "any number"
    most, left_over = divmod(total, (micro or 1) * (steps or 1))
    if left_over:
        raise ConfigError(
            f"The batch sizes disagree: train_batch_size is {total}, but "
            "train_micro_batch_size_per_gpu * gradient_accumulation_steps * ranks is "
            f"{micro or 'any'} * {steps or 'any'} * ranks, which no number of ranks makes {total}. "
            "Change one of them, or leave train_batch_size out to have it worked out."
        )
    return str(most) if (micro and steps) or most == 1 else f"any divisor of {most}"
