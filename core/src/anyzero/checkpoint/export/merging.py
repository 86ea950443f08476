"""Add LoRA adapters to the weights that they adapt, a few rows at a time."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from anyzero.checkpoint.export import peft_names
from anyzero.checkpoint.format.description import Description, LoraLayer
from anyzero.errors import CheckpointError

_BLOCK, _FEWEST_BLOCKS = 1 << 20, 16
"""The most elements that are merged at once. A small tensor is divided too."""
# A key of a config that ends in "_config" chooses a variant, but for these.
_HARMLESS = re.compile(r"(loftq|eva|corda|astra|lora_ga|runtime)_config")
_VARIANTS = ("alora_invocation_tokens", "use_qalora", "use_bdlora", "target_parameters")


@dataclass(frozen=True)
class Term:
    """What one adapter adds to a tensor: `scaling` times B @ A, or for a bias times B alone."""

    a: str | None
    b: str
    scaling: float
    transposed: bool = False
    experts: int = 1
    magnitude: str | None = None
    """DoRA's: the norm that each output's weights are then given."""


@dataclass(frozen=True)
class Recipe:
    """How to make one of the plain model's tensors, from names in the state dict."""

    base: str
    terms: tuple[Term, ...] = ()

    @property
    def factors(self) -> list[str]:
        return [name for t in self.terms for name in (t.a, t.b, t.magnitude) if name]


def refuse_obstacle(description: Description) -> None:
    if description.obstacle:
        raise _cannot_merge(description.obstacle)


def recipes_for(origins: Mapping[str, str], description: Description) -> dict[str, Recipe]:
    """By the plain model's names. Tensors that are still tied after merging have equal recipes.

    `origins` gives, for each name in the state dict, the first name of the same tensor.
    """
    refuse_obstacle(description)
    if not description.layers:
        return {name: Recipe(origin) for name, origin in origins.items()}
    recipes = {}
    for plain, name in peft_names.base_names(origins, description.copies).items():
        terms = tuple(_terms(name, origins, description.layers))
        if len(terms) > 1 and any(term.magnitude for term in terms):
            raise _cannot_merge(f"{plain} has DoRA and another active adapter")
        recipes[plain] = Recipe(origins[name], terms)
    return recipes


def layers_from_config(
    config: Mapping[str, Any],
    adapter: str,
    shapes: Mapping[str, Sequence[int]],
    model: Any,
) -> dict[str, LoraLayer]:
    """As `Description.layers`, for a model that was not described with this adapter active.

    `model` is the plain one, if it is known.
    """
    for key, value in config.items():
        if value and (key in _VARIANTS or (key.endswith("_config") and not _HARMLESS.match(key))):
            raise _cannot_merge(f"the config of {adapter} sets {key}")
    layers, modules = {}, {} if model is None else dict(model.named_modules())
    for layer, a in peft_names.lora_layers(shapes, adapter).items():
        plain, rank = peft_names.unwrapped(layer), shapes[a][0]
        try:
            patterns = (config.get("alpha_pattern") or {}).items()
            alphas = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", plain))
            alpha = next(alphas, config["lora_alpha"])
            scaling = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        except (AttributeError, KeyError, TypeError, re.error):
            raise _cannot_merge(f"{adapter} has no valid lora_alpha and alpha_pattern") from None
        is_transposed = bool(config.get("fan_in_fan_out"))
        if plain in modules:  # peft overrules a config that is wrong about this
            is_transposed = type(modules[plain]).__name__ == "Conv1D"
        is_transposed |= ".lora_embedding_A." in a
        layers[layer] = LoraLayer(scalings={adapter: scaling}, transposed=is_transposed)
    return layers


def check_fit(recipe: Recipe, dtype: torch.dtype, shapes: Mapping[str, Sequence[int]]) -> None:
    """Raise unless the recipe's terms can be added to its base."""
    shape = shapes[recipe.base]
    for term in recipe.terms:
        if not dtype.is_floating_point or dtype.itemsize == 1:
            raise _cannot_merge(f"{recipe.base} is quantised")
        if term.a is None:
            continue
        a, b = shapes[term.a], shapes[term.b]
        sizes = [b[0], math.prod(a[1:])][:: -1 if term.transposed else 1]
        found = list(shape[1:]) if term.experts > 1 else [shape[0], math.prod(shape[1:])]
        if sizes != found:
            raise _cannot_merge(f"{term.a} is for a weight of {sizes}, but it has {list(shape)}")


