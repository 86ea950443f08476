"""The sections of the monitors and the profilers."""

from pathlib import Path, PurePath

from pydantic import (
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
)

from anyzero.config.section import (
    AmountHint,
    Index,
    Location,
    OptionalLocation,
    Section,
    check_path,
)


class FileMonitor(Section):
    """The section of a monitor that writes files: `tensorboard` or `csv_monitor`."""

    enabled: bool = False
    """Write each step's loss, learning rate and other figures."""
    output_path: Location = Path()
    """The folder that holds the runs."""
    job_name: str = "DeepSpeedJobName"
    """This run's folder, inside that one."""

    @field_validator("job_name")
    @classmethod
    def _stay_inside(cls, name: str, context: ValidationInfo) -> str:
        check_path(name)
        path = PurePath(name)
        if context.data.get("enabled") and (path.anchor or ".." in path.parts):
            raise ValueError("Input should name a folder inside output_path, with no '..'")
        return name

    @property
    def folder(self) -> Path:
        return self.output_path / self.job_name


class Wandb(Section):
    """The `wandb` section."""

    enabled: bool = False
    """Send each step's figures to Weights & Biases."""
    project: str = "deepspeed"
    """The run's project."""
    group: str | None = None
    """The run's group."""
    team: str | None = None
    """The run's entity."""


class Comet(Section):
    """The `comet` section. What it leaves out, Comet takes from its own settings."""

    enabled: bool = False
    """Send the steps' figures to Comet."""
    samples_log_interval: Index = 100
    """How many samples pass before a figure is sent again."""
    api_key: SecretStr | None = None
    """The account's key."""
    workspace: str | None = None
    """The experiment's workspace."""
    project: str | None = None
    """The experiment's project."""
    experiment_name: str | None = None
    """The experiment's name."""
    experiment_key: str | None = None
    """The key of an experiment to go on with, or for the new one."""
    mode: str | None = None
    """`get`, `create` or `get_or_create`."""
    online: bool | None = None
    """`false` keeps the figures in a local file."""


class FlopsProfiler(Section):
    """The `flops_profiler` section."""

    enabled: bool = False
    """Count the floating-point operations of one step."""
    profile_step: Index = 1
    """How many steps run before the one that is counted."""
    module_depth: int = Field(default=-1, ge=-1)
    """How deep into the model the report goes. -1 is all the way."""
    top_modules: Index = 1
    """How many of the costliest modules are named at each depth."""
    detailed: bool = True
    """List every module."""
    output_file: OptionalLocation = None
    """Where the report goes, in place of the log."""
    recompute_fwd_factor: AmountHint = None


class CommsLogging(Section):
    """The `comms_logger` section."""

    enabled: bool = False
    """Record collectives, for `anyzero.comm.log_summary()`."""
    verbose: bool = False
    """Log each one as it happens."""
    prof_all: bool = True
    """Record every kind of call."""
    prof_ops: list[str] = Field(default_factory=list)
    """The kinds to record, if `prof_all` is off."""
    debug: bool = False
    """Add the caller's name to each record."""
