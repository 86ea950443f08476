"""What the tuner must leave as it is, so that the job learns and saves what it would have."""

from collections.abc import Iterator

import torch.distributed as dist

from anyzero._torch_private import NormWithRunningStatistics
from anyzero.config.schema import ActivationCheckpointing
from anyzero.engine.activations.blocks import modules_to_recompute, recomputes_by_itself
from anyzero.engine.trials import Job
from anyzero.errors import ConfigError
from anyzero.optim.classes.one_bit import OneBitOptimizer

_MOST_NARROW_TERMS = 32  # a longer sum in bf16 loses much of each new term


def check_tunable(job: Job) -> None:
    """Raise if trials could not tell how the job will run."""
    if job.coordinator.size != dist.get_world_size():
        raise ConfigError("`anyzero tune` cannot tune an engine that has only some of the ranks.")
    data = job.config.data_efficiency
    growing = {
        "curriculum_learning": data.curriculum or job.config.curriculum_learning.enabled,
        "random_ltd": data.random_ltd,
    }
    if key := next((key for key, is_on in growing.items() if is_on), None):
        raise ConfigError(
            f"With {key}, the first steps are the smallest, so a config that fits in a trial may "
            "run out of memory later. Switch it off to tune, and on again in the result."
        )


def kept_choices(job: Job) -> dict[str, str]:
    """For each choice that must stay, why."""
    return {choice: reason for choices, reason in _reasons(job) for choice in choices}


def most_accumulation(job: Job) -> int | None:
    """The most micro-batches in a step, if their gradients add up in 16 bits."""
    if job.config.grad_accum_dtype == "fp32":
        return None
    return max(_MOST_NARROW_TERMS, job.batch_sizes.accumulation_steps)


def _reasons(job: Job) -> Iterator[tuple[list[str], str]]:
    config, zero, sizes = job.config, job.config.zero_optimization, job.batch_sizes
    if job.has_own_mesh or job.shape.size_of(["pp"]) > 1 or config.pipeline.split:
        yield ["mesh"], "the script is written for this one"
    if config.gradient_allreduce_op == "sum":
        yield ["mesh"], "gradients are summed, so their size depends on the number of replicas"

    norms = (m for m in job.model.modules() if isinstance(m, NormWithRunningStatistics))
    if any("BatchNorm" in type(norm).__name__ for norm in norms):
        yield ["micro-batch", "mesh"], "the model has batch norms, whose results depend on it"
    if config.elasticity.enabled or config.data_efficiency.dynamic_batching:
        yield ["micro-batch", "mesh"], "another section of the config chooses the batches"
    if sizes.total % sizes.ranks:
        yield ["micro-batch", "mesh"], "the ranks do not divide the global batch"

    if zero.zero_quantized_nontrainable_weights:
        yield ["mesh"], "another would round the frozen weights differently"
    # Below stage 3, for one, a script that saves its model's parameters would get rounded ones.
    if zero.zero_quantized_weights or zero.zero_quantized_gradients:
        yield ["stage", "mesh"], "it decides what the quantised collectives round"
    if isinstance(job.optimizer, OneBitOptimizer):
        yield ["stage", "offload", "mesh"], "a 1-bit optimizer needs it"

    if recomputes_by_itself(job.model):
        yield ["recomputation"], "the script has switched on the model's own"
    else:
        try:
            modules_to_recompute(job.model, ActivationCheckpointing(recompute_blocks=True))
        except ConfigError:
            yield ["recomputation"], "the model has no blocks that anyzero can recompute"
