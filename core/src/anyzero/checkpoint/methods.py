"""The engine's methods for saving and loading."""

from typing import Any

from torch import nn

from anyzero.optim.sharded_optimizer import ShardedOptimizer
from anyzero.zero.sharded_model import ShardedModel


class CheckpointMethods:
    module: nn.Module
    optimizer: ShardedOptimizer | None
    lr_scheduler: Any
    config: dict[str, Any]
    micro_steps: int
    global_steps: int
    global_samples: int
    skipped_steps: int
    _sharded: ShardedModel

    def _raise_failed_save(self) -> None:
        """Each of the engine's calls begins with this."""

    def _finish_saving(self) -> None:
        """Wait for a save that runs in the background."""
