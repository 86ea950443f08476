"""Notice the scripts that would not go on as before, were their run resumed."""

from collections.abc import Collection
from typing import Any

from torch import nn

from anyzero._torch_private import is_called_from
from anyzero.checkpoint.state.model import plain_name
from anyzero.errors import ConfigError, warn
from anyzero.optim.optimizer import ShardedOptimizer, all_optimizers
from anyzero.optim.outcome import PendingOutcome
from anyzero.zero.owners import shape_of

_TRAINERS = {
    ("transformers.trainer",): "transformers' Trainer, which has save_steps and "
    "resume_from_checkpoint",
    ("lightning.pytorch.trainer", "pytorch_lightning.trainer"): "Lightning's Trainer, which has "
    "ModelCheckpoint and ckpt_path",
}
_SAVE_TOGETHER = "Save them together with save_checkpoint, each in a folder of its own."


def refuse_trainers() -> None:
    for packages, trainer in _TRAINERS.items():
        if is_called_from(packages):
            raise ConfigError(
                f"checkpoint.auto_dir cannot be used with {trainer}. It counts steps and reads "
                "data by itself, and would begin both again with the resumed weights."
            )


class ScriptChecks:
    """What `initialize` was given, which is all that a restart restores, and what came since."""

    def __init__(self, model: nn.Module, optimizer: ShardedOptimizer, scheduler: Any) -> None:
        self._model, self._optimizer, self._scheduler = model, optimizer, scheduler
        self._shapes = _shapes(model)
        self._steps_of_others: dict[int, PendingOutcome | None] | None = None

    def has_model_changed(self) -> bool:
        return _shapes(self._model) != self._shapes

    def check_scheduler(self, present: Any) -> None:
        """`present` is the engine's, at the first step."""
        is_scheduled = any("initial_lr" in group for group in self._optimizer.param_groups)
        if present is None:
            is_lost = is_scheduled
        else:
            is_lost = present is not self._scheduler and bool(present.state_dict())
        if is_lost:
            warn(
                "checkpoint.auto_dir does not restore a scheduler that initialize was not given, "
                "so a resumed run may begin its schedule again. Pass it as lr_scheduler=."
            )

    def check_other_engines(self, resumable: Collection[ShardedOptimizer]) -> None:
        """Two that take turns would each be saved at a step of its own, and resume out of step."""
        others = {id(o): o.last_step for o in all_optimizers() if o is not self._optimizer}
        earlier, self._steps_of_others = self._steps_of_others, others
        if earlier is None:
            return
        stepped = {key for key, last_step in others.items() if last_step is not earlier.get(key)}
        if stepped.intersection(map(id, resumable)):
            raise ConfigError(
                "Two engines with a checkpoint.auto_dir take turns to step, and would resume from "
                f"different points of the run. {_SAVE_TOGETHER}"
            )
        if stepped:
            warn(f"Another engine trains too, which auto_dir does not save. {_SAVE_TOGETHER}")


def warn_of_replaced_weights(*_: object) -> None:
    """A hook on `load_state_dict`, from when a run has resumed until its first step."""
    warn(
        "load_state_dict has replaced weights that checkpoint.auto_dir had just resumed. Load the "
        "starting weights before initialize, or only if engine.global_steps is 0."
    )


def _shapes(model: nn.Module) -> dict[str, object]:
    return {plain_name(name): shape_of(parameter) for name, parameter in model.named_parameters()}