class Merger:
    """One tensor with its adapters added, in fp32 or wider."""

    def __init__(
        self,
        recipe: Recipe,
        shape: Sequence[int],
        read_base: Callable[[slice], torch.Tensor],
        factors: Mapping[str, torch.Tensor],
    ) -> None:
        """`read_base` gives rows of the base, which are not written to."""
        self._terms, self._shape = recipe.terms, shape
        self._read_base, self._factors = read_base, factors

    def blocks(self) -> Iterator[slice]:
        """Ranges of rows that are small enough to merge at once."""
        rows, width = self._shape[0], max(1, math.prod(self._shape[1:]))
        step = max(1, min(_BLOCK // width, rows // _FEWEST_BLOCKS))
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def merged(self, rows: slice) -> torch.Tensor:
        """After the first call, the base's rows may be overwritten as they are merged."""
        block, term = self._sum(rows), self._terms[0]
        if term.magnitude:
            matrix, magnitude = block.flatten(1), self._factors[term.magnitude].flatten().to(block)
            if term.transposed:
                matrix *= magnitude / self._column_norms
            else:
                matrix *= (magnitude[rows] / torch.linalg.vector_norm(matrix, dim=1))[:, None]
        return block

    @cached_property
    def _column_norms(self) -> torch.Tensor:
        squares = (self._sum(rows).square_().sum(0) for rows in self.blocks())
        return sum(squares, next(squares)).sqrt()

    def _sum(self, rows: slice) -> torch.Tensor:
        base = self._read_base(rows)
        dtype = torch.promote_types(base.dtype, torch.float32)
        block = base.to(dtype, copy=True, memory_format=torch.contiguous_format)
        for term in self._terms:
            b = self._factors[term.b]
            if term.a is None:
                block.add_(b[rows].to(block), alpha=term.scaling)
                continue
            a, b = self._factors[term.a].flatten(1), b.flatten(1)
            if term.experts > 1:  # peft has A's rows by expert, and B's columns by rank
                a = a.unflatten(0, (term.experts, -1))[rows]
                b = b.unflatten(1, (-1, term.experts)).permute(2, 0, 1)[rows]
            left, right = (a.mT, b.mT) if term.transposed else (b, a)
            if term.experts > 1:
                block.baddbmm_(left.to(block), right.to(block), alpha=term.scaling)
            else:
                block.flatten(1).addmm_(left[rows].to(block), right.to(block), alpha=term.scaling)
        return block


def _terms(
    name: str, origins: Mapping[str, str], layers: Mapping[str, LoraLayer]
) -> Iterator[Term]:
    """Wrappers nest where several parameters of one module have adapters."""
    owner, _, parameter = name.rpartition(".")
    while owner.endswith(".base_layer"):
        owner = owner.removesuffix(".base_layer")
        if (layer := layers.get(owner)) is None:
            continue
        for adapter, scaling in layer.scalings.items():
            a, b, magnitude = (
                origins.get(f"{owner}.lora_{part}.{adapter}.weight")
                or origins.get(f"{owner}.lora_embedding_{part}.{adapter}")
                for part in ("A", "B", "magnitude_vector")
            )
            bias = origins.get(f"{owner}.lora_B.{adapter}.bias")
            if not (a and b):
                raise _cannot_merge(f"the state dict lacks the adapter {adapter} of {owner}")
            if bias and f"{owner}.base_layer.bias" not in origins:
                raise _cannot_merge(f"{owner} has no bias for lora_bias to go in")
            if parameter == layer.parameter:
                yield Term(a, b, scaling, layer.transposed, layer.experts, magnitude)
            elif parameter == "bias" and bias:
                yield Term(None, bias, scaling)


def _cannot_merge(cause: str) -> CheckpointError:
    return CheckpointError(
        f"The adapters cannot be merged, because {cause}. Export the adapter alone, and serve it "
        "beside its base or merge it with peft."
    )
