"""The comms logger: how often each collective runs, on how many bytes, and for how long."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

import anyzero

if TYPE_CHECKING:
    from anyzero.hal.collectives.interface import Call, Handle

# A `Kind` is logged under the name of the `anyzero.comm` call that does the same.
_NAMES = {
    "ALL_GATHER": "all_gather_into_tensor",
    "REDUCE_SCATTER": "reduce_scatter_tensor",
    "ALL_TO_ALL": "all_to_all_single",
    "RECEIVE": "recv",
}


@dataclass
class Tally:
    count: int = 0
    seconds: float = 0.0


@dataclass
class CommsLogger:
    enabled: bool = False
    verbose: bool = False
    prof_all: bool = True
    prof_ops: Collection[str] = ()
    debug: bool = False
    tallies: dict[tuple[str, int], Tally] = field(default_factory=dict)
    """By the call's name and its size in bytes."""

    def begin(self, name: str, nbytes: int, always: bool = False) -> Callable[[], None] | None:
        """Count a call, if it is wanted. What is returned stops its clock."""
        wanted = self.enabled and (always or self.prof_all or name in self.prof_ops)
        if not wanted or getattr(_thread, "is_inside_a_call", False):
            return None
        label = f"{name} from {_caller()}" if self.debug else name
        tally = self.tallies.setdefault((label, nbytes), Tally())
        tally.count += 1
        started = perf_counter()

        def end() -> None:
            anyzero.get_accelerator().current_stream().synchronize()
            seconds = perf_counter() - started
            tally.seconds += seconds
            if self.verbose and dist.get_rank() == 0:
                print(f"comm: {label}, {nbytes} bytes, {seconds * 1e3:.3f} ms", flush=True)

        return end


comms_logger = CommsLogger()
_thread = threading.local()


def configure(
    deepspeed_config: Mapping[str, Any] | None = None,
    enabled: bool | None = None,
    prof_all: bool | None = None,
    prof_ops: Collection[str] | None = None,
    verbose: bool | None = None,
    debug: bool | None = None,
) -> None:
    """Change the settings that are given. `deepspeed_config` is a dict, as `engine.config` is."""
    section = (deepspeed_config or {}).get("comms_logger") or {}
    given = {
        "enabled": enabled,
        "prof_all": prof_all,
        "prof_ops": prof_ops,
        "verbose": verbose,
        "debug": debug,
    }
    for name, value in given.items():
        if (value := section.get(name) if value is None else value) is not None:
            setattr(comms_logger, name, value)


@contextmanager
def unlogged() -> Iterator[None]:
    """For the calls that another call is made of, which must not count twice."""
    before, _thread.is_inside_a_call = getattr(_thread, "is_inside_a_call", False), True
    try:
        yield
    finally:
        _thread.is_inside_a_call = before


def logged(call: Call, start: Callable[[Call], Handle]) -> Handle:
    if not comms_logger.enabled:
        return start(call)
    name = _NAMES.get(call.kind.name, call.kind.name.lower())
    end = comms_logger.begin(name, max(call.input.nbytes, call.output.nbytes))
    with unlogged():
        handle = start(call)
    if end and handle is anyzero.comm.DONE:
        end()
    elif end:
        return _Timed(handle, end)
    return handle


@dataclass
class _Timed:
    handle: Handle
    end: Callable[[], None] | None

    def wait(self) -> None:
        self.handle.wait()
        end, self.end = self.end, None
        if end:
            end()


def _caller() -> str:
    frames = (frame.f_code for frame, _ in traceback.walk_stack(None))
    here = Path(__file__).parent
    return next((code.co_name for code in frames if Path(code.co_filename).parent != here), "?")
