"""Time a running pipeline's layers, and find the cut that evens those times out."""

import math
import time
from collections.abc import Collection, Mapping
from statistics import fmean, median

from torch import nn

from anyzero.errors import AnyzeroError
from anyzero.hal.accelerator import get_accelerator
from anyzero.mesh.coordinator import Coordinator
from anyzero.parallel.pipeline.layout.costs import even_bounds
from anyzero.parallel.splitting import unsplit_shape


class LayerClock:
    """The seconds from each layer's call to the next one's, in each forward on this rank.

    So the work between two layers counts for the first, as does a layer of several stages.
    """

    def __init__(
        self, layers: Mapping[nn.Module, Collection[int]], names: Mapping[nn.Module, str]
    ) -> None:
        """`layers` has the stages that may call each, in the model's order."""
        self._passes: dict[str, float] = {}
        """How many times its forward's work each layer does in training."""
        has_backward = False
        for layer, stages in layers.items():
            has_backward |= any(parameter.requires_grad for parameter in layer.parameters())
            if len(stages) == 1:
                self._passes[names[layer]] = 1 + has_backward + _trained_share(layer)
        self._seconds: dict[str, list[float]] = {}
        self._starts: dict[str, float] = {}

    def start(self, layer: str) -> None:
        if layer in self._passes and layer not in self._starts:
            self._starts[layer] = _now()

    def stop(self) -> None:
        """The stage's forward has ended."""
        end = _now()
        for layer, start in reversed(self._starts.items()):
            self._seconds.setdefault(layer, []).append(end - start)
            end = start
        self._starts.clear()

    def even_split(self, stages: int, coordinator: Coordinator) -> list[str]:
        """The first layer of each stage but the first. Collective, and alike on every rank."""
        own = {name: median(times) * self._passes[name] for name, times in self._seconds.items()}
        everyone = coordinator.exchange(own)
        names = [name for name in self._passes if any(name in times for times in everyone)]
        if len(names) < stages:
            raise AnyzeroError(
                f"The batch called {len(names)} layers at which a stage could begin, which is too "
                f"few for {stages} stages. Use fewer stages."
            )
        costs = [round(1e9 * fmean(t[name] for t in everyone if name in t)) for name in names]
        return [names[bound] for bound in even_bounds(costs, stages)[1:-1]]


def _now() -> float:
    get_accelerator().synchronize()
    return time.perf_counter()


def _trained_share(layer: nn.Module) -> float:
    sizes = [(math.prod(unsplit_shape(p)), p.requires_grad) for p in layer.parameters()]
    return sum(size for size, trains in sizes if trains) / max(sum(size for size, _ in sizes), 1)
