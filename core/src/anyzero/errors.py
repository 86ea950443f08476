"""What anyzero raises and warns of."""

import os
import warnings
from contextlib import suppress


class AnyzeroError(RuntimeError):
    """The base of every error that anyzero raises on purpose."""


class AcceleratorError(AnyzeroError):
    """No accelerator could be selected, or it lacks what was asked of it."""


class BuildError(AnyzeroError):
    """A backend's kernels could not be compiled."""


class CheckpointError(AnyzeroError):
    """A checkpoint could not be written, or cannot be trusted or used."""


class CommunicationError(AnyzeroError):
    """A peer died, fell silent, or made a different collective call."""


class ConfigError(AnyzeroError, ValueError):
    """The config, or an argument of `initialize`, cannot be used."""


class LaunchError(AnyzeroError):
    """A job could not be started, or one of its workers failed."""


class DamagedStateError(AnyzeroError):
    """A step or a load was cut short, as by a disk's failure, so a checkpoint must be loaded."""


class AnyzeroWarning(UserWarning):
    """The category of every warning that anyzero gives."""


def warn(message: str) -> None:
    """Warn of something that holds for the whole job, so one rank speaks for each host."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        with suppress(OSError, ValueError):  # the log is full, or closed
            warnings.warn(message, AnyzeroWarning, stacklevel=2)
