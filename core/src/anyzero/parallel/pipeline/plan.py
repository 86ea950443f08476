"""Decide how a model is cut into stages."""

from torch import nn

from anyzero.config import Config
from anyzero.config.pipeline_schema import Pipeline
from anyzero.errors import ConfigError, warn
from anyzero.mesh.axes import MeshShape
from anyzero.parallel.pipeline.layers import LayerSequence, StagedLayers
from anyzero.parallel.pipeline.stage import Placement
from anyzero.parallel.pipeline.unmodified import StagedModules

_SENT_WHOLE = "each rank of a tensor group sends its whole tensors to the neighbouring stage."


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
    _refuse_deepspeeds_keys(section)
    placement = Placement(ranks, section.rounds, turns_back=section.schedule == "zero_bubble_v")
    return StagedModules(model, section, placement, rank)


def _refuse_deepspeeds_keys(section: Pipeline) -> None:
    reasons = {
        "activation_checkpoint_interval": "only a PipelineModule reads it. Have the model "
        "checkpoint each of its blocks, as transformers' models can.",
        "use_reentrant": "the model chooses how it checkpoints its blocks.",
        "partition": "pipeline.split says where the stages begin.",
        "seed_layers": "the model's layers are built already. Each stage has a random stream of "
        "its own without it.",
        "pipe_partitioned": _SENT_WHOLE,
        "grad_partitioned": _SENT_WHOLE,
    }
    for key, reason in reasons.items():
        section.refuse([key], f"{reason} Leave the key out.")


def _check_layers(model: LayerSequence, config: Config, shape: MeshShape) -> None:
    name, section, placement = type(model).__name__, config.pipeline, model.placement
    if section.split:
        raise ConfigError(f"A {name} divides its own layers. Leave pipeline.split out.")
    section.refuse(["shared", "send_unused"], f"each layer of a {name} only feeds the next.")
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
    _warn_of_unread_keys(model, section, shape)


def _warn_of_unread_keys(model: LayerSequence, section: Pipeline, shape: MeshShape) -> None:
    """DeepSpeed runs with these keys, so its scripts must too."""
    name = type(model).__name__
    reasons = {
        "partition": f"the {name}'s partition_method= decides.",
        "seed_layers": f"the {name}'s seed_layers= decides.",
    }
    if section.stages != model.placement.ranks:
        reasons["stages"] = f"the {name} is for {model.placement.ranks}."
    if shape.size_of(["tp"]) > 1:
        reasons |= dict.fromkeys(["pipe_partitioned", "grad_partitioned"], _SENT_WHOLE)
    for key in filter(section.asks_for, reasons):
        warn(f"pipeline.{key} has no effect, since {reasons[key]}")
