"""The specs of a `PipelineModule` whose layers split their own tensors, as Megatron's do."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from anyzero.engine.initialization.megatron import specs_from_attributes
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.param_spec import Box, ParamSpec
from anyzero.parallel.pipeline.holdings import specs_of
from anyzero.parallel.pipeline.layers import LayerSequence
from anyzero.parallel.splitting import intersect

_Specs = Mapping[torch.Tensor, ParamSpec]


def specs_of_layers(
    model: LayerSequence, given: _Specs | None, shape: MeshShape, coordinator: Coordinator
) -> _Specs | None:
    """Each tensor's spec along both `tp` and `pp`, if it has one along `tp`. Collective.

    Only the stage that holds a tensor knows how it is split, so the others take its word.
    """
    if shape.size_of(["tp"]) == 1:
        return given
    own = specs_from_attributes(model, given, shape, coordinator) or {}
    stage = shape.index_along(["pp"], coordinator.rank)
    staged = specs_of(*model._tensors(), model.placement, stage)
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    held = {n: own[t] for n, t in tensors.items() if t in own and t in staged and _holds(staged[t])}
    told = coordinator.exchange({n: [s.split_over, s.sum_over, s.shape] for n, s in held.items()})
    specs = {tensor: spec for tensor, spec in own.items() if tensor not in staged}
    for name, (split_over, sum_over, unsplit) in {n: w for t in told for n, w in t.items()}.items():
        tensor = tensors[name]
        if not split_over:
            specs[tensor] = intersect(ParamSpec(sum_over=sum_over), staged[tensor])
        else:
            nothing = ParamSpec(
                sum_over=sum_over, shape=unsplit, ranges=Box.nothing(unsplit).ranges
            )
            specs[tensor] = replace(held.get(name, nothing), split_over=(*split_over, "pp"))
    return specs


def _holds(spec: ParamSpec) -> bool:
    assert spec.ranges is not None
    return all(Box.of(spec.ranges).sizes)
