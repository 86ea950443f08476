"""The stages of a model that was not written for a pipeline."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from anyzero.config.pipeline_schema import Pipeline
from anyzero.errors import AnyzeroError, ConfigError
from anyzero.mesh.mesh import Mesh
from anyzero.parallel.pipeline._torch_private import saved_buffers
from anyzero.parallel.pipeline.holdings import specs_of, tied_weights_of
from anyzero.parallel.pipeline.layout.division import Division
from anyzero.parallel.pipeline.layout.timing import LayerClock
from anyzero.parallel.pipeline.replay.forward import Placed, StageLayout
from anyzero.parallel.pipeline.replay.stage import ReplayingStage
from anyzero.parallel.pipeline.replay.state import StateGuard
from anyzero.parallel.pipeline.stage import Placement
from anyzero.parallel.splitting import Splitting, unsplit_shape

_INSTEAD = "Export a checkpoint, and load that into a model that is not a pipeline."


class StagedModules(Splitting):
    """An unmodified model's plan, and this rank's part of its pipeline."""

    def __init__(
        self, model: nn.Module, section: Pipeline, placement: Placement, rank: int
    ) -> None:
        self._model, self._section, self.placement, self._rank = model, section, placement, rank
        self._division = division = Division(model, section, placement.stages)
        if wrapped := [module for module in division.opened if hasattr(module, "_orig_mod")]:
            raise ConfigError(
                f"{division.names[wrapped[0]] or 'The model'} is compiled as a whole, so it cannot "
                "be cut into stages. Pass it uncompiled, and call engine.compile()."
            )
        users = division.tensor_users()
        shapes = {tensor: unsplit_shape(tensor) for tensor in users}
        self.specs = specs_of(users, shapes, placement, rank)
        self.tied_weights = tied_weights_of(users, placement)
        placed = {t: Placed(division.names[t], stages, shapes[t]) for t, stages in users.items()}
        self._parameters = {name: placed[p] for name, p in model.named_parameters()}
        # A buffer's tensor is replaced when it moves, so it is found by its name.
        self._buffers = [
            (module, name, placed[buffer])
            for module in model.modules()
            for name, buffer in saved_buffers(module).items()
        ]
        self.stages: dict[int, ReplayingStage] = {}
        self._state = StateGuard(division, users, placement)
        self._clock: LayerClock | None = None
        self._batches = 0

    @property
    def layers(self) -> list[nn.Module]:
        """The modules that this rank's stages call."""
        own = self.stages.keys()
        return [layer for layer, users in self._division.layers.items() if own & users]

    def apply(self, mesh: Mesh) -> None:
        self._coordinator, division = mesh.coordinator, self._division
        self._layers = {
            layer: Placed(division.names[layer], stages, modules=list(layer.modules()))
            for layer, stages in division.layers.items()
        }
        named = self._model.named_parameters()
        self._tensors = {id(p): self._parameters[name] for name, p in named}
        for number in self.placement.stages_of(self._rank):
            layout = partial(self._layout, number)
            self.stages[number] = ReplayingStage(
                number, self._model, division.opened, layout, self._state
            )
        if self.placement.ranks == 1:
            return
        for layer, placed in self._layers.items():
            if self.stages.keys().isdisjoint(placed.stages):
                layer.register_forward_pre_hook(_Elsewhere(placed.name), prepend=True)
        for module in division.opened:
            if callable(getattr(type(module), "generate", None)):
                vars(module)["generate"] = _refuse_to_generate

    def loss(self, output: Any, batch: Any) -> torch.Tensor:
        if isinstance(output, Mapping):
            loss = output.get("loss")
        else:
            is_sequence = isinstance(output, tuple | list) and len(output) > 0
            loss = getattr(output, "loss", output[0] if is_sequence else output)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise AnyzeroError(
                f"{type(self._model).__name__} returned no loss. Put the labels in the batch. The "
                "model must return its loss alone, under the name loss, or first in a tuple."
            )
        return loss.reshape(())

    def finish_batch(self) -> None:
        """After batches 1, 2, 4 and so on, the stages learn what they need not send. Collective."""
        self._batches += 1
        if self._batches.bit_count() > 1 or self.placement.stages == 1 or self._section.send_unused:
            return
        own = [[n, list(stage.arrived), list(stage.read)] for n, stage in self.stages.items()]
        reports = [report for reports in self._coordinator.exchange(own) for report in reports]
        for number, stage in self.stages.items():
            sent = {key for n, arrived, _ in reports if n == number + 1 for key in arrived}
            stage.unwanted = sent.difference(*(read for n, _, read in reports if n > number))

    def measure_split(self, run_batch: Callable[[], object]) -> list[str]:
        if self.placement.stages == 1:
            return []
        names = {layer: placed.name for layer, placed in self._layers.items()}
        self._clock = clock = LayerClock(self._division.layers, names)
        try:
            run_batch()
        finally:
            self._clock = None
        return clock.even_split(self.placement.stages, self._coordinator)

    def _layout(self, number: int) -> StageLayout:
        buffers = {id(getattr(module, name)): placed for module, name, placed in self._buffers}
        tensors = self._tensors | buffers if buffers else self._tensors
        is_last = number == self.placement.stages - 1
        return StageLayout(number, is_last, self._layers, tensors, self._clock)


@dataclass(frozen=True)
class _Elsewhere:
    """The hook of a layer that only other ranks have. A stage's forward never gets to it."""

    name: str

    def __call__(self, module: nn.Module, args: Any) -> NoReturn:
        raise AnyzeroError(
            f"{self.name} was called on a rank whose stages lack it. Run a pipeline with "
            "engine.train_batch or engine.eval_batch. If an activation checkpoint called it, that "
            "spans two stages, so checkpoint each block by itself."
        )


def _refuse_to_generate(*args: Any, **kwargs: Any) -> NoReturn:
    raise AnyzeroError(
        f"generate cannot run on a pipeline, whose ranks each have a part. {_INSTEAD}"
    )
