"""The device module's graphs, shaped like `torch.cuda.CUDAGraph`."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anyzero_sim import runtime

__all__ = ["SimGraph", "graph", "is_current_stream_capturing"]


class SimGraph:
    """Work that does not run as it is captured, and runs on the same memory at each replay."""

    def __init__(self) -> None:
        self._number: int | None = None

    def capture_begin(self, pool: object = None) -> None:
        if self._number is not None:
            raise RuntimeError("This graph already holds a capture. Reset it, or make another.")
        runtime.load().begin_capture()

    def capture_end(self) -> None:
        self._number = runtime.load().end_capture()
        self._release = weakref.finalize(self, runtime.load().release_graph, self._number)

    def replay(self) -> None:
        if self._number is None:
            raise RuntimeError("This graph holds no capture to replay.")
        runtime.load().replay_graph(self._number)

    def reset(self) -> None:
        if self._number is not None:
            self._number = None
            self._release()


@contextmanager
def graph(
    sim_graph: SimGraph, pool: object = None, stream: torch.Stream | None = None
) -> Iterator[None]:
    """Capture the body's work on `stream`, or on the current stream."""
    torch.accelerator.synchronize()
    with stream or torch.accelerator.current_stream():
        sim_graph.capture_begin(pool)
        try:
            yield
        except BaseException:
            sim_graph.capture_end()
            sim_graph.reset()
            raise
        sim_graph.capture_end()


def is_current_stream_capturing() -> bool:
    return torch.accelerator.current_stream().is_capturing()
