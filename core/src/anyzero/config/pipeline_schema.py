"""The `pipeline` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from anyzero.config.section import AnyHint, Count, Index, Section
from anyzero.errors import ConfigError, warn


def _way_to_split(given: Any) -> Any:
    if isinstance(given, bool):
        return "auto" if given else None
    are_names = isinstance(given, list | tuple) and all(isinstance(name, str) for name in given)
    if given not in (None, "blocks", "pp_plan") and not (given and are_names):
        raise ValueError('Input should be true, "blocks", "pp_plan" or a list of modules\' names')
    return given


def _interval(given: Any) -> Any:
    """DeepSpeed only asks whether it is above 0, so configs switch it off with `false` or -1."""
    return max(int(given), 0) if isinstance(given, int) else given


class Pipeline(Section):
    """The `pipeline` section."""

    split: Annotated[
        Literal["auto", "blocks", "pp_plan"] | tuple[str, ...] | None,
        BeforeValidator(_way_to_split),
    ] = None
    """Cut an unmodified model into stages: at its repeated `"blocks"`, at those that transformers'
    `"pp_plan"` names, or before each module in a list of names. `true` takes the plan if there is
    one, and the blocks if not."""
    stages: Index = 0
    """How many ranks `split` cuts the model over. A list of names, or `mesh=`, says it too."""
    schedule: Literal["auto", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"] = "auto"
    """The order in which each rank runs its forwards and backwards."""
    stages_per_rank: Count | None = None
    """How many stages each rank runs: 2 with `interleaved` and `zero_bubble_v`, and otherwise 1."""
    shared: tuple[str, ...] = ()
    """The modules and parameters that every stage may use."""
    send_unused: bool = False
    """Keep sending the tensors that no later stage has read so far, in case one will."""
    activation_checkpoint_interval: Annotated[Index, BeforeValidator(_interval)] = 0
    """A `PipelineModule` checkpoints its layers in runs of that many."""
    use_reentrant: Any = True
    """If it is `false`, a `PipelineModule` checkpoints with anyzero's function, which is not
    reentrant, in place of its `activation_checkpoint_func`."""

    grad_partitioned: AnyHint = None
    partition: AnyHint = None
    pipe_partitioned: AnyHint = None
    seed_layers: AnyHint = None

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("split") == "auto":
            given = given | {"split": True}  # the default would be to split nothing
        elif isinstance(given, dict) and not given.get("split"):
            # DeepSpeed never reads `stages`, so a config that was written for it may say anything.
            given = given if str(given.get("stages")).isdecimal() else given | {"stages": None}
        return Section._drop_unset(given)  # type: ignore[operator]

    @model_validator(mode="after")
    def _check_counts(self) -> "Pipeline":
        needed = {"1f1b": 1, "zero_bubble_v": 2}.get(self.schedule, self.rounds)
        if self.rounds != needed:
            raise ValueError(f"the schedule {self.schedule} needs a stages_per_rank of {needed}")
        if isinstance(self.split, tuple) and len(self.split) + 1 != self.size * self.rounds:
            raise ValueError(
                f"split makes {len(self.split) + 1} stages, but {self.size} ranks with "
                f"{self.rounds} each need {self.size * self.rounds}. Name the first module of "
                "each stage but the first"
            )
        return self

    def check_without_pipeline(self) -> None:
        """For a model that is not to be a pipeline. DeepSpeed's keys do no harm there."""
        self.refuse(
            ["schedule", "stages_per_rank", "shared", "send_unused"],
            "the model is not a pipeline. To cut it into stages, set pipeline.split.",
        )
        if self.stages > 1:
            warn("pipeline.stages has no effect by itself. To cut the model, set pipeline.split.")

    def asks_for(self, key: str) -> bool:
        """Whether the key says more than its default, or than DeepSpeed's `false` and `"best"`."""
        value, default = getattr(self, key), type(self).model_fields[key].default
        return value != default if default else bool(value) and value != "best"

    def refuse(self, keys: list[str], reason: str) -> None:
        for key in filter(self.asks_for, keys):
            raise ConfigError(f"pipeline.{key} would have no effect, since {reason}")

    @property
    def rounds(self) -> int:
        """`stages_per_rank`, or the schedule's default."""
        has_two = self.schedule in ("interleaved", "zero_bubble_v")
        return self.stages_per_rank or (2 if has_two else 1)

    @property
    def size(self) -> int:
        """The size of the `pp` axis that it asks for."""
        named = (len(self.split) + 1) // self.rounds if isinstance(self.split, tuple) else 1
        return (self.stages or max(named, 1)) if self.split else 1
