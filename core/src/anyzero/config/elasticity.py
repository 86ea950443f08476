"""The `elasticity` section: it chooses a batch size that many numbers of ranks divide."""

import json
import math
import os
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import Field, model_validator

from anyzero.config.section import Amount, AmountHint, Count, Section, validate
from anyzero.errors import ConfigError

# fmt: off
_HIGHLY_COMPOSITE = (  # each has more divisors than any smaller number
    1, 2, 4, 6, 12, 24, 36, 48, 60, 120, 180, 240, 360, 720, 840, 1260, 1680, 2520, 5040, 7560,
    10080, 15120, 20160, 25200, 27720, 45360, 50400, 55440, 83160, 110880, 166320, 221760, 277200,
    332640, 498960, 554400, 665280, 720720,
)
# fmt: on
_SCHEDULERS_VARIABLE = "DEEPSPEED_ELASTICITY_CONFIG"


class ElasticityError(ConfigError):
    """The `elasticity` section gives no batch size."""


class ElasticityConfigError(ElasticityError):
    """The `elasticity` section is missing, or has a bad value."""


class ElasticityIncompatibleWorldSize(ElasticityError):
    """The `elasticity` section does not allow this number of ranks."""


class Elasticity(Section):
    """The `elasticity` section."""

    enabled: bool = False
    """Choose the three batch sizes, so that the batch is the same on many numbers of ranks."""
    max_train_batch_size: Count = 2000
    """The largest batch that may be chosen. It must be given."""
    micro_batch_sizes: list[Count] = Field(default=[2, 4, 6], min_length=1)
    """The micro-batch sizes that may be chosen. It must be given."""
    min_gpus: Count = 1
    """The fewest ranks that the batch should suit."""
    max_gpus: Count = 10000
    """The most ranks that the batch should suit."""
    prefer_larger_batch: bool = True
    """Of batches that suit equally many numbers of ranks, take the largest, not the smallest."""
    ignore_non_elastic_batch_info: bool = False
    """Replace the config's own batch sizes. Without it, to give one is an error."""
    version: Amount = 0.2
    """0.1 counts ranks. 0.2 counts whole hosts, and finds another batch for other numbers."""
    num_gpus_per_node: Count = 1
    """The ranks on each host, for version 0.2."""
    model_parallel_size: Count = 1
    """The ranks that share one copy of the model, for version 0.2."""
    min_time: AmountHint = None

    @model_validator(mode="after")
    def _check(self) -> "Elasticity":
        if not self.enabled:
            return self
        for key in ("max_train_batch_size", "micro_batch_sizes"):
            if key not in self.model_fields_set:
                raise ValueError(f"Input should give {key}")
        if self.max_gpus < self.min_gpus:
            raise ValueError("Input should have a min_gpus that is not above max_gpus")
        if self.version not in (0.1, 0.2):
            raise ValueError("Input should have the version 0.1 or 0.2")
        if self.version == 0.1 and self.model_parallel_size > 1:
            raise ValueError("Input should have the version 0.2, for model_parallel_size")
        if self.num_gpus_per_node % self.model_parallel_size:
            raise ValueError(
                "Input should have a model_parallel_size that divides num_gpus_per_node"
            )
        if max(self.micro_batch_sizes) > self.max_train_batch_size // self.replicas_per_host:
            raise ValueError(
                "Input should have a max_train_batch_size that holds the largest of "
                "micro_batch_sizes on every rank of one host"
            )
        return self

    @property
    def replicas_per_host(self) -> int:
        return self.num_gpus_per_node // self.model_parallel_size if self.version == 0.2 else 1


class ElasticBatch(NamedTuple):
    """A batch size, and the numbers of ranks with different samples that it suits."""

    size: int
    ranks: list[int]


def preferred_batch(section: Elasticity) -> ElasticBatch:
    """The batch that suits the most numbers of ranks. It does not depend on the present number."""
    micros, replicas = section.micro_batch_sizes, section.replicas_per_host
    per_host = section.num_gpus_per_node if section.version == 0.2 else 1
    limit = section.max_train_batch_size // replicas
    fewest = section.min_gpus // per_host
    most = section.max_gpus // per_host or limit // min(micros)

    def hosts_for(size: int) -> list[int]:
        counts = {n for micro in micros if size % micro == 0 for n in _divisors(size // micro)}
        return sorted(count for count in counts if fewest <= count <= most)

    candidates = [_grown(base, limit) for base in (*micros, math.lcm(*micros))]
    direction = 1 if section.prefer_larger_batch else -1
    size = max(candidates, key=lambda size: (len(hosts_for(size)), direction * size))
    if not (hosts := hosts_for(size)) and not section.prefer_larger_batch:
        size = min(micros)
    return ElasticBatch(size * replicas, [count * replicas for count in hosts])


def batch_for(section: Elasticity, ranks: int) -> ElasticBatch:
    """The preferred batch. If that does not suit these ranks, version 0.2 finds one that does."""
    preferred = preferred_batch(section)
    if section.version == 0.1 or ranks // section.model_parallel_size in preferred.ranks:
        return preferred
    # In floating point, since DeepSpeed's rounding decides the answer for a part of a host.
    replicas = ranks / section.num_gpus_per_node * section.replicas_per_host
    rounds = [micro * replicas for micro in section.micro_batch_sizes]
    sizes = [math.floor(section.max_train_batch_size / each) * each for each in rounds]
    size = max(sizes) if section.prefer_larger_batch else min(sizes)
    return ElasticBatch(int(size), [int(replicas)])


def micro_batch_for(section: Elasticity, batch: ElasticBatch, ranks: int) -> int:
    """The largest micro-batch size with which that many ranks make up the batch."""
    fitting = fitting_micro_batches(section, batch.size, ranks)
    if ranks not in batch.ranks or not fitting:
        raise ElasticityIncompatibleWorldSize(
            f"The elasticity section does not allow {ranks} ranks with different samples. "
            f"Its batch of {batch.size} suits these numbers: {batch.ranks}."
        )
    return max(fitting)


def fitting_micro_batches(section: Elasticity, size: int, ranks: int) -> list[int]:
    return [micro for micro in section.micro_batch_sizes if size // ranks % micro == 0]


def require_schedulers_section(section: Elasticity) -> None:
    """A scheduler may say which section it chose the number of ranks by. Raise if ours differs."""
    if not (text := os.environ.get(_SCHEDULERS_VARIABLE)):
        return
    try:
        theirs = validate(Elasticity, json.loads(text))
    except (ValueError, ConfigError) as error:
        raise ElasticityConfigError(f"{_SCHEDULERS_VARIABLE} cannot be read: {error}") from None
    for key in ("max_train_batch_size", "micro_batch_sizes", "version"):
        if getattr(section, key) != getattr(theirs, key):
            raise ElasticityConfigError(
                f"elasticity.{key} is {getattr(section, key)}, but by {_SCHEDULERS_VARIABLE} the "
                f"scheduler has planned with {getattr(theirs, key)}. Give both the same section."
            )


def _grown(base: int, limit: int) -> int:
    """The base, times the largest highly composite number that keeps it within the limit."""
    return base * max((n for n in _HIGHLY_COMPOSITE if base * n <= limit), default=1)


def _divisors(number: int) -> Iterable[int]:
    for small in range(1, math.isqrt(number) + 1):
        if number % small == 0:
            yield from (small, number // small)
