"""Run one of transformers' attention functions on some heads of the whole sequence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import never_compiled
from anyzero.errors import AnyzeroError
from anyzero.parallel.sequence.heads import HeadExchange
from anyzero.parallel.sequence.slices import Slices

KEYWORD = "sequence_slices"
"""The keyword under which a decoder's layers hand its `SplitCall` on to attention. A checkpoint
keeps a layer's keywords, so a recomputation gets its own call, whatever has run since."""

UNMIXED = object()
"""In place of a `SplitCall`, it makes attention treat each token by itself."""

_SINKS = ("s_aux", "sinks")  # one value for each head
_MARK = "is_slice_of_sequence"


@dataclass(eq=False)
class SplitCall:
    """One call of a decoder on slices: what its layers need to know of the whole sequence."""

    slices: Slices
    position_ids: torch.Tensor | None = None
    """Of the whole sequence."""
    passed_on: frozenset[str] = frozenset()
    """The caller's keywords, which reach attention as they were given."""
    has_masks: bool = True
    """Whether masks have been made for the whole sequence."""
    attended: set[nn.Module] = field(default_factory=set)

    def whole_positions(self, own: torch.Tensor) -> torch.Tensor:
        """A model with positions along several axes picks one, so only gathering can tell which."""
        if self.position_ids is not None and self.position_ids.dim() == own.dim() == 2:
            return self.position_ids
        return self.slices.gather(own, -1)


def mark_as_slice(position_ids: torch.Tensor) -> None:
    """For a loader, so that its slices are never taken for whole sequences."""
    setattr(position_ids, _MARK, True)


def is_marked_as_slice(position_ids: object) -> bool:
    return hasattr(position_ids, _MARK)


def following_splits(attention: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which now splits a call that brings a `SplitCall`, and no other."""
    if getattr(attention, "follows_splits", False):
        return attention

    @wraps(attention)
    def attend(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (call := kwargs.pop(KEYWORD, None)) is UNMIXED:
            return _unmixed(*args, **kwargs), None
        if call is not None:
            return attend_by_heads(attention, call, module, *args, **kwargs)
        if is_marked_as_slice(kwargs.get("position_ids")):
            raise AnyzeroError(
                f"{type(module).__name__} was given one rank's slice of a sequence, but its model "
                "is not split. Pass that model to register_with_transformers too."
            )
        return attention(module, *args, **kwargs)

    vars(attend)["follows_splits"] = True
    return attend


def _unmixed(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """A result of attention's shape, which each token's own query, key and value all affect."""
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    weights = torch.cosine_similarity(query, key, -1).to(value.dtype)
    return (weights[..., None] * value).transpose(1, 2).contiguous()


@never_compiled
def attend_by_heads(
    attention: Callable[..., Any],
    call: SplitCall,
    module: nn.Module,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Its tensors have the shape [batch, heads, length, head size], and its mask is whole."""
    call.attended.add(module)
    if problem := _problem_with(call, query, key, attention_mask, kwargs):
        raise AnyzeroError(
            f"{type(module).__name__} cannot run on slices of a sequence, because {problem}. "
            "Train this model without sequence parallelism."
        )
    heads = query.size(1)
    exchange = HeadExchange(call.slices, heads, key.size(1))
    whole = exchange.to_heads(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    query, key, value = (tensor.transpose(1, 2) for tensor in whole)
    own = slice(exchange.own_heads.start, exchange.own_heads.stop)
    if torch.is_tensor(attention_mask) and attention_mask.dim() == 4 and attention_mask.size(1) > 1:
        attention_mask = attention_mask[:, own]
    if kwargs.get("position_ids") is not None:  # flash attention finds packed documents by them
        kwargs["position_ids"] = call.whole_positions(kwargs["position_ids"])
    kwargs |= {name: kwargs[name][own] for name in _SINKS if kwargs.get(name) is not None}
    view = _SomeHeads(module, own, query.size(1) // key.size(1))
    output = attention(view, query, key, value, attention_mask, *args, **kwargs)[0]
    return exchange.to_slice(output), None


def _problem_with(
    call: SplitCall, query: torch.Tensor, key: torch.Tensor, mask: Any, kwargs: dict[str, Any]
) -> str | None:
    length, whole_length = call.slices.own_length, call.slices.whole_length
    if query.dim() != 4 or not query.size(2) == key.size(2) == length:
        return "its queries and keys are not those of the slice's tokens"
    if not call.has_masks or (mask is not None and mask.shape[-1] != whole_length):
        return "its mask is not made for the whole sequence"
    for name, value in kwargs.items():
        is_known = name in (*_SINKS, "position_ids") or name in call.passed_on
        if torch.is_tensor(value) and value.dim() > 1 and not is_known:
            return f"it computes {name} from the slice alone"
    return None


class _SomeHeads:
    """An attention module, as its attention function would see it if it had only some heads."""

    def __init__(self, module: nn.Module, heads: slice, num_key_value_groups: int) -> None:
        self._module, self._heads = module, heads
        self.num_key_value_groups = num_key_value_groups

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return value[self._heads] if name in _SINKS and value is not None else value
