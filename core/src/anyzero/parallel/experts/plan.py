"""The plan by which a model's experts are divided among the ranks along `ep`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from anyzero.config import Config
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.mesh import Mesh
from anyzero.mesh.param_spec import ParamSpec
from anyzero.parallel.experts.finding import find_experts
from anyzero.parallel.experts.group import ExpertGroup, Note, Place
from anyzero.parallel.experts.listed import ListedExperts, ListedLayer
from anyzero.parallel.experts.routed import RoutedExperts
from anyzero.parallel.experts.stacked import StackedExperts, StackedLayer
from anyzero.parallel.experts.wrapping import wrap
from anyzero.parallel.splitting import Splitting


def plan_experts(model: nn.Module, config: Config, shape: MeshShape, rank: int) -> "ExpertPlan":
    return ExpertPlan(model, config, shape.size_of(["ep"]), shape.index_along(["ep"], rank))


class ExpertPlan(Splitting):
    """A `Splitting` that leaves each rank some of every layer's experts, and all the rest."""

    def __init__(self, model: nn.Module, config: Config, ranks: int, rank: int) -> None:
        self._model, self._config = model, config
        found = find_experts(model, config.expert_parallel)
        self._stacked = [layer for layer in found if isinstance(layer, StackedExperts)]
        self._listed = [layer for layer in found if isinstance(layer, ListedExperts)]
        self._routed = [layer for layer in found if isinstance(layer, RoutedExperts)]
        self.specs: dict[torch.Tensor, ParamSpec] = {}
        for layer in found:
            self.specs |= layer.specs(ranks, rank)
        self.whole_blocks = [
            *(layer.module for layer in self._stacked),
            *(layer.block for layer in self._listed),
            *(layer.block for layer in self._routed),
        ]
        self.meetings: dict[nn.Module, Callable[[], object]] = {}

    def apply(self, mesh: Mesh) -> None:
        group = ExpertGroup(mesh)
        for stacked in self._stacked:
            StackedLayer(stacked, group, self._config.expert_parallel)
        for routed in self._routed:
            routed.block.divide(routed.name, group)
        has_copies = self._listed and mesh.shape.size_of(["expert_dp"]) > 1
        copies = ExpertGroup(mesh, "expert_dp") if has_copies else None
        for listed in self._listed:
            ListedLayer(listed, group, copies)
        self._wrap_outer_modules(group, mesh)

    def _wrap_outer_modules(self, group: ExpertGroup, mesh: Mesh) -> None:
        """Have the ranks meet as the model is called, and serve each other after `generate`.

        A rank that runs alone would otherwise hang in some collective before the first experts.
        """
        # Stage 3 may gather weights for every token, which a rank that only serves would not join.
        in_step = self._config.zero_optimization.stage == 3 and mesh.size == dist.get_world_size()
        for layer, module in _above_blocks(self._model, group.names):
            self.meetings[module] = partial(group.meet, Note(Place.MODEL, layer))
            wrap(module, partial(_meet_first, self.meetings[module]))
            if callable(getattr(type(module), "generate", None)):
                wrap(module, partial(_generate, group, in_step), "generate")


def _above_blocks(model: nn.Module, names: Sequence[str]) -> Iterator[tuple[int, nn.Module]]:
    """The modules that a script would call, each with the first layer of experts below it."""
    seen = set()
    for layer, name in enumerate(names):
        module = model
        for child in name.split("."):
            if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
                break
            if module not in seen:
                seen.add(module)
                yield layer, module
            module = getattr(module, child)


def _meet_first(
    meet: Callable[[], object], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    meet()
    return forward(*args, **kwargs)


def _generate(
    group: ExpertGroup, in_step: bool, generate: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if in_step and "synced_gpus" in list(inspect.signature(generate).parameters)[len(args) :]:
        kwargs["synced_gpus"] = True
    with group.generating():
        return generate(*args, **kwargs)
