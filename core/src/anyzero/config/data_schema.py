"""The `data_efficiency` section, and the older `curriculum_learning`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from anyzero.config.reader import is_comment
from anyzero.config.section import (
    AnyHint,
    Count,
    Index,
    NotBuiltMark,
    OptionalLocation,
    Section,
    says_enabled,
)

_IN_ANY_CASE = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)


def _require(section: Section, *keys: str, prefix: str = "") -> None:
    if missing := [prefix + key for key in keys if key not in section.model_fields_set]:
        raise ValueError(f"Input should give {' and '.join(missing)}")


class ScheduleShape(Section):
    """A curriculum's `schedule_config`."""

    total_curriculum_step: Count = 1
    """For `fixed_linear` and `fixed_root`: the step at which the difficulty reaches its maximum."""
    difficulty_step: Count = 1
    """For those two: each difficulty is rounded down to a multiple of it."""
    root_degree: Annotated[float, Field(gt=0)] = 1
    """For `fixed_root`: 2 makes the difficulty grow as the square root of the step."""
    difficulty: list[float | int] = Field(default=[])
    """For `fixed_discrete`: the difficulties, in turn."""
    max_step: list[int] = Field(default=[])
    """For `fixed_discrete`: the last step of each difficulty but the final one."""


class Schedule(Section):
    """How a difficulty grows with the steps."""

    min_difficulty: float | int = 0
    """The difficulty to start from."""
    max_difficulty: float | int = 0
    """The difficulty to end at."""
    schedule_type: Literal["fixed_linear", "fixed_root", "fixed_discrete", "custom"] = "custom"
    """How it grows. `custom` takes a function from the script."""
    schedule_config: ScheduleShape = ScheduleShape()

    def check(self, prefix: str = "") -> None:
        _require(self, "min_difficulty", "max_difficulty", "schedule_type", prefix=prefix)
        shape, prefix = self.schedule_config, f"{prefix}schedule_config."
        if self.schedule_type == "fixed_discrete":
            _require(shape, "difficulty", "max_step", prefix=prefix)
            if not len(shape.difficulty) == len(shape.max_step) + 1 > 1:
                raise ValueError(
                    f"Input should have one more {prefix}difficulty than {prefix}max_step, and "
                    "two at least"
                )
        elif self.schedule_type != "custom":
            _require(shape, "total_curriculum_step", "difficulty_step", prefix=prefix)
            if self.schedule_type == "fixed_root":
                _require(shape, "root_degree", prefix=prefix)


class _Switch(Section):
    """A base of its own, which makes `enabled` the first key of a section."""

    enabled: bool = False
    """Follow a schedule of difficulties, for the model or the script to act on."""


class LegacyCurriculum(Schedule, _Switch):
    """The `curriculum_learning` section at the top of the config."""

    curriculum_type: str = ""
    """With `seqlen`, each forward in training gets the difficulty as `curriculum_seqlen=`."""

    @model_validator(mode="after")
    def _check(self) -> "LegacyCurriculum":
        if self.enabled:
            self.check()
            _require(self, "curriculum_type")
        return self


class Metric(Schedule):
    """One of `curriculum_metrics`."""

    difficulty_type: Literal["value", "percentile"] = "value"
    clustering_type: str = "schedule_based"
    index_to_sample_path: OptionalLocation = None
    index_to_metric_path: OptionalLocation = None

    @property
    def chooses_samples(self) -> bool:
        return self.clustering_type != "single_cluster"

    def check(self, prefix: str = "") -> None:
        super().check(prefix)
        if self.chooses_samples and not self.index_to_sample_path:
            raise ValueError(f"Input should give {prefix}index_to_sample_path")
        is_by_value = self.difficulty_type == "value"
        if self.chooses_samples and is_by_value and not self.index_to_metric_path:
            raise ValueError(f"Input should give {prefix}index_to_metric_path")
        if not is_by_value and self.max_difficulty < 1:
            raise ValueError(f"Input should have a {prefix}max_difficulty of 1 or more")


