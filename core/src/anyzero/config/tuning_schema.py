"""The `autotuning` section. Only `anyzero tune` and the launcher's `--autotuning` read it."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from anyzero.config.section import (
    AnyHint,
    Count,
    HintMark,
    Index,
    Location,
    OptionalLocation,
    Section,
    SwitchHint,
)

_GLOBAL_BATCH = HintMark(
    "tuning the global batch",
    lambda size: size not in (None, 1),
    "The tuner keeps the batch that the job has.",
)


class Autotuning(Section):
    """The `autotuning` section."""

    start_profile_step: Index = 3
    """The first step of a trial that is timed, counted from 1. The first always only warms up."""
    end_profile_step: Index = 5
    """The last step of a trial."""
    tuner_num_trials: Index = 50
    """The most trials that are run."""
    tuner_early_stopping: Index = 5
    """The search ends when so many trials in a row have run, and none was the fastest so far."""
    min_train_micro_batch_size_per_gpu: Count = 1
    """The smallest micro-batch that is tried."""
    max_train_micro_batch_size_per_gpu: Count = 1024
    """The largest micro-batch that is tried."""
    arg_mappings: dict[str, str] = Field(default_factory=dict)
    """For each config key that the script takes on its command line, the flag."""
    memory_limit: str | None = None
    """The most that a rank may use, as `70GiB`. By default, 90% of its device. anyzero's own."""
    nvme_path: OptionalLocation = None
    """A folder that trials may offload to. By default, the config's own. It is anyzero's own."""
    results_dir: Location = Path("autotuning_results")
    """The folder for the config and the command that are chosen."""
    exps_dir: Location = Path("autotuning_exps")
    """The folder for the trials' logs."""
    overwrite: bool = True
    """Switch it off to refuse to replace an earlier result."""

    max_train_batch_size: Annotated[Any, _GLOBAL_BATCH] = None
    min_train_batch_size: Annotated[Any, _GLOBAL_BATCH] = None
    enabled: SwitchHint = None
    fast: SwitchHint = None
    metric: AnyHint = None
    metric_path: AnyHint = None
    model_info: AnyHint = None
    model_info_path: AnyHint = None
    mp_size: AnyHint = None
    num_tuning_micro_batch_sizes: AnyHint = None
    tuner_type: AnyHint = None
