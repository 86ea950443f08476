"""From a transformers model's own names to the hub's, which `save_pretrained` writes.

transformers renames some tensors as it loads them, and fuses others, such as a layer's experts.
It can undo that for a whole state dict. Here it does so for a few tensors at a time.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from anyzero.errors import CheckpointError


class HubTensor(NamedTuple):
    """A tensor under a hub name. If it is just a range of one of the model's, `source` is that."""

    shape: torch.Size
    source: str | None = None
    start: int = 0


class HubNames:
    """The hub's form of one model's tensors. Without a model, every name stays as it is."""

    def __init__(self, model: Any, shapes: Mapping[str, Sequence[int]]) -> None:
        self._shapes = {name: torch.Size(shape) for name, shape in shapes.items()}
        self.groups = [[name] for name in shapes]
        """The model's names. Those that must be converted together share a list."""
        self.renamed = {name: name for name in shapes}
        """The hub's name for each tensor whose values stay as they are."""
        if model is None or not (conversions := _conversions_to_undo(model)):
            return
        self._model = _WholeModel(model, conversions, self._on_meta)
        converters = [c.reverse_transform() for c in conversions[::-1] if hasattr(c, "operations")]
        groups: dict[tuple[str, bool], list[str]] = {}
        for name in shapes:
            matches = (converter.rename_source_key(name) for converter in converters)
            target = next((target for target, pattern in matches if pattern is not None), None)
            groups.setdefault((target or name, target is None), []).append(name)
        self.groups = list(groups.values())
        # All at once, since one renaming may depend on whether another has matched.
        kept = {name: self._on_meta(name) for name, is_kept in groups if is_kept}
        new_names = {id(tensor): name for name, tensor in self._revert(kept).items()}
        self.renamed = {name: new_names[id(tensor)] for name, tensor in kept.items()}

    def convert(self, group: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The hub's tensors, from the values of one of the `groups`."""
        if (first := next(iter(group))) in self.renamed:
            return {self.renamed[first]: group[first]}
        return self._revert(group)

    def trace(self, group: Sequence[str]) -> dict[str, HubTensor]:
        """What `convert` would give, without any values."""
        if group[0] in self.renamed:
            return {self.renamed[group[0]]: HubTensor(self._shapes[group[0]], group[0])}
        inputs = {name: self._on_meta(name) for name in group}
        try:
            with _KeepingViews():
                outputs = self._revert(inputs)
        except CheckpointError:  # it needed a copy after all
            outputs = self._revert(inputs)
        sources = {tensor.untyped_storage(): name for name, tensor in inputs.items()}
        traced = {}
        for name, tensor in outputs.items():
            source = sources.get(tensor.untyped_storage()) if tensor.is_contiguous() else None
            traced[name] = HubTensor(tensor.shape, source, int(tensor.storage_offset()))
        return traced

    def _on_meta(self, name: str) -> torch.Tensor:
        return torch.empty(self._shapes[name], device="meta")

    def _revert(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        revert = import_module("transformers.core_model_loading").revert_weight_conversion
        try:
            return dict(revert(self._model, dict(tensors)))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"transformers cannot give {next(iter(tensors))} its name on the hub. "
                f"{type(error).__name__}: {error}"
            ) from error


def left_out(model: Any, names: Collection[str], is_same: Callable[[str, str], bool]) -> set[str]:
    """The names that `save_pretrained` omits, such as that of a head tied to the embedding."""
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    pairs = tied_names(model, names)
    return {*ignored, *(tied for tied, source in pairs.items() if is_same(tied, source))}


def tied_names(model: Any, names: Collection[str]) -> dict[str, str]:
    """For each name that `from_pretrained` ties to another, that other."""
    pairs = getattr(model, "all_tied_weights_keys", None) or {}
    return {tied: source for tied, source in pairs.items() if tied in names and source in names}


def conversions_of(model: Any) -> list[str] | None:
    """Those that `from_pretrained` found a use for, or `None` if it did not make the model."""
    used = getattr(model, "_weight_conversions", None)
    return None if used is None else list(map(_identity, used))


def set_conversions(model: Any, recorded: list[str] | None) -> None:
    """Make a new model remember those. If one is unknown here, it keeps its class's usual."""
    with suppress(ImportError):
        library = import_module("transformers.conversion_mapping")
        known = {_identity(c): c for c in library.get_model_conversion_mapping(model)}
        if recorded is not None and known.keys() >= set(recorded):
            model._weight_conversions = [known[identity] for identity in recorded]


def _identity(conversion: Any) -> str:
    return f"{getattr(conversion, 'scope_prefix', None)}: {conversion!r}"


def _conversions_to_undo(model: Any) -> list[Any]:
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    try:
        library = import_module("transformers.conversion_mapping")
    except ImportError:  # before transformers 5
        return []
    # Only a load can tell whether the files had a prefix, so `save_pretrained` adds none.
    usual = library.get_model_conversion_mapping(model, add_legacy=False)
    return [conversion for conversion in usual if type(conversion).__name__ != "PrefixChange"]


class _WholeModel:
    """The model as conversions expect it: with no adapters, and with parameters of whole shapes."""

    def __init__(
        self, model: Any, conversions: list[Any], get_parameter: Callable[[str], torch.Tensor]
    ) -> None:
        self._model, self._weight_conversions = model, conversions
        self.get_parameter = get_parameter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _KeepingViews(TorchFunctionMode):
    """A mode in which `contiguous` copies nothing, so each result shows where it came from."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **(kwargs or {}))
