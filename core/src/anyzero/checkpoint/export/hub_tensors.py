"""A checkpoint's whole model as the hub has it: merged, renamed, and with every frozen weight."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from anyzero.checkpoint.export import peft_names
from anyzero.checkpoint.export.base_model import BaseModel
from anyzero.checkpoint.export.hub_names import HubNames, HubTensor, left_out
from anyzero.checkpoint.export.lazy import Computed, Joined, Lazy, Merged, Range
from anyzero.checkpoint.export.merging import Recipe, check_fit
from anyzero.checkpoint.export.state_dict import SavedModel, cast_of
from anyzero.errors import CheckpointError


class HubTensors:
    """The tensors of one export. Making it reads no weights, and finds what is missing."""

    def __init__(
        self,
        saved: SavedModel,
        recipes: Mapping[str, Recipe],
        model: Any,
        base: BaseModel | None,
        dtype: torch.dtype | None,
    ) -> None:
        """`model` is on the meta device, if there is one. `base` has what was not saved."""
        self._saved, self._recipes, self._base, self._dtype = saved, recipes, base, dtype
        self._converted: dict[str, torch.Tensor] = {}
        self._factors: tuple[Recipe | None, dict[str, torch.Tensor]] = None, {}
        expected = {} if model is None else {n: t.shape for n, t in model.state_dict().items()}
        self._shapes = {name: self._shape_of(name, expected) for name in recipes}
        self._hub = HubNames(model, self._shapes)
        omitted = left_out(model, recipes, lambda one, other: recipes[one] == recipes[other])
        self.tensors: dict[str, Lazy] = {}
        """By the hub's names."""
        for group in self._hub.groups:
            if not omitted.issuperset(group):
                self.tensors |= self._tensors_of(group)

    def _shape_of(self, name: str, expected: Mapping[str, torch.Size]) -> torch.Size:
        if tensor := self._saved.tensors.get(self._recipes[name].base):
            return tensor.shape
        assert self._base
        return expected[name] if name in expected else self._base.tensor(self._aliases(name)).shape

    def _aliases(self, name: str) -> list[str]:
        """The base may have a tied weight under any one of its names."""
        return [name, *map(peft_names.unwrapped, self._saved.absent[self._recipes[name].base])]

    def _tensors_of(self, group: Sequence[str]) -> dict[str, Lazy]:
        traced = self._hub.trace(group)
        if all(tensor.source for tensor in traced.values()):
            inputs = {name: self._merged(name, traced) for name in group}
            pairs = ((name, t, inputs[t.source]) for name, t in traced.items() if t.source)
            return {name: Range(whole, t.start, t.shape, whole.dtype) for name, t, whole in pairs}
        recipes = [self._recipes[name] for name in group]
        if self._base and all(r.base in self._saved.absent and not r.terms for r in recipes):
            found = {name: self._base.tensor([name], t.shape) for name, t in traced.items()}
            return {name: self._cast(tensor) for name, tensor in found.items()}
        inputs = {name: self._merged(name, {}) for name in group}
        return {
            name: Computed(partial(self._convert, inputs, name), t.shape, inputs[group[0]].dtype)
            for name, t in traced.items()
        }

    def _merged(self, name: str, traced: Mapping[str, HubTensor]) -> Lazy:
        """One of the plain model's tensors, in the export's dtype."""
        recipe = self._recipes[name]
        weight = self._saved.tensors.get(recipe.base) or self._from_base(name, traced)
        if not recipe.terms:
            return self._cast(weight) if recipe.base in self._saved.parameters else weight
        shapes = {factor: self._saved.tensors[factor].shape for factor in recipe.factors}
        check_fit(recipe, weight.dtype, shapes | {recipe.base: weight.shape})
        return Merged(weight, recipe, self._read_factors, weight.shape, self._dtype or weight.dtype)

    def _cast(self, weight: Lazy) -> Lazy:
        return Range(weight, 0, weight.shape, cast_of(weight.dtype, self._dtype))

    def _from_base(self, name: str, traced: Mapping[str, HubTensor]) -> Lazy:
        assert self._base
        shape, renamed = self._shapes[name], self._hub.renamed
        if name in renamed:
            return self._base.tensor([renamed.get(n, n) for n in self._aliases(name)], shape)
        ranges = sorted((t.start, n, t.shape) for n, t in traced.items() if t.source == name)
        if sum(size.numel() for *_, size in ranges) != shape.numel():
            raise CheckpointError(
                f"The base model has {name} in another layout, so it cannot be merged from there. "
                "Save the checkpoint with its frozen parameters, or export the adapter alone."
            )
        parts = [self._base.tensor([hub_name], size) for _, hub_name, size in ranges]
        return Joined(parts, shape, parts[0].dtype)

    def _read_factors(self, recipe: Recipe) -> dict[str, torch.Tensor]:
        """The last are kept, since each expert of a layer needs them in turn."""
        if self._factors[0] is not recipe:
            self._factors = recipe, {n: self._saved.tensors[n].contiguous() for n in recipe.factors}
        return self._factors[1]

    def _convert(self, inputs: Mapping[str, Lazy], hub_name: str) -> torch.Tensor:
        """A group is converted once, and each of its results is handed out once."""
        if hub_name not in self._converted:
            self._converted.clear()
            values = {name: tensor.contiguous() for name, tensor in inputs.items()}
            self._converted = self._hub.convert(values)
        return self._converted.pop(hub_name)
