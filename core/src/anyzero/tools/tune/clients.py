"""Reach the settings that Accelerate, the Trainer and trackers read before `initialize`."""

import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

from anyzero._imports import when_imported

_QUIET_TRAINER = {
    "save_strategy": "no",
    "eval_strategy": "no",
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "enable_jit_checkpoint": False,
    "push_to_hub": False,
    "report_to": [],
}
_QUIET_TRACKERS = {
    "wandb": {"WANDB_MODE": "disabled"},
    "comet_ml": {"COMET_START_ONLINE": "0"},
}
_LIGHTNINGS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_SAVERS = (
    ("accelerate.accelerator", "Accelerator", "save_state"),
    ("accelerate.accelerator", "Accelerator", "save_model"),
    ("transformers.trainer", "Trainer", "save_model"),
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
    ("peft.peft_model", "PeftModel", "save_pretrained"),
)


def calling_client() -> str | None:
    """`trainer` or `accelerate`, if one of them is calling `initialize`, or `trl` for a reference
    model, which TRL gives a copy of the config, optimizer and all."""
    from anyzero._torch_private import is_called_from

    if is_called_from(("accelerate.accelerator",)):
        return "trainer" if is_called_from(("transformers.trainer",)) else "accelerate"
    return "trl" if is_called_from(("trl.",)) else None


def change_configs(change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Pass each config that Accelerate reads through `change`.

    It decides by the stage how a model is loaded, and by the mesh how the data is dealt out.
    """

    def patch() -> None:
        kind = sys.modules["accelerate.utils.deepspeed"].HfDeepSpeedConfig
        original = kind.__init__

        @wraps(original)
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            self.config = change(self.config)
            self.set_stage_and_offload()

        kind.__init__ = init

    when_imported("accelerate.utils.deepspeed", patch)


def silence() -> None:
    """From now on, the Trainer only trains, and trackers send nothing."""
    when_imported("transformers.integrations.deepspeed", _silence_trainer)
    for module, variables in _QUIET_TRACKERS.items():
        when_imported(module, partial(os.environ.update, variables))


def skip_saves() -> None:
    """Make the saving methods of the libraries that have been imported save nothing."""
    for module, kind, method in _SAVERS:
        if found := getattr(sys.modules.get(module), kind, None):
            setattr(found, method, only_make_folder)
    for lightning in filter(None, map(sys.modules.get, _LIGHTNINGS)):  # it is given a file's path
        lightning.Trainer.save_checkpoint = lambda *_, **__: None


def only_make_folder(*args: Any, **kwargs: Any) -> bool:
    """In place of a save. The script may go on to write beside it, in the folder that it named."""
    named = (value for name, value in kwargs.items() if "dir" in name)
    if folder := next((v for v in (*args, *named) if isinstance(v, str | os.PathLike)), None):
        Path(folder).mkdir(parents=True, exist_ok=True)
    return True


def _silence_trainer() -> None:
    kind = sys.modules["transformers.integrations.deepspeed"].HfTrainerDeepSpeedConfig
    original = kind.trainer_config_process

    @wraps(original)
    def trainer_config_process(self: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
        for name, value in _QUIET_TRAINER.items():
            if hasattr(args, name):
                setattr(args, name, value)
        original(self, args, *rest, **kwargs)

    kind.trainer_config_process = trainer_config_process
