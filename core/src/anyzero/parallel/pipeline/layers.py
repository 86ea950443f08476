"""The stages of a model that was written as a list of layers, each of which feeds the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from anyzero.config.pipeline_schema import Pipeline
from anyzero.errors import AnyzeroError
from anyzero.mesh.mesh import Mesh
from anyzero.parallel.pipeline.holdings import Users, specs_of, tied_weights_of
from anyzero.parallel.pipeline.packing import pack, unpack
from anyzero.parallel.pipeline.random_streams import random_stream_of
from anyzero.parallel.pipeline.stage import Placement, Tensors
from anyzero.parallel.splitting import Splitting


class LayerSequence(nn.Module, ABC):
    """A model that has divided its own layers among the stages. A call runs one stage."""

    mesh_sizes: Mapping[str, int]
    placement: Placement
    has_cut_values: bool
    """Whether the tensors of other ranks' layers are empty already."""
    loss_fn: Any
    """From the last layer's output and the labels to the loss. If `None`, that output is it."""

    @abstractmethod
    def _tensors(self) -> tuple[Users, Mapping[torch.Tensor, Sequence[int]]]:
        """The stages that use each parameter and buffer, and its shape on the rank that has it."""

    @abstractmethod
    def _configure(self, section: Pipeline) -> None: ...

    @abstractmethod
    def _run_stage(self, stage: int, inputs: Any) -> Any: ...

    def get_additional_losses(self) -> Mapping[str, torch.Tensor] | None:
        """Override it to report other losses of the last micro-batch, by name."""
        return None


class StagedLayers(Splitting):
    """A `LayerSequence`'s plan, and this rank's part of its pipeline."""

    def __init__(self, model: LayerSequence, section: Pipeline, rank: int) -> None:
        self._model, self._section, self.placement = model, section, model.placement
        users, shapes = model._tensors()
        self.specs = specs_of(users, shapes, self.placement, rank)
        self.tied_weights = tied_weights_of(users, self.placement)
        self.stages = {n: _LayerStage(model, n) for n in self.placement.stages_of(rank)}
        self.additional_losses: dict[str, torch.Tensor] | None = None
        """The last batch's mean of each."""
        self._reported: dict[str, list[torch.Tensor]] = {}

    @property
    def layers(self) -> list[nn.Module]:
        """Other ranks' layers are among them, but are never called."""
        return [layer for layer in self._model.children() if not isinstance(layer, nn.ModuleDict)]

    def apply(self, mesh: Mesh) -> None:
        self._coordinator = mesh.coordinator
        self._model.has_cut_values = self.placement.ranks > 1
        self._model._configure(self._section)

    def loss(self, output: Any, batch: Any) -> torch.Tensor:
        if self._model.loss_fn is not None:
            output = self._model.loss_fn(output, _part_of(batch, 1))
        if not isinstance(output, torch.Tensor):
            raise AnyzeroError(
                f"The loss is a {type(output).__name__}. Return one tensor from loss_fn, or from "
                "the last layer if there is no loss_fn."
            )
        for name, loss in (self._model.get_additional_losses() or {}).items():
            self._reported.setdefault(name, []).append(loss.detach().float().mean())
        return output

    def finish_batch(self) -> None:
        if type(self._model).get_additional_losses is LayerSequence.get_additional_losses:
            return
        own = {name: torch.stack(values).mean().item() for name, values in self._reported.items()}
        self._reported.clear()
        reports = [report for report in self._coordinator.exchange(own) if report]
        names = dict.fromkeys(name for report in reports for name in report)
        means = {n: torch.tensor([r[n] for r in reports if n in r]).mean() for n in names}
        self.additional_losses = means or None

    def measure_split(self, run_batch: Callable[[], object]) -> list[str]:
        raise AnyzeroError(
            f"A {type(self._model).__name__} is divided by its partition_method=, and has no "
            "pipeline.split to measure."
        )


@dataclass(frozen=True)
class _LayerStage:
    """One stage of a `LayerSequence`. Its batches are pairs of inputs and labels."""

    model: LayerSequence
    number: int

    @property
    def needs_batch(self) -> bool:
        return self.number == 0 or (self._is_last and self.model.loss_fn is not None)

    def forward(self, batch: Any, received: Tensors) -> Any:
        inputs = unpack(received) if self.number else _part_of(batch, 0)
        with random_stream_of(self.number):
            output = self.model._run_stage(self.number, inputs)
        return output if self._is_last else pack(output)

    @property
    def _is_last(self) -> bool:
        return self.number == self.model.placement.stages - 1


def _part_of(batch: Any, index: int) -> Any:
    if not isinstance(batch, tuple | list) or len(batch) <= index:
        raise AnyzeroError(
            f"A PipelineModule's micro-batch is a pair (inputs, labels), but the data gave a "
            f"{type(batch).__name__} that is not one. Convert it with engine.set_batch_fn."
        )
    return tuple(batch[index]) if isinstance(batch[index], list) else batch[index]
