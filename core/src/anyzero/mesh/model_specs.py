"""The specs of all of a model's tensors, checked against the mesh and against the other ranks'."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from anyzero.errors import ConfigError
from anyzero.mesh.axes import DATA_AXES, MeshShape
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.param_spec import Box, Distribution, ParamSpec, Split


class ModelSpecs:
    """The record of how each parameter and buffer is distributed. Until `add`, none is split."""

    def __init__(
        self, mesh: MeshShape, sums_gradients: bool = False, repeats_loss: bool = False
    ) -> None:
        """A spec that names no divisor averages over the data axes, unless it `sums_gradients`.

        It averages over sp too if the job `repeats_loss`: each rank there has the whole loss.
        """
        self.mesh = mesh
        averaged = (() if sums_gradients else DATA_AXES) + (("sp",) if repeats_loss else ())
        self._divisor = mesh.size_of(averaged)
        self.splits: dict[torch.Tensor, Split] = {}
        """For the tensors that are split. It has every rank's box after `compare_boxes`."""
        self._default = self._resolve(ParamSpec())
        self._distributions: dict[torch.Tensor, Distribution] = {}
        self.names: dict[torch.Tensor, str] = {}
        """Of the tensors that were given a spec."""

    @property
    def distributions(self) -> list[Distribution]:
        """Each one that a tensor may have, in the same order on every rank."""
        return list(dict.fromkeys([self._default, *self._distributions.values()]))

    def distribution_of(self, tensor: torch.Tensor) -> Distribution:
        return self._distributions.get(tensor, self._default)

    def add(
        self,
        model: nn.Module,
        specs: Mapping[Any, ParamSpec],
        shape_of: Callable[[torch.Tensor], torch.Size],
    ) -> None:
        """Take this rank's specs, and raise if one cannot be right whatever the others' are."""
        names = {
            tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        if not isinstance(specs, Mapping) or not all(key in names for key in specs):
            raise ConfigError(
                "param_specs= must be a dict whose keys are the model's own parameters or buffers."
            )
        # In the model's order, which is the same on every rank.
        self.names = {tensor: name for tensor, name in names.items() if tensor in specs}
        for tensor in self.names:
            with self._naming(tensor):
                self._add(tensor, specs[tensor], tuple(shape_of(tensor)))

    def compare_boxes(self, coordinator: Coordinator) -> None:
        """Learn and check the other ranks' boxes. All must split the same tensors. Collective."""
        if not self.splits:
            return
        # Layers repeat, so a large model has few different boxes to send and to check.
        own = [split.boxes[0] for split in self.splits.values()]
        numbers = {box: number for number, box in enumerate(dict.fromkeys(own))}
        everyone = coordinator.exchange([[b.to_json() for b in numbers], [numbers[b] for b in own]])
        tables = [list(map(Box.from_json, table)) for table, _ in everyone]
        choices = zip(*(chosen for _, chosen in everyone), strict=True)
        checked: dict[object, Split] = {}
        for (tensor, split), chosen in zip(list(self.splits.items()), choices, strict=True):
            distribution = self.distribution_of(tensor)
            if (key := (split.shape, distribution, chosen)) not in checked:
                boxes = [table[number] for table, number in zip(tables, chosen, strict=True)]
                checked[key] = Split(split.shape, boxes)
                with self._naming(tensor):
                    checked[key].check(distribution, self.mesh)
            self.splits[tensor] = checked[key]

    def describe(self, tensor: torch.Tensor) -> str:
        """What every rank's spec for it must have in common. It is empty for the default."""
        split_axes, sum_axes, divisor = distribution = self.distribution_of(tensor)
        if distribution == self._default:
            return ""
        return f"split over {list(split_axes)}, summed over {list(sum_axes)}, divisor {divisor:g}"

    def _resolve(self, spec: ParamSpec) -> Distribution:
        divisor = self._divisor if spec.divisor is None else spec.divisor
        return Distribution.of(replace(spec, divisor=divisor), self.mesh)

    def _add(self, tensor: torch.Tensor, spec: ParamSpec, sizes: tuple[int, ...]) -> None:
        if not isinstance(spec, ParamSpec):
            raise ConfigError(f"It is a {type(spec).__name__}, and must be a ParamSpec.")
        if isinstance(spec.split_over, str) or isinstance(spec.sum_over, str):
            raise ConfigError('split_over and sum_over take a list of axes, such as ["tp"].')
        self._distributions[tensor] = distribution = self._resolve(spec)
        if spec.split_over and (spec.shape is None or (spec.offsets, spec.ranges) == (None, None)):
            raise ConfigError("It is split, so it needs the unsplit shape, and the box's offsets.")
        shape = sizes if spec.shape is None else tuple(map(operator.index, spec.shape))
        box = _box_of(spec, shape, sizes)
        box.check(shape)
        if distribution.split_axes:
            self.splits[tensor] = Split(shape, [box])
        elif sizes != shape:
            raise ConfigError(
                f"It has only {box} of the shape {shape}, but split_over names no axis with more "
                f"than one rank in the mesh {self.mesh}."
            )

    @contextmanager
    def _naming(self, tensor: torch.Tensor) -> Iterator[None]:
        try:
            yield
        except (ConfigError, TypeError) as error:
            raise ConfigError(f"The ParamSpec of {self.names[tensor]} is wrong. {error}") from None


def _box_of(spec: ParamSpec, shape: tuple[int, ...], sizes: tuple[int, ...]) -> Box:
    if spec.ranges is None:
        offsets = [0] * len(sizes) if spec.offsets is None else spec.offsets
        if not len(shape) == len(offsets) == len(sizes):
            raise ConfigError(f"Its shape and offsets must have {len(sizes)} dimensions.")
        return Box.at(offsets, sizes)
    if spec.offsets is not None:
        raise ConfigError("It has both offsets and ranges. Give one of them.")
    if (box := Box.of(spec.ranges)).sizes != sizes:
        raise ConfigError(f"Its ranges make the shape {box.sizes}, but the tensor's is {sizes}.")
    return box
