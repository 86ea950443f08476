"""DeepSpeed's words for where state waits."""

from enum import Enum

import torch

from anyzero.engine.engine import Engine
from anyzero.engine.offloaded_states import _arrays
from anyzero.errors import AnyzeroError
from anyzero.zero.offload.arrays import stored
from anyzero.zero.offload.state_offloader import State


class OffloadDeviceEnum(str, Enum):
    """A place to offload to, for a config or for `offload_states`."""

    none = "none"
    cpu = "cpu"
    nvme = "nvme"


def get_state_devices(model: Engine, state: State | str) -> set[torch.device]:
    """The devices that hold this rank's share of that state. A file counts as the CPU's."""
    arrays = map(stored, _arrays(State(state), model._sharded, model.optimizer))
    host = torch.device("cpu")
    return {a.device if isinstance(a, torch.Tensor) else host for a in arrays if a.nbytes}


def refuse_offload_buffer(key: object) -> None:
    """ms-swift offloads by hand, and keeps host copies in the state under DeepSpeed's names."""
    if str(key).endswith("_offload_buffer"):
        raise AnyzeroError(
            "optimizer.state gives copies, so moving them to host memory would free nothing. Call "
            "engine.offload_states, or set zero_optimization.offload_optimizer in the config. In "
            "ms-swift, use that setting in place of --offload_optimizer."
        )
