"""What a model that the config has split remembers, so that it is never split a second time."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from anyzero.config import Config
from anyzero.errors import ConfigError
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.mesh import Mesh

_ATTRIBUTE = "_split_record"
_SECTIONS = {"tensor_parallel", "sequence_parallel_size", "expert_parallel", "pipeline"}


class SplitRecord:
    """The plan that was carried out on a model. It is kept on the model, and outlasts engines."""

    def __init__(
        self,
        model: nn.Module,
        plan: Any,
        described: Iterable[torch.Tensor],
        config: Config,
        mesh: Mesh,
    ) -> None:
        """`described` are the tensors that the `SplitPlan` has specs for."""
        self.plan, self._model, self._described = plan, model, set(described)
        self.engine: nn.Module | None = None
        """One that the script does not have, and without which no tensor could be made whole."""
        self._mesh, self._facts = str(mesh.shape), _facts(config, mesh.shape, mesh.rank)
        self._names = {name for name, _ in model.named_parameters(remove_duplicate=False)}

    def keep(self) -> None:
        """Also on each split layer, since a part of the model may go to another `initialize`."""
        for module in self._model.modules():
            if module is self._model or not self._described.isdisjoint(module.parameters(False)):
                vars(module)[_ATTRIBUTE] = self

    def check_parameters(self) -> None:
        """Raise if the model has changed in a way that the plan would have had to know of."""
        model = self._model
        names = (name for name, _ in model.named_parameters(remove_duplicate=False))
        if self._described and (new := next((n for n in names if n not in self._names), None)):
            raise ConfigError(
                f"{new} was added to a model that is split already, so it has no place in the "
                "split. Add adapters and heads before initialize."
            )
        if not self._described.issubset({*model.parameters(), *model.buffers()}):
            raise ConfigError(
                "A tensor of a split layer was replaced or taken away. Resize and change the "
                "model before initialize."
            )

    def __reduce__(self) -> tuple[Callable[[], object], tuple[()]]:
        """A copy of the model is split too, but this plan is not its own."""
        return object, ()


def record_of(model: nn.Module) -> SplitRecord | None:
    record = vars(model).get(_ATTRIBUTE)
    return record if isinstance(record, SplitRecord) and record._model is model else None


def earlier_split(
    model: nn.Module, config: Config, shape: MeshShape, rank: int
) -> SplitRecord | None:
    """The model's record, if it has one. Raise unless the split can stay exactly as it is."""
    if (record := record_of(model)) is None:
        if marked := [name for name, m in model.named_modules() if _ATTRIBUTE in vars(m)]:
            raise ConfigError(
                f"{marked[0] or 'The model'} was split by an earlier initialize, and this model "
                "is a copy, a part or a wrapper of that one. Copy or wrap a model before it is "
                "split. To go on from its weights, save them, and load them into a new model."
            )
        return None
    if record._facts != _facts(config, shape, rank):
        raise ConfigError(
            f"An earlier initialize has split this model over the mesh {record._mesh}, and it "
            f"cannot be split anew. Give the same mesh, and the same {', '.join(sorted(_SECTIONS))}"
            " in the config. Or save a checkpoint, and load that into a new model."
        )
    record.check_parameters()
    return record


def _facts(config: Config, shape: MeshShape, rank: int) -> list[Any]:
    places = [(shape.size_of([a]), shape.index_along([a], rank)) for a in ("pp", "sp", "tp", "ep")]
    return [shape.size, places, config.model_dump(include=_SECTIONS)]
