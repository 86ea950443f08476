"""Decide who cuts a model's sequences, and whether the model can run on slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import nn

from anyzero.config import Config
from anyzero.errors import ConfigError, warn
from anyzero.mesh.axes import DATA_AXES, MeshShape
from anyzero.mesh.mesh import Mesh, RankGroup
from anyzero.mesh.param_spec import ParamSpec
from anyzero.parallel.communication import Communicator
from anyzero.parallel.sequence import survey
from anyzero.parallel.sequence.distributed_attention import DistributedAttention
from anyzero.parallel.sequence.groups import SequenceGroups
from anyzero.parallel.sequence.model import Convention, SplitModel
from anyzero.parallel.splitting import Splitting


@dataclass(frozen=True)
class SequenceSplitting(Splitting):
    """The transformers models that are to run on slices. It cuts no tensor."""

    models: list[nn.Module]
    convention: Convention
    specs: Mapping[torch.Tensor, ParamSpec] = field(default_factory=dict)

    @property
    def repeats_loss(self) -> bool:
        """Whether each rank of a group has the whole loss, so that their gradients are averaged."""
        return self.convention is Convention.WHOLE

    def apply(self, mesh: Mesh) -> None:
        self.apply_to(mesh.group(["sp"]))

    def apply_to(self, group: RankGroup) -> None:
        for model in self.models:
            SplitModel.install(model, Communicator(group), self.convention)


def plan_sequence(
    model: nn.Module, config: Config, shape: MeshShape, mpu: object = None
) -> SequenceSplitting | None:
    """`None` if the model stays as it is: there is no split, or the script has made its own.

    `mpu` is that of `initialize`, or else its `mesh_param`.
    """
    if isinstance(mpu, SequenceGroups) and mpu.convention:
        return plan_models(model, mpu.convention)
    splits = [SplitModel.of(inner) for _, inner in survey.outermost_models(model)]
    is_asked, replicas = config.sequence_parallel_size > 1, config.data_parallel_size
    if is_asked and replicas not in (None, shape.size_of(DATA_AXES)):
        raise ConfigError(f"data_parallel_size is {replicas}, but the mesh is {shape}.")
    is_split_by_script = (
        any(split and split.convention is not Convention.WHOLE for split in splits)
        or hasattr(mpu, "get_sequence_parallel_group")
        or (shape.size_of(["sp"]) > 1 and _has_distributed_attention(model))
    )
    if not is_split_by_script:
        has_deepspeeds_mesh = isinstance(mpu, Sequence) or (is_asked and replicas is not None)
        if is_asked and not has_deepspeeds_mesh:
            return _plan_whole(model)
        if has_deepspeeds_mesh and splits and shape.size_of(["sp"]) > 1:
            warn(
                "With mesh_param= or data_parallel_size, the script must cut the sequences and "
                "split the attention itself, as in DeepSpeed. To have that done for it, set "
                "sequence_parallel_size alone."
            )
    return None


def plan_models(model: nn.Module, convention: Convention) -> SequenceSplitting:
    """Split each transformers model that is in `model`, or raise."""
    found = dict(survey.outermost_models(model))
    names = {module: name for name, module in model.named_modules()}
    for inner in found.values():
        obstacles = survey.obstacles_in(survey.decoder_of(inner))
        if getattr(inner.config, "is_encoder_decoder", False):
            obstacles = iter([(inner, "has two sequences, its encoder's and its decoder's")])
        if convention is not Convention.WHOLE:
            obstacles = chain(obstacles, survey.obstacles_after_decoder(inner))
        for module, reason in obstacles:
            raise ConfigError(
                f"Sequence parallelism cannot split this model: {names[module] or 'it'} "
                f"({type(module).__name__}) {reason}. For long sequences, use tensor parallelism, "
                "tiled computation or activation checkpointing instead."
            )
    return SequenceSplitting(list(found.values()), convention)


def _has_distributed_attention(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedAttention) for module in model.modules())


def _plan_whole(model: nn.Module) -> SequenceSplitting:
    if not any(survey.outermost_models(model)):
        raise ConfigError(
            f"sequence_parallel_size splits a transformers model, and {type(model).__name__} has "
            "none. Wrap its attention in DistributedAttention, and give each rank its own slice. "
            "If it makes its own exchanges, set data_parallel_size too."
        )
    return plan_models(model, Convention.WHOLE)
