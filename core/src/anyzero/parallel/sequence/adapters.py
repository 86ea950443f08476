"""Hooks for the attention modules of the few models that cannot run on slices as they are."""

from typing import Any, TypeAlias

import torch
from torch import nn

from anyzero._torch_private import in_backward, never_compiled
from anyzero.errors import AnyzeroError
from anyzero.parallel.sequence import survey
from anyzero.parallel.sequence.attention import KEYWORD, SplitCall

_Inputs: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def adapt_attention(decoder: nn.Module) -> None:
    """The hooks stay on the modules, since a checkpoint calls those again in backward."""
    drops_keywords = survey.drops_keywords(decoder)
    for module in survey.attention_modules(decoder):
        if drops_keywords:
            module.register_forward_pre_hook(_take_call_from_positions, with_kwargs=True)
        if survey.counts_from_cache(module):
            module.register_forward_pre_hook(_count_from_start_of_slice, with_kwargs=True)


def attach_call(position_ids: torch.Tensor, call: object) -> None:
    """Send the call along with the positions, through layers that drop unknown keywords."""
    setattr(position_ids, KEYWORD, call)


@never_compiled
def _take_call_from_positions(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Inputs | None:
    positions = kwargs.get("position_ids")
    if KEYWORD in kwargs or positions is None:
        return None
    if not hasattr(positions, KEYWORD):
        if in_backward():
            raise AnyzeroError(
                f"{type(module).__name__} is recomputed with a copy of its position_ids, so it "
                "cannot tell which slice of the sequence it has. Use the model's own activation "
                "checkpointing, or torch's with use_reentrant=False."
            )
        attach_call(positions, None)  # so that its recomputation is known to be unsplit too
    call = getattr(positions, KEYWORD)
    return None if call is None else (args, kwargs | {KEYWORD: call})


@never_compiled
def _count_from_start_of_slice(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Inputs | None:
    if not isinstance(call := kwargs.get(KEYWORD), SplitCall):
        return None
    (name,) = set(survey.CACHES) & set(survey.arguments_of(module))
    return args, kwargs | {name: _EarlierTokens(call.slices.start)}


class _EarlierTokens:
    """A stand-in for a cache. It says how many tokens came before the slice, and holds none."""

    def __init__(self, count: int) -> None:
        self._count = count

    def get_seq_length(self, *args: object, **kwargs: object) -> int:
        return self._count

    def update(
        self, key: torch.Tensor, value: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return key, value
