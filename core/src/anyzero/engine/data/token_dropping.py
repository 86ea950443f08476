"""Random layerwise token dropping: in training, a layer runs on a random part of each sequence."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from anyzero.config.data_schema import RandomLtd
from anyzero.engine.data.schedules import RandomLTDScheduler
from anyzero.errors import AnyzeroError, ConfigError

_MASKS = "attention_mask", "src_mask", "src_key_padding_mask", "key_padding_mask", "position_bias"


class TokenDropper:
    """The hooks of one layer. The tokens that it does not get pass by unchanged.

    They are hooks and not a module around the layer, so that the parameters keep their names.
    """

    def __init__(
        self,
        layer: nn.Module,
        section: RandomLtd,
        scheduler: RandomLTDScheduler,
        seed: Callable[[], int],
        is_in_use: Callable[[], bool],
    ) -> None:
        """`seed` gives the same number until the micro-batch ends, so recomputation agrees.

        The model outlives its engine, so the hooks do nothing once that no longer `is_in_use`.
        """
        self._is_in_use = is_in_use
        self._section, self._scheduler, self._seed = section, scheduler, seed
        self._is_batch_first = section.hidden_state_order == "batch_seq_dim"
        parameters = inspect.signature(type(layer).forward).parameters
        self._names = list(parameters)[1:]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if section.model_mask_name and section.model_mask_name not in parameters and not takes_any:
            raise ConfigError(
                f"random_ltd.model_mask_name is {section.model_mask_name!r}, but the arguments of "
                f"{type(layer).__name__} are {', '.join(self._names)}."
            )
        self._call: tuple[torch.Tensor, torch.Tensor] | None = None
        """The whole input of the call that is under way, and the places of the tokens it kept."""
        layer.register_forward_pre_hook(self._drop, with_kwargs=True)
        layer.register_forward_hook(self._put_back, prepend=True)

    def _drop(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._call = None
        if not (layer.training and self._is_in_use()):
            return None
        hidden = args[0] if args else kwargs[self._names[0]]
        if not (torch.is_tensor(hidden) and hidden.dim() == 3):
            raise AnyzeroError(
                f"Random-LTD needs the first argument of {type(layer).__name__} to be a tensor of "
                f"the shape {self._section.hidden_state_order}."
            )
        if kwargs.get("cu_seq_lens_q") is not None:
            raise AnyzeroError("Random-LTD cannot drop tokens from a batch with cu_seq_lens_q.")
        whole = self._batch_first(hidden)
        rows, length = whole.shape[:2]
        if (count := max(1, self._scheduler.get_current_seq())) >= length:
            return None
        generator = torch.Generator().manual_seed(self._seed())
        draws = torch.rand(rows, length, generator=generator, device="cpu")
        kept = draws.topk(count, sorted=False).indices.sort().values
        kept = kept.to(hidden.device, non_blocking=True)
        self._call = whole, kept

        named = dict(zip(self._names, args, strict=False)) | kwargs
        parts = {name: self._part_of(name, value, kept, length) for name, value in named.items()}
        parts[self._names[0]] = self._batch_first(_pick(whole, kept, 1)).contiguous()
        if parts.get("position_embeddings") is not None and parts.get("position_ids") is not None:
            parts["position_ids"] = _without_gaps(parts["position_ids"], kept)
        leading = [parts[name] for name in self._names[: len(args)]]
        return (*leading, *args[len(leading) :]), {name: parts[name] for name in kwargs}

    def _put_back(self, layer: nn.Module, args: Any, output: Any) -> Any:
        if self._call is None:
            return None
        (whole, kept), self._call = self._call, None
        part = output[0] if isinstance(output, tuple | list) else output
        if not torch.is_tensor(part):
            raise AnyzeroError(
                f"Random-LTD needs {type(layer).__name__} to return a tensor, or a tuple that "
                "begins with one."
            )
        part = self._batch_first(part)
        hidden = whole.to(part.dtype).scatter(1, kept[:, :, None].expand_as(part), part)
        hidden = self._batch_first(hidden).contiguous()
        return hidden if torch.is_tensor(output) else (hidden, *output[1:])

    def _batch_first(self, hidden: torch.Tensor) -> torch.Tensor:
        """It is its own inverse."""
        return hidden if self._is_batch_first else hidden.transpose(0, 1)

    def _part_of(self, name: str, value: Any, kept: torch.Tensor, length: int) -> Any:
        """An argument that has something for each token, for the tokens that are kept."""
        if name == "position_embeddings" and isinstance(value, tuple):
            return tuple(_pick(each, kept, 1) for each in value)
        if not torch.is_tensor(value):
            return value
        if name == "position_ids":
            return _pick(value, kept, 1)
        if name == "cache_position":
            return value[: kept.shape[1]]
        if name == self._section.model_mask_name or name in _MASKS:
            return self._part_of_mask(name, value, kept, length)
        return value

    def _part_of_mask(
        self, name: str, mask: torch.Tensor, kept: torch.Tensor, length: int
    ) -> torch.Tensor:
        rows, count = kept.shape
        is_of_keys = "padding" in name or (name == "attention_mask" and len(mask) == rows)
        if mask.shape == (length, length) and not is_of_keys:
            if self._section.model_type != "decoder":
                raise AnyzeroError(
                    f"Each sequence keeps other tokens, so an encoder's {name} needs a dimension "
                    "for the batch."
                )
            return mask[:count, :count]  # it is causal, and the tokens keep their order
        for dim in range(max(1, mask.dim() - 2), mask.dim()):
            if mask.shape[dim] == length:
                mask = _pick(mask, kept, dim)
        return mask


def _pick(values: torch.Tensor, kept: torch.Tensor, dim: int) -> torch.Tensor:
    """Each row's kept tokens along `dim`. If `values` has only one row, it serves them all."""
    shape = [len(kept), *[1] * (values.dim() - 1)]
    shape[dim] = kept.shape[1]
    values = values.expand(len(kept), *values.shape[1:])
    sizes = [*values.shape[:dim], kept.shape[1], *values.shape[dim + 1 :]]
    return values.gather(dim, kept.view(shape).expand(sizes))


def _without_gaps(positions: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """Count from 0 in each sequence. Flash attention would take a gap for the start of another."""
    starts = kept - positions
    places = torch.arange(kept.shape[1], device=kept.device)
    is_first = starts != starts.roll(1, dims=1)
    return places - (places * is_first).cummax(dim=1).values
