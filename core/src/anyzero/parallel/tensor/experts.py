"""Stacked experts, of which each rank has some of every expert's hidden features.

Such a module has no layers to put stubs in. So its division is rehearsed on a copy with one random
expert: the ranks' results must add up to the unsplit one.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anyzero.parallel.splitting import unsplit_shape
from anyzero.parallel.tensor._torch_private import bare_copy
from anyzero.parallel.tensor.layers import Segment, runs_of, take
from anyzero.parallel.tensor.regions import LocalConfig
from anyzero.parallel.tensor.rehearsal import apart, are_close, random_values, stand_in_for
from anyzero.parallel.tensor.styles import COLUMNS, Rule

_TOKENS = 3


class ExpertsLayout(NamedTuple):
    """One way to divide a module's stacked parameters."""

    cut: Mapping[str, tuple[int, Sequence[Segment]]]
    """The dimension that is cut, and its parts, by the parameter's name."""
    biases: Sequence[str]
    """The whole parameters that are added to the output, and so must count only once."""


def layouts_of(
    module: nn.Module, rules: Mapping[str, Rule], ranks: int, grain: int
) -> list[ExpertsLayout]:
    """The layouts to try, the likeliest first. `rules` are those that cut its own parameters."""
    shapes = {name: unsplit_shape(each) for name, each in module.named_parameters()}
    is_transposed = getattr(module, "is_transposed", False)
    dims, biases = {}, []
    for name, rule in rules.items():
        # transformers' styles name a dimension, and the config's a role.
        is_flipped = rule.is_from_config and is_transposed
        is_last = (rule.style not in COLUMNS) != is_flipped or name.endswith("bias")
        dims[name] = max(len(shapes[name]) - (1 if is_last else 2), 0)
    width = min(shapes[name][dim] for name, dim in dims.items())
    for name in sorted(shapes.keys() - dims.keys()):
        if (weight := name.removesuffix("_bias")) not in dims:
            return []
        if dims[weight] == (2 if is_transposed else 1):
            dims[name] = 1
        else:
            biases.append(name)
    sizes = {name: shapes[name][dim] for name, dim in dims.items()}
    if width < ranks or any(size % width for size in sizes.values()):
        return []
    segment = Segment.even(width, ranks, grain)
    end_to_end = {name: (dim, [segment] * (sizes[name] // width)) for name, dim in dims.items()}
    interleaved = {
        name: (dim, [Segment.of(segment.held, sizes[name])]) for name, dim in dims.items()
    }
    layouts = [ExpertsLayout(end_to_end, biases), ExpertsLayout(interleaved, biases)]
    return layouts if getattr(module, "is_concatenated", True) else layouts[::-1]


def right_layouts(
    module: nn.Module, layouts: Sequence[ExpertsLayout], ranks: int
) -> Iterator[ExpertsLayout] | None:
    """Those that give the unsplit result. `None` if the module's arguments cannot be guessed."""
    widths = dict.fromkeys(size for p in module.parameters() for size in unsplit_shape(p)[1:])
    for width in widths:
        if (whole := _run(module, width)) is not None:
            return filter(partial(_adds_up_to, whole, module, width, ranks), layouts)
    return None


def _adds_up_to(
    whole: torch.Tensor, module: nn.Module, width: int, ranks: int, layout: ExpertsLayout
) -> bool:
    total = torch.zeros_like(whole)
    for rank in range(ranks):
        part = _run(module, width, layout, rank)
        if part is None or part.shape != whole.shape:
            return False
        total += part
    return are_close(total, whole)


def _run(
    module: nn.Module, width: int, layout: ExpertsLayout | None = None, rank: int = 0
) -> torch.Tensor | None:
    """One expert's result as that rank, or with no layout, whole. `None` if the module fails."""
    x = random_values("input", [_TOKENS, width])
    count = unsplit_shape(next(module.parameters()))[0]

    def stand_in(name: str, tensor: torch.Tensor) -> torch.Tensor:
        shape = unsplit_shape(tensor)
        values = stand_in_for(name, [1, *shape[1:]] if shape[:1] == (count,) else shape, x)
        if layout and name in layout.cut:
            dim, segments = layout.cut[name]
            return take(values, dim, runs_of(segments, rank))
        return torch.zeros_like(values) if layout and rank and name in layout.biases else values

    try:
        with apart(), torch.no_grad():
            copy = bare_copy(module, stand_in)
            attributes = vars(copy)
            for name, value in attributes.items():
                if name == "config":  # other kernels may need a device
                    attributes[name] = LocalConfig(value, {"_experts_implementation": "eager"})
                elif name.endswith("experts") and type(value) is int and value == count:
                    attributes[name] = 1
            result = copy(x, *_routing_for(module))
    except Exception:  # the module's own code, on arguments that it may not expect
        return None
    return result if isinstance(result, torch.Tensor) else None


def _routing_for(module: nn.Module) -> list[Any]:
    """Arguments that send every token to the first expert, by the names that models give them."""
    names = list(inspect.signature(type(module).forward).parameters)[2:4]
    choices = torch.zeros(_TOKENS, 1, dtype=torch.long, device="cpu")
    weights = random_values("weights", choices.shape)
    return [weights if "weight" in name or "score" in name else choices for name in names]
