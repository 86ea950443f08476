"""Capturing and replaying graphs of device work."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from anyzero.errors import AcceleratorError
from anyzero.hal.accelerator.devices import Devices


class Graphs(Devices):
    def graph_class(self) -> Callable[[], Any] | None:
        """The vendor's graph class, whose name differs from one to the next."""
        return None

    def is_graph_capture_supported(self) -> bool:
        return self.graph_class() is not None

    def is_current_stream_capturing(self) -> bool:
        return self.is_graph_capture_supported() and bool(self.module.is_current_stream_capturing())

    def create_graph(self) -> Any:
        graph_class = self.graph_class()
        return graph_class() if graph_class else None

    def capture_to_graph(
        self, graph: Any, pool: Any = None, stream: Any = None
    ) -> AbstractContextManager[Any]:
        if graph is None:
            return nullcontext()
        capture: AbstractContextManager[Any] = self.module.graph(graph, pool, stream)
        return capture

    def replay_graph(self, graph: Any) -> None:
        if graph is None:  # doing nothing would leave stale results in the graph's outputs
            raise AcceleratorError(
                f"A {self.device_type} device cannot replay graphs. "
                "Ask is_graph_capture_supported() first, and run the work again where it is false."
            )
        graph.replay()
