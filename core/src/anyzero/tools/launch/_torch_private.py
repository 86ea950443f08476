"""What the launcher uses of torch's elastic agent that has no public name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from subprocess import Popen
from typing import Any

from torch.distributed.elastic.multiprocessing import api


def worker_processes(agent: Any) -> list[Popen[bytes]]:
    """The processes that a `LocalElasticAgent` last started, in the order of their local ranks."""
    return [handler.proc for handler in agent._pcontext.subprocess_handlers.values()]


@contextmanager
def passing_signals_to(handlers: Mapping[Any, Any]) -> Iterator[None]:
    """torch installs a handler as it starts workers, which would end the job without a save."""

    def pass_on(number: int, frame: object) -> None:
        if callable(handler := handlers.get(number)):
            handler(number, frame)

    module: Any = api
    torchs, module._terminate_process_handler = module._terminate_process_handler, pass_on
    try:
        yield
    finally:
        module._terminate_process_handler = torchs
