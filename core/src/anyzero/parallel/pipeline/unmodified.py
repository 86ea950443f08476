"""The stages of a model that was not written for a pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from anyzero._torch_private import version
from anyzero.config.pipeline_schema import Pipeline
from anyzero.errors import AnyzeroError, ConfigError
from anyzero.mesh.mesh import Mesh
from anyzero.parallel.pipeline._torch_private import saved_buffers
from anyzero.parallel.pipeline.holdings import ranks_using, specs_of, tied_weights_of
from anyzero.parallel.pipeline.layout.division import Division
from anyzero.parallel.pipeline.replay.forward import Placed, StageLayout
from anyzero.parallel.pipeline.replay.stage import ReplayingStage
from anyzero.parallel.pipeline.stage import Placement
from anyzero.parallel.splitting import unsplit_shape

_IS_CUT = "_is_cut_into_stages"
_INSTEAD = "Export a checkpoint, and load that into a model that is not a pipeline."


class StagedModules:
    """An unmodified model's plan, and this rank's part of its pipeline."""

    def __init__(
        self, model: nn.Module, section: Pipeline, placement: Placement, rank: int
    ) -> None:
        if any(_IS_CUT in vars(module) for module in model.modules()):
            raise ConfigError(
                "The model is a pipeline already, and this rank has only its own layers. Build it "
                "again, and load a checkpoint of the earlier engine."
            )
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
        self._shared_buffers: dict[str, tuple[torch.Tensor, int]] = {}
        for number in self.placement.stages_of(self._rank):
            layout = partial(self._layout, number)
            self.stages[number] = ReplayingStage(number, self._model, division.opened, layout)
        if self.placement.ranks == 1:
            return
        vars(self._model)[_IS_CUT] = True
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
        before, self._shared_buffers = self._shared_buffers, {}
        if self._batches.bit_count() > 1 or self.placement.stages == 1:
            return
        own = [[n, list(stage.arrived), list(stage.read)] for n, stage in self.stages.items()]
        everyone = self._coordinator.exchange([own, self._changed_since(before)])
        if changed := [name for _, names in everyone for name in names]:
            raise AnyzeroError(
                f"The forward changes the buffer {changed[0]}, which the stages of several ranks "
                "use, so their copies would drift apart. Use it in one place, or freeze it."
            )
        reports = [report for reports, _ in everyone for report in reports]
        for number, stage in self.stages.items() if not self._section.send_unused else ():
            sent = {key for n, arrived, _ in reports if n == number + 1 for key in arrived}
            stage.unwanted = sent.difference(*(read for n, _, read in reports if n > number))

    def _changed_since(self, before: Mapping[str, tuple[torch.Tensor, int]]) -> list[str]:
        now = {placed.name: getattr(module, name) for module, name, placed in self._buffers}
        return [n for n, (old, was) in before.items() if now[n] is not old or version(old) != was]

    def _layout(self, number: int) -> StageLayout:
        buffers = {}
        for module, name, placed in self._buffers:
            buffers[id(buffer := getattr(module, name))] = placed
            if len(placed.stages) > 1 and len(ranks_using(placed.stages, self.placement)) > 1:
                self._shared_buffers.setdefault(placed.name, (buffer, version(buffer)))
        tensors = self._tensors | buffers if buffers else self._tensors
        return StageLayout(number, number == self.placement.stages - 1, self._layers, tensors)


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