class CurriculumSampling(Section):
    """The `curriculum_learning` section of `data_sampling`."""

    enabled: bool = False
    """Draw each batch of `training_data=` from the samples that are easy enough so far."""
    curriculum_metrics: dict[str, Metric] = Field(default={})
    """Each metric's schedule and index files, by its name."""
    data_cluster_path: AnyHint = None


class DynamicBatching(Section):
    """The `dynamic_batching` section. The batch sizes then count packs, and not samples."""

    enabled: bool = False
    """Put samples into packs by their number of tokens."""
    max_tokens: Count = 1
    """The most tokens in a pack. It must be given."""
    min_batch_size: Index = 1
    """The fewest samples in a pack."""
    max_batch_size: Count | None = None
    """The most samples in a pack."""
    sequence_picking_order: Literal["random", "seqlen", "dataloader"] = "random"
    """Packs of similar lengths in a random order, the shortest first, or the dataset's order."""
    lr_scaling_method: Annotated[Literal["linear", "sqrt", "none"], _IN_ANY_CASE] = "linear"
    """How DeepSpeed's own entry point scales the learning rate with a step's samples."""
    shifted_labels: bool | None = None
    """Whether the loss leaves out each sample's first token. By default, the model tells."""
    metrics_path: OptionalLocation = None
    """A folder that keeps the samples' lengths, so that they are measured only once."""
    verbose: bool = False
    """Log the number of packs and their padding."""


class DataSampling(Section):
    """The `data_sampling` section."""

    enabled: bool = True
    """`false` switches off all that is in it."""
    num_epochs: Count = 1000
    """A curriculum ends after drawing this many times the dataset's length."""
    num_workers: Index = 0
    """The processes that load samples for each rank."""
    pin_memory: bool = False
    """Put each micro-batch in pinned memory."""
    curriculum_learning: CurriculumSampling = CurriculumSampling()
    dynamic_batching: DynamicBatching = DynamicBatching()


class KeptTokensShape(Section):
    """The `schedule_config` of `random_ltd_schedule`."""

    require_steps: Count = 1
    """The step at which `max_value` is reached."""
    seq_per_step: Count = 1
    """The number of tokens is rounded down to a multiple of it."""


class KeptTokensSchedule(Section):
    """The `random_ltd_schedule` section."""

    min_value: Count = 1
    """How many tokens of a sequence a layer keeps at first."""
    max_value: Count = 1
    """How many it keeps in the end: the length of the sequences."""
    schedule_type: Literal["fixed_linear"] = "fixed_linear"
    """How the number grows."""
    schedule_config: KeptTokensShape = KeptTokensShape()


class RandomLtd(Section):
    """The `random_ltd` section: random layerwise token dropping."""

    enabled: bool = False
    """In training, chosen layers see only a random share of the tokens, which grows."""
    random_ltd_layer_id: list[Index] = Field(default=[])
    """Which of the layers that `convert_to_random_ltd` finds drop tokens."""
    random_ltd_layer_num: Index = 0
    """How many that is."""
    total_layer_num: Index = 0
    """How many layers the model has, for the count of the tokens that they have seen."""
    model_type: Literal["decoder", "encoder"] = "decoder"
    """Whether attention is causal."""
    model_mask_name: str | None = None
    """The name of the layers' argument that holds the attention mask."""
    hidden_state_order: Literal["batch_seq_dim", "seq_batch_dim"] = "batch_seq_dim"
    """The dimensions of the layers' input."""
    random_ltd_schedule: KeptTokensSchedule = KeptTokensSchedule()
    layer_token_lr_schedule: Annotated[
        Any, NotBuiltMark("a learning rate by the layers' tokens", says_enabled)
    ] = None
    global_batch_size: AnyHint = None
    micro_batch_size: AnyHint = None

    def check(self, prefix: str = "") -> None:
        keys = "random_ltd_layer_id", "random_ltd_layer_num", "total_layer_num"
        _require(self, *keys, prefix=prefix)
        if len(set(self.random_ltd_layer_id)) != self.random_ltd_layer_num:
            raise ValueError(
                f"Input should have as many {prefix}random_ltd_layer_id as random_ltd_layer_num"
            )
        self.check_schedule(prefix)

    def check_schedule(self, prefix: str = "") -> None:
        schedule, prefix = self.random_ltd_schedule, f"{prefix}random_ltd_schedule."
        _require(schedule, "min_value", "max_value", prefix=prefix)
        shape, prefix = schedule.schedule_config, f"{prefix}schedule_config."
        _require(shape, "require_steps", "seq_per_step", prefix=prefix)


