"""`initialize`'s part in `checkpoint.auto_dir`. Without that key, none of its code is imported."""

import sys

from torch import nn

from anyzero.config import Config
from anyzero.errors import warn


def check_auto_dir(config: Config, model: nn.Module, trains: bool) -> None:
    if (root := config.checkpoint.auto_dir) is None:
        return
    from anyzero.checkpoint.auto.run import check_start

    if trains:
        check_start(root, model)
    else:
        warn("checkpoint.auto_dir has no effect on an engine that has no optimizer.")


def close_earlier_runs(model: nn.Module) -> None:
    """Save the last steps of the engines from which a new one is about to take the model."""
    if runs := sys.modules.get("anyzero.checkpoint.auto.run"):
        runs.close_runs_of(model)
