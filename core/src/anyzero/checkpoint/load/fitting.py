"""Pair a model's tensors with a checkpoint's, by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from anyzero.checkpoint.format.manifest import Manifest, Parameter
from anyzero.checkpoint.format.reader import Reader
from anyzero.checkpoint.state.model import ModelState, is_frozen, weight_decoded_by
from anyzero.errors import CheckpointError
from anyzero.zero.sharded_param import ShardedParam

_SHOWN = 20
_DOES_NOT_FIT = "The checkpoint does not fit this model."


def match(model: ModelState, manifest: Manifest) -> dict[ShardedParam, Parameter]:
    """The model's parameters for which the checkpoint has weights of the right shape."""
    saved = {name: parameter for parameter in manifest.parameters for name in parameter.names}
    shapes, pairs = manifest.shapes(), {}
    for param, names in model.parameters.items():
        for name in reversed(names):
            if shapes.get(name) == list(param.unsplit_shape):
                pairs[param] = saved[name]
    return pairs


def require_fit(
    model: ModelState, manifest: Manifest, others: Mapping[str, Any], strict: bool
) -> None:
    """Raise, listing the differences, unless the shapes agree. With `strict`, so must the names.

    `others` are the checkpoint's buffers and extra state.
    """
    saved = {name: parameter for parameter in manifest.parameters for name in parameter.names}
    theirs = manifest.shapes() | {name: _shape(name, value) for name, value in others.items()}
    ours = {name: _shape(name, value) for name, value in model.others.items()}
    untied, self_loading = [], model.self_loading()
    for param, names in model.parameters.items():
        sources = {saved[name].weights for name in names if name in saved}
        was_excluded = sources == {None} and is_frozen(param)
        if not was_excluded:
            ours |= {name: list(param.unsplit_shape) for name in names}
        if len(sources) > 1:
            untied.append(" and ".join(names))
    for name in scales_left_out(model, manifest):
        ours.pop(name, None)
        theirs.pop(name, None)
    problems = {
        "Of another shape": [
            f"{name} is {theirs[name]} there and {shape} here"
            for name, shape in ours.items()
            if theirs.get(name, shape) != shape and name not in self_loading
        ]
    }
    if strict:
        present = {name for names in model.parameters.values() for name in names} | set(ours)
        problems["Missing from it"] = [name for name in ours if name not in theirs]
        problems["Not in the model"] = [name for name in theirs if name not in present]
        problems["Tied only in the model"] = untied
    if lines := [f"  {kind}: {_listed(names)}." for kind, names in problems.items() if names]:
        if not problems["Of another shape"]:
            lines.append("To load the rest, pass load_module_strict=False.")
        raise CheckpointError("\n".join([_DOES_NOT_FIT, *lines]))


def require_shape(name: str, theirs: Sequence[int] | None, ours: Sequence[int]) -> None:
    """For a split buffer, which is checked before this rank's box of it is read."""
    if theirs is None or list(theirs) != list(ours):
        raise CheckpointError(
            f"{_DOES_NOT_FIT}\n  Of another shape: {name} is {theirs} there and {list(ours)} here."
        )


def scales_left_out(model: ModelState, manifest: Manifest) -> set[str]:
    """The names that go with a quantised weight which the checkpoint lacks."""
    shapes = manifest.shapes() if model.scales else {}
    return {name for name, weight in model.scales.items() if weight not in shapes}


def require_same_quantisation(model: ModelState, reader: Reader, others: Mapping[str, Any]) -> None:
    """Codes that were saved mean nothing with another kind of scales, or cast to another dtype."""
    if not model.quantised:
        return
    saved = {n: p.weights for p in reader.manifest.parameters for n in p.names if p.weights}
    loaded, theirs = model.quantised & saved.keys(), {*saved, *others}
    differing = [
        name
        for param, names in model.parameters.items()
        for name in loaded.intersection(names)
        if reader.dtype(saved[name]) != param.flat.dtype
    ]
    differing += [w for name, w in model.scales.items() if w in loaded and name not in theirs]
    differing += [w for n in theirs - model.scales.keys() if (w := weight_decoded_by(n)) in loaded]
    if differing:
        raise CheckpointError(
            f"The checkpoint has {_listed(sorted(set(differing)))} quantised in another way. "
            "Load the model with the quantization_config that it was trained with."
        )


def _shape(name: str, value: Any) -> list[int] | None:
    is_buffer = isinstance(value, torch.Tensor) and not name.endswith("_extra_state")
    return list(value.shape) if is_buffer else None


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_SHOWN])
    return f"{shown}, and {len(names) - _SHOWN} more" if len(names) > _SHOWN else shown
