"""Put a `PipelineModule` together from its layers' files and its stages' optimizers."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from anyzero.checkpoint.deepspeed.files import State
from anyzero.checkpoint.deepspeed.options import Copied, ImportOptions
from anyzero.checkpoint.deepspeed.tensors import Saved, Scattered, are_equal, spans_of
from anyzero.errors import CheckpointError

_TIED = "tied_modules."


def state_dict(layers: Mapping[int, State], tied: Mapping[int, str]) -> dict[str, Any]:
    """The whole module's, in its order. A tied layer's file has its number, but not its key."""
    if unknown := tied.keys() - layers.keys():
        raise CheckpointError(f"--tied names layer {min(unknown)}, which has no file.")
    prefixes = {n: f"{_TIED}{tied[n]}." for n in layers if n in tied}
    prefixes |= {n: f"{n}." for n in layers if n not in tied}
    state: dict[str, Any] = {}
    for number, prefix in prefixes.items():
        for name, value in layers[number].items():
            state.setdefault(prefix + name, value)
    return state


def tied_layers(
    layers: Mapping[int, State], trained: Iterable[tuple[str, Saved]]
) -> dict[int, str]:
    """The keys of the layers that have a trained tied module's weights, and none of their own."""
    tied: dict[str, list[tuple[str, Saved]]] = {}
    untied = set()
    for name, saved in trained:
        if name.startswith(_TIED):
            key, _, rest = name.removeprefix(_TIED).partition(".")
            tied.setdefault(key, []).append((rest, saved))
        else:
            untied.add(name.partition(".")[0])

    def is_in(layer: State, name: str, saved: Saved) -> bool:
        found = layer.get(name)
        return isinstance(found, torch.Tensor) and are_equal(saved.weights, Scattered.of(found))

    def is_copy(layer: State, copies: list[tuple[str, Saved]]) -> bool:
        return {n for n, _ in copies} == {n for n, saved in copies if is_in(layer, n, saved)}

    others = {number: layer for number, layer in layers.items() if str(number) not in untied}
    return {n: key for n, layer in others.items() for key in tied if is_copy(layer, tied[key])}


def merged(trained: Iterable[tuple[str, Saved]], options: ImportOptions) -> dict[str, Saved]:
    """Each parameter once, though several stages had a copy of a tied module."""
    copies: dict[str, list[Saved]] = {}
    for name, saved in trained:
        copies.setdefault(name, []).append(saved)
    return {name: _chosen(name, found, options) for name, found in copies.items()}


def _chosen(name: str, copies: list[Saved], options: ImportOptions) -> Saved:
    if len(copies) == 1 or options.split_of(name) == Copied(must_agree=False):
        return copies[0]
    if not name.startswith(_TIED):
        raise CheckpointError(
            f"Several stages trained {name}, so it is in a tied layer, whose key stage 0 does not "
            f"save. Pass --tied {name.partition('.')[0]}=KEY, with the key of its TiedLayerSpec."
        )
    # DeepSpeed keeps only `tied_weight_attr` equal. A stage may have the rest and never use it.
    first, *others = [copy for copy in copies if _had_gradients(copy)] or copies
    if not all(are_equal(first.weights, other.weights) for other in others):
        raise CheckpointError(
            f"The stages have different values of {name}, which is one parameter here. To take "
            f"the first stage's, pass --split '{name}=first'."
        )
    return first


def _had_gradients(saved: Saved) -> bool:
    return any(
        state.read(span).any() for state in saved.shaped.values() for span in spans_of(state)
    )
