"""Where `initialize` meets `anyzero tune`, in a process that the tuner has started."""

from typing import Any, NamedTuple, Protocol

from torch import nn
from torch.optim import Optimizer

from anyzero.config import BatchSizes, Config
from anyzero.engine.engine import Engine
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.coordinator import Coordinator


class Job(NamedTuple):
    """What `initialize` has checked, and is about to shard."""

    model: nn.Module
    optimizer: Optimizer | None
    config: Config
    batch_sizes: BatchSizes
    shape: MeshShape
    has_own_mesh: bool
    """Whether the script, and not the config, has arranged the ranks."""
    coordinator: Coordinator


class Trial(Protocol):
    """What changes a job's config and measures its steps. The calls come in this order."""

    def configure(self, document: dict[str, Any], has_optimizer: bool) -> dict[str, Any]:
        """The config to use in place of the script's."""

    def inspect(self, job: Job) -> None: ...

    def watch(self, engine: Engine) -> None: ...


current: Trial | None = None
