"""The sizes that planning goes by. They are alike on every rank, even if the boxes are not."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from anyzero.mesh.model_specs import ModelSpecs
from anyzero.zero.owners import shape_of


class _Boxes(NamedTuple):
    """A summary of the ranks' boxes of one parameter."""

    mean: int
    largest: int
    pipeline_rank: int | None


class Sizes:
    """What counts the elements of parameters, on the ranks that have any of them."""

    def __init__(self, specs: ModelSpecs | None) -> None:
        self._specs = specs
        self._summaries: dict[int, _Boxes] = {}
        """By the identity of a `Split`, which the same parameter of many layers shares."""

    def mean(self, parameters: Iterable[torch.Tensor]) -> int:
        """Their size on the average rank of their pipeline stage."""
        return sum(self._boxes_of(parameter).mean for parameter in parameters)

    def largest(self, parameters: Iterable[torch.Tensor]) -> int:
        """The most that any rank may have of them. An expert's average box is far smaller."""
        return sum(self._boxes_of(parameter).largest for parameter in parameters)

    def per_rank(self, parameters: Iterable[torch.Tensor]) -> int:
        """Their size on the average rank of the job."""
        stages = self._specs.mesh.size_of(["pp"]) if self._specs else 1
        summaries = map(self._boxes_of, parameters)
        return sum(b.mean if b.pipeline_rank is None else b.mean // stages for b in summaries)

    def pipeline_rank(self, parameter: torch.Tensor) -> int | None:
        """The one rank along `pp` that has the parameter, if the others have nothing of it."""
        return self._boxes_of(parameter).pipeline_rank

    def is_only_copy_of_expert(self, parameter: torch.Tensor) -> bool:
        """Whether it is of experts that are divided among all the ranks that could shard it."""
        specs = self._specs
        if specs is None or "ep" not in specs.distribution_of(parameter).split_axes:
            return False
        return specs.mesh.size_of(["expert_dp"]) == 1

    def _boxes_of(self, parameter: torch.Tensor) -> _Boxes:
        if not (self._specs and (split := self._specs.splits.get(parameter))):
            return _Boxes(numel := shape_of(parameter).numel(), numel, None)
        if id(split) not in self._summaries:
            mesh, axes = self._specs.mesh, self._specs.distribution_of(parameter).split_axes
            numels = [math.prod(box.sizes) for box in split.boxes]
            holders = {mesh.index_along(["pp"], rank) for rank, n in enumerate(numels) if n}
            holder = holders.pop() if "pp" in axes and len(holders) == 1 else None
            among = [axis for axis in axes if axis != "pp" or holder is None]
            mean = math.prod(split.shape) // mesh.size_of(among)
            self._summaries[id(split)] = _Boxes(mean, max(numels), holder)
        return self._summaries[id(split)]
