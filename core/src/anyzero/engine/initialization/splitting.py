"""Split a model in all the ways that its config asks for."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import nn
from torch.optim import Optimizer

from anyzero.config import Config
from anyzero.engine.initialization.cutting import StartValues
from anyzero.engine.initialization.split_record import SplitRecord, earlier_split
from anyzero.engine.pipeline.engine import refuse_trainers
from anyzero.errors import ConfigError
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.model_specs import ModelSpecs
from anyzero.mesh.param_spec import Box, ParamSpec
from anyzero.parallel.pipeline.layers import LayerSequence
from anyzero.parallel.pipeline.stage import StagedModel
from anyzero.parallel.sequence.planning import plan_sequence
from anyzero.parallel.splitting import Splitting, held_if, intersect
from anyzero.zero.gather.call_wrapper import call_before_gathering
from anyzero.zero.owners import shape_of
from anyzero.zero.plan.external import register_external_parameter
from anyzero.zero.transport import Transport

_SPLIT_TWICE = "param_specs= must be a dict of tensors that the config does not split too."


def plan_splits(
    model: nn.Module, config: Config, shape: MeshShape, rank: int, mpu: object
) -> "SplitPlan":
    """A new plan, or the one that an earlier `initialize` has carried out on the model."""
    record = earlier_split(model, config, shape, rank)
    return record.plan if record else SplitPlan(model, config, shape, rank, mpu)


class SplitPlan:
    """Every kind's plan for one model. Nothing is changed until it is carried out."""

    def __init__(
        self, model: nn.Module, config: Config, shape: MeshShape, rank: int, mpu: object = None
    ) -> None:
        """`mpu` is that of `initialize`, or else its `mesh_param`."""
        self._model, self._config, self._is_applied = model, config, False
        sequence = plan_sequence(model, config, shape, mpu)
        self.repeats_loss = sequence is not None and sequence.repeats_loss
        """Whether each rank along sp has the whole loss, and not a share of it."""
        self.kinds = list(_plan_each_kind(model, config, shape, rank, sequence))
        self.staged: StagedModel | None = None
        """The pipeline's plan, if the model is to be one."""
        if shape.size_of(["pp"]) > 1 or config.pipeline.split or isinstance(model, LayerSequence):
            from anyzero.parallel.pipeline.plan import plan_pipeline

            refuse_trainers()
            self.staged = staged = plan_pipeline(model, config, shape, rank)
            self.kinds.append(staged)
        else:
            config.pipeline.check_without_pipeline()
        self.specs: dict[torch.Tensor, ParamSpec] = {}
        for kind in self.kinds:
            for tensor, spec in kind.specs.items():
                earlier = self.specs.get(tensor)
                self.specs[tensor] = spec if earlier is None else intersect(earlier, spec)
        self._boxes = {t: Box.of(s.ranges) for t, s in self.specs.items() if s.ranges is not None}
        self.uncut = (
            {} if isinstance(model, LayerSequence) and model.has_cut_values else self._boxes
        )
        """The box of each tensor that is still to be cut."""

    def describe(self, specs: ModelSpecs, given: Mapping[torch.Tensor, ParamSpec] | None) -> None:
        """Record the model as it will be. `given` has what the caller has split already."""
        if given is None and not self.specs:
            return
        if given is not None and self.specs:
            if not isinstance(given, Mapping):
                raise ConfigError(_SPLIT_TWICE)
            both = [tensor for tensor, _ in filter(self._is_split_twice, given.items())]
            if not self._is_applied:
                self.specs |= {t: _of_expert(given[t], self.specs[t]) for t in both}
            given = {**self.specs, **given} | {tensor: self.specs[tensor] for tensor in both}
        specs.add(self._model, self.specs if given is None else given, self._shape_once_cut)

    def carry_out(
        self,
        start: StartValues,
        specs: ModelSpecs,
        transport: Transport,
        optimizer: Optimizer | None,
    ) -> None:
        """Cut the values, and make the modules compute on what is left. Collective."""
        start.cut(self.uncut, specs, transport, optimizer)
        if self.kinds and not self._is_applied:
            self.uncut, self._is_applied = {}, True
            for kind in self.kinds:
                kind.apply(transport.mesh)
                for block in kind.whole_blocks:
                    for parameter in block.parameters():
                        register_external_parameter(block, parameter)
                for module, meet in kind.meetings.items():
                    call_before_gathering(module, meet)
            SplitRecord(self._model, self, self.specs, self._config, transport.mesh).keep()

    def _is_split_twice(self, given: tuple[torch.Tensor, ParamSpec]) -> bool:
        """The specs of a `PipelineModule`'s own split layers take its stages into account."""
        tensor, spec = given
        has_stages = isinstance(self._model, LayerSequence) and "pp" in spec.split_over
        return tensor in self.specs and not has_stages

    def _shape_once_cut(self, tensor: torch.Tensor) -> torch.Size:
        return torch.Size(self._boxes[tensor].sizes) if tensor in self._boxes else shape_of(tensor)


def _of_expert(given: ParamSpec, planned: ParamSpec) -> ParamSpec:
    """The spec of a tensor that the caller has split. The plan may only give it to one rank."""
    if planned.split_over != ("ep",) or not isinstance(given, ParamSpec):
        raise ConfigError(_SPLIT_TWICE)
    assert planned.ranges is not None and planned.shape is not None
    box, part = Box.of(planned.ranges), tuple(planned.shape)
    has_all = bool(given.split_over) and tuple(given.shape or part) == part
    if has_all or box not in (Box.whole(part), Box.nothing(part)):
        raise ConfigError(_SPLIT_TWICE)
    if given.offsets is not None:
        given = replace(given, offsets=None, ranges=Box.at(given.offsets, part).ranges)
    return intersect(given, held_if("ep", given.shape or part, not box.is_empty))


def _plan_each_kind(
    model: nn.Module, config: Config, shape: MeshShape, rank: int, sequence: Splitting | None
) -> Iterator[Splitting]:
    """From the innermost outwards. Each is imported only if it is used."""
    asked = config.parallel_sizes
    if "ep" in asked:
        from anyzero.parallel.experts.plan import plan_experts

        yield plan_experts(model, config, shape, rank)

    if "tp" in asked:
        from anyzero.parallel.tensor import plan_tensor

        yield plan_tensor(model, config, shape, rank)

    if sequence:
        yield sequence
