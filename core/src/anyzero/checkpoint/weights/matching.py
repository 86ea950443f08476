"""Find each of a model's tensors among saved weights, or say what is missing."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from anyzero.checkpoint.export import peft_names
from anyzero.checkpoint.export.description import transformers_model_in
from anyzero.checkpoint.export.hub_names import HubNames, HubTensor
from anyzero.checkpoint.export.lazy import Computed, Joined, Lazy
from anyzero.checkpoint.state.model import plain_name
from anyzero.checkpoint.weights.sources import SavedWeights
from anyzero.errors import CheckpointError, warn
from anyzero.zero.owners import shape_of

_SHOWN = 10
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


@dataclass(frozen=True)
class Match:
    """Where a model's state is to come from."""

    tensors: dict[str, Lazy]
    """For its parameters and buffers, under each of their names."""
    others: dict[str, Any]
    """For the other entries of its state dict, which only its modules know how to load."""


def match_weights(module: nn.Module, saved: SavedWeights) -> Match:
    """Raise unless the checkpoint has all that the model needs. The model is not changed."""
    own = dict(module.named_parameters(remove_duplicate=False))
    tensors: dict[str, torch.Tensor] = {**own, **dict(module.named_buffers(remove_duplicate=False))}
    entries = {plain_name(name): name for name in module.state_dict(keep_vars=True)}
    wanted = {plain: tensors[name] for plain, name in entries.items() if name in tensors}
    shapes = {name: shape_of(tensor) for name, tensor in wanted.items()}
    model = transformers_model_in(module)
    # A file may have the hub's names or the model's own. The hub's win a tie, as in transformers.
    namings = [model, None] if model is module and saved.may_have_hub_names else [None]
    prefix = getattr(model, "base_model_prefix", "")
    searches = [_Search(saved.state, HubNames(m, shapes), shapes, prefix) for m in namings]
    search = max(searches, key=lambda search: len(search.found))

    aliases: dict[torch.Tensor, list[str]] = {}
    for name, tensor in wanted.items():
        aliases.setdefault(tensor, []).append(name)
    found = {t: [n for n in names if n in search.found] for t, names in aliases.items()}
    others = {name: search.take(plain) for plain, name in entries.items() if name not in tensors}
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()

    def may_be_absent(tensor: torch.Tensor, name: str) -> bool:
        is_expected = name in saved.left_out or any(re.search(p, name) for p in optional)
        return is_expected and not tensor.is_meta

    missing = [n[0] for t, n in aliases.items() if not (found[t] or may_be_absent(t, n[0]))]
    missing += [name for name, key in others.items() if key is None]
    sources = {tensor: search.found[names[0]] for tensor, names in found.items() if names}
    unused = [name for name in saved.state if name not in search.used]
    _refuse(
        saved,
        {
            "Of another shape": search.misfits,
            "Missing from it": [name for name in missing if name not in search.misfit_names],
            "Quantised only there, or only here": [
                aliases[t][0] for t, lazy in sources.items() if not _can_cast(lazy.dtype, t.dtype)
            ],
            "Tied in the model, but different there": [
                " and ".join(names)
                for names in found.values()
                if not _are_equal([search.found[name] for name in names])
            ],
        },
        unused,
    )
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    if unused := [name for name in unused if not any(re.search(p, name) for p in ignored)]:
        warn(f"{saved.name} has entries that the model has no use for: {_listed(unused)}.")
    return Match(
        {name: sources[tensor] for name, tensor in tensors.items() if tensor in sources},
        {name: saved.state[key] for name, key in others.items() if key},
    )


