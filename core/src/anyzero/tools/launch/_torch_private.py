"""What the launcher reads of torch's elastic agent that has no public name."""

import io
import pickle
from datetime import datetime, timedelta
from subprocess import Popen
from typing import Any

from torch.distributed.elastic.rendezvous import dynamic_rendezvous

_STATE_CLASSES = {
    dynamic_rendezvous.__name__: ("_RendezvousState", "_NodeDesc"),
    "datetime": ("datetime", "timedelta", "timezone"),
}


def worker_processes(agent: Any) -> list[Popen[bytes]]:
    """The processes that a `LocalElasticAgent` last started, in the order of their local ranks."""
    return [handler.proc for handler in agent._pcontext.subprocess_handlers.values()]


def set_heartbeats(handler: Any, interval: timedelta, missed: int) -> None:
    """Set how often a node sends one, and how many it may miss. torch 2.5 has no such arguments."""
    vars(handler.settings).update(keep_alive_interval=interval, keep_alive_max_attempt=missed)


def last_heartbeats(state: bytes) -> dict[str, datetime]:
    """Each node's last heartbeat, by its `local_addr`, from a rendezvous's pickled state."""
    heartbeats = _StateUnpickler(io.BytesIO(state)).load().last_heartbeats
    return {node.addr: sent for node, sent in heartbeats.items()}


class _StateUnpickler(pickle.Unpickler):
    """An unpickler that builds only the classes that a rendezvous's state is made of."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _STATE_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is no part of a rendezvous.")
        return super().find_class(module, name)
