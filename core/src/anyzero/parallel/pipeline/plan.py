"""Decide how a model is cut into stages."""

from torch import nn

from anyzero.config import Config
from anyzero.errors import ConfigError
from anyzero.mesh.axes import MeshShape
from anyzero.parallel.pipeline.layers import LayerSequence, StagedLayers
from anyzero.parallel.pipeline.stage import Placement
from anyzero.parallel.pipeline.unmodified import StagedModules


def plan_pipeline(
    model: nn.Module, config: Config, shape: MeshShape, rank: int
) -> StagedLayers | StagedModules:
    """A `Splitting`, which is also the `StagedModel` once it has been applied."""
    rank = shape.index_along(["pp"], rank)
    if isinstance(model, LayerSequence):
        _check_layers(model, config, shape)
        return StagedLayers(model, config.pipeline, rank)
    section, ranks = config.pipeline, shape.size_of(["pp"])
    if ranks == 1 and not section.stages and not isinstance(section.split, tuple):
        raise ConfigError("pipeline.split needs pipeline.stages, the number of ranks to cut over.")
    if (section.stages or isinstance(section.split, tuple)) and ranks != (
        section.stages or section.size
    ):
        raise ConfigError(f"The mesh is {shape}, but the pipeline section asks for another pp.")
    placement = Placement(ranks, section.rounds, turns_back=section.schedule == "zero_bubble_v")
    return StagedModules(model, section, placement, rank)


def _check_layers(model: LayerSequence, config: Config, shape: MeshShape) -> None:
    name, section, placement = type(model).__name__, config.pipeline, model.placement
    if section.split:
        raise ConfigError(f"A {name} divides its own layers. Leave pipeline.split out.")
    if shape.size_of(["pp"]) != placement.ranks:
        raise ConfigError(f"The mesh is {shape}, but the {name} is for pp {placement.ranks}.")
    if model.has_cut_values and config.parallel_sizes.keys() & {"tp", "ep"}:
        raise ConfigError(
            f"The config cannot split the tensors or the experts of a {name}, whose ranks have "
            "only their own layers. Pass the unmodified model, and set pipeline.split."
        )
    is_chosen = section.schedule != "auto" or section.stages_per_rank
    wanted = section.rounds, section.schedule == "zero_bubble_v"
    if is_chosen and wanted != (placement.stages_per_rank, placement.turns_back):
        fitting = "zero_bubble_v" if placement.turns_back else "1f1b or zero_bubble"
        raise ConfigError(
            f"A {name} has placed its own stages, {placement.stages_per_rank} on each rank. Set "
            f"pipeline.schedule to {fitting}, and leave stages_per_rank out."
        )