class _Search:
    """What a state dict has of a model's tensors, if its names are those of `hub`."""

    def __init__(
        self, state: Mapping[str, Any], hub: HubNames, shapes: Mapping[str, torch.Size], prefix: str
    ) -> None:
        self.found: dict[str, Lazy] = {}
        self.used: set[str] = set()
        self.misfits: list[str] = []
        self.misfit_names: set[str] = set()
        self._state, self._hub, self._shapes = state, hub, shapes
        traces = [hub.trace(group) for group in hub.groups]
        self._keys = _keys_by_name(state, {name for trace in traces for name in trace}, prefix)
        for group, traced in zip(hub.groups, traces, strict=True):
            self._find(group, traced)

    def take(self, name: str) -> str | None:
        """Its key in the state dict, which then counts as used."""
        names = [name, *(name.replace(new, old) for new, old in _OLD_NAMES.items())]
        if key := next((self._keys[n] for n in names if n in self._keys), None):
            self.used.add(key)
        return key

    def _find(self, group: Sequence[str], traced: Mapping[str, HubTensor]) -> None:
        parts: dict[str, Lazy] = {}
        for name, expected in traced.items():
            part = self._state.get(self.take(name) or "")
            if isinstance(part, Lazy) and part.shape == expected.shape:
                parts[name] = part
            elif isinstance(part, Lazy):
                self.misfits.append(
                    f"{name} is {list(part.shape)} there and {list(expected.shape)} here"
                )
                self.misfit_names.update(group)
        if len(parts) < len(traced):
            return
        for name in group:
            shape, dtype = self._shapes[name], next(iter(parts.values())).dtype
            ranges = sorted((t.start, n) for n, t in traced.items() if t.source == name)
            pieces = [parts[hub_name] for _, hub_name in ranges]
            if len(pieces) == 1 and pieces[0].shape == shape:
                self.found[name] = pieces[0]
            elif sum(piece.shape.numel() for piece in pieces) == shape.numel():
                self.found[name] = Joined(pieces, shape, dtype)
            else:
                rearrange = partial(self._rearranged, name, group, parts)
                self.found[name] = Computed(rearrange, shape, dtype)

    def _rearranged(
        self, name: str, group: Sequence[str], parts: Mapping[str, Lazy]
    ) -> torch.Tensor:
        """Undo a transposition or the like. Converted positions show where each value went."""
        shape = self._shapes[name]
        positions = {n: torch.full(self._shapes[n], -1, device="cpu") for n in group if n != name}
        positions[name] = torch.arange(shape.numel(), device="cpu").view(shape)
        values = torch.empty(shape.numel(), dtype=next(iter(parts.values())).dtype, device="cpu")
        count = 0
        for hub_name, origins in self._hub.convert({n: positions[n] for n in group}).items():
            if origins.dtype == torch.int64:
                is_own = origins >= 0
                values[origins[is_own]] = parts[hub_name].contiguous()[is_own]
                count += int(is_own.sum())
        if count != shape.numel():
            raise CheckpointError(
                f"transformers computes {name} from the file's tensors as it loads them. "
                "Load this model with from_pretrained, and leave `checkpoint` out."
            )
        return values


def _keys_by_name(keys: Iterable[str], wanted: set[str], prefix: str) -> dict[str, str]:
    """A model may have been saved inside DDP, with a head that it now lacks, or without its own."""
    plain = {plain_name(key): key for key in keys}
    readings = [
        plain,
        {name.removeprefix("module."): key for name, key in plain.items()},
        {name.removeprefix(f"{prefix}."): key for name, key in plain.items()},
        {f"{prefix}.{name}": key for name, key in plain.items()},
    ]
    return max(readings, key=lambda reading: len(wanted & reading.keys()))


def _can_cast(saved: torch.dtype, own: torch.dtype) -> bool:
    if saved == own or torch.bool in (saved, own):  # masks have been saved as bytes and as floats
        return True
    return (
        saved.is_floating_point == own.is_floating_point and min(saved.itemsize, own.itemsize) > 1
    )


def _are_equal(tensors: Sequence[Lazy]) -> bool:
    first, others = tensors[:1], [tensor for tensor in tensors[1:] if tensor is not tensors[0]]
    return all(
        torch.equal(one.read(span), other.read(span).to(one.dtype))
        for one in first
        for other in others
        for span in _spans(one.shape.numel())
    )


def _spans(length: int, step: int = 1 << 22) -> Iterable[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _refuse(saved: SavedWeights, problems: Mapping[str, list[str]], unused: list[str]) -> None:
    if not (lines := [f"  {kind}: {_listed(names)}." for kind, names in problems.items() if names]):
        return
    if unused:
        lines.append(f"  Not in the model: {_listed(unused)}.")
    if peft_names.adapters_in(unused):
        lines.append("It is of a run with adapters. `anyzero export --merge` writes a whole model.")
    elif saved.left_out:
        lines.append("It was saved without its frozen parameters. Build the model with those.")
    raise CheckpointError("\n".join([f"{saved.name} does not fit this model.", *lines]))


def _listed(names: Collection[str]) -> str:
    shown = ", ".join(list(names)[:_SHOWN])
    return f"{shown}, and {len(names) - _SHOWN} more" if len(names) > _SHOWN else shown
