"""What the launcher reads of torch's elastic agent that has no public name."""

from subprocess import Popen
from typing import Any


def worker_processes(agent: Any) -> list[Popen[bytes]]:
    """The processes that a `LocalElasticAgent` last started, in the order of their local ranks."""
    return [handler.proc for handler in agent._pcontext.subprocess_handlers.values()]
