"""The comms logger: how often each collective runs, on how many bytes, and for how long."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch.distributed as dist

from anyzero.hal.plugins.selection import accelerator_of, selected_backend

_OWN_PACKAGES = ("anyzero.comm.", "anyzero.hal.collectives.")


@dataclass
class Tally:
    """The number of calls of one name and size, and their total time."""

    count: int = 0
    seconds: float = 0.0


@dataclass
class CommsLogger:
    """The logger's settings, under DeepSpeed's names, and what it has counted."""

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
            accelerator_of(selected_backend()).current_stream().synchronize()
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
        if value is None:
            value = section.get(name)
        if value is not None:
            setattr(comms_logger, name, value)


@contextmanager
def unlogged() -> Iterator[None]:
    """For the calls that another call is made of, which must not count twice."""
    before, _thread.is_inside_a_call = getattr(_thread, "is_inside_a_call", False), True
    try:
        yield
    finally:
        _thread.is_inside_a_call = before


def _caller() -> str:
    """The name of the function that made the call, outside the modules that carry it out."""
    for frame, _ in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith(_OWN_PACKAGES):
            return frame.f_code.co_name
    return "?"