class DataRouting(Section):
    """The `data_routing` section."""

    enabled: bool = True
    """`false` switches off all that is in it."""
    random_ltd: RandomLtd = RandomLtd()


class DataEfficiency(Section):
    """The `data_efficiency` section."""

    enabled: bool = False
    """Make the keys below take effect."""
    seed: Index = 1234
    """It decides the order of the samples."""
    data_sampling: DataSampling = DataSampling()
    data_routing: DataRouting = DataRouting()

    @property
    def is_sampling(self) -> bool:
        is_given = "data_sampling" in self.model_fields_set
        return self.enabled and is_given and self.data_sampling.enabled

    @property
    def curriculum(self) -> CurriculumSampling | None:
        """This part, and each of the next two, is `None` unless it takes effect."""
        part = self.data_sampling.curriculum_learning
        return part if self.is_sampling and part.enabled else None

    @property
    def dynamic_batching(self) -> DynamicBatching | None:
        part = self.data_sampling.dynamic_batching
        return part if self.is_sampling and part.enabled else None

    @property
    def random_ltd(self) -> RandomLtd | None:
        part = self.data_routing.random_ltd
        return part if self.enabled and self.data_routing.enabled and part.enabled else None

    @model_validator(mode="after")
    def _check(self) -> "DataEfficiency":
        if self.curriculum and self.dynamic_batching:
            raise ValueError(
                "Input should switch on curriculum_learning or dynamic_batching, and not both"
            )
        if self.dynamic_batching:
            _require(self.dynamic_batching, "max_tokens", prefix="data_sampling.dynamic_batching.")
        if self.curriculum:
            prefix = "data_sampling.curriculum_learning.curriculum_metrics"
            if not self.curriculum.curriculum_metrics:
                raise ValueError(f"Input should give {prefix}")
            for name, metric in self.curriculum.curriculum_metrics.items():
                metric.check(f"{prefix}.{name}.")
        if self.random_ltd:
            self.random_ltd.check("data_routing.random_ltd.")
        return self

    def warnings(self) -> Iterator[str]:
        """About the keys that were given, and have no effect."""
        sampling, routing = self.data_sampling, self.data_routing
        for path, part, in_effect in (
            ("data_sampling.curriculum_learning", sampling.curriculum_learning, self.curriculum),
            ("data_sampling.dynamic_batching", sampling.dynamic_batching, self.dynamic_batching),
            ("data_routing.random_ltd", routing.random_ltd, self.random_ltd),
        ):
            if part.enabled and not in_effect:
                switch = f"{path.partition('.')[0]}.enabled" if self.enabled else "enabled"
                yield (
                    f"The config key 'data_efficiency.{path}' has no effect, because "
                    f"data_efficiency.{switch} is not true."
                )
        for name, metric in sampling.curriculum_learning.curriculum_metrics.items():
            for key in (*(metric.model_extra or ()), *(metric.schedule_config.model_extra or ())):
                if not is_comment(key):
                    yield f"The config key {key!r} of the curriculum's metric {name!r} is ignored."
