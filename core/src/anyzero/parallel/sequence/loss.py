"""A whole batch's loss, from a language model's head that runs on slices."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from anyzero.errors import AnyzeroError
from anyzero.parallel.sequence import survey
from anyzero.parallel.sequence.batches import Arguments, is_per_token, shifted, tokens_in
from anyzero.parallel.sequence.slices import Slices

_NO_LOGITS = (
    "With labels, a sequence-parallel model returns no logits, since each rank computes only a "
    "slice of them. Call it without labels to get them whole."
)


def has_loss_by_token(model: Any, forward: Callable[..., Any], arguments: Arguments) -> bool:
    """Whether this call's loss is a sum over tokens, which the model can be told how to take."""
    tokens, kept = tokens_in(arguments), arguments.get("logits_to_keep", 0)
    if tokens is None or not is_per_token(arguments.get("labels"), *tokens.shape[:2]):
        return False
    if torch.is_tensor(kept) or kept or arguments.get("output_hidden_states"):
        return False
    function = inspect.unwrap(forward)
    names = survey.names_reached_from(getattr(function, "__func__", function), type(model))
    return (
        "loss_function" in names
        and "logsumexp" not in names  # a z-loss, which is a mean over the tokens at hand
        and not getattr(model.config, "output_hidden_states", False)
        and {"shift_labels", "num_items_in_batch"}.issubset(
            inspect.signature(model.loss_function).parameters
        )
        and not any(survey.obstacles_after_decoder(model))
    )


def run_to_loss(
    model: Any, forward: Callable[..., Any], arguments: Arguments, slices: Slices
) -> Any:
    """The model's output, with the whole batch's loss.

    The engine averages gradients over the group, so each rank differentiates a loss whose mean over
    the ranks is the whole one: its own tokens' sum, divided by a rank's share of all the labels.
    """
    ranks, ignored = slices.communicator.size, arguments.get("ignore_index", -100)
    if (targets := arguments.get("shift_labels")) is None:
        targets = shifted(arguments["labels"], ignored)
    if (count := arguments.get("num_items_in_batch")) is None:
        count = (targets != ignored).sum()
    own_targets = slices.cut(targets, 1)
    terms = {"shift_labels": own_targets, "num_items_in_batch": count / ranks}
    loss_function = model.loss_function
    # Some models hand their keywords to a fused loss, and some hand them to none.
    model.loss_function = lambda *args, **kwargs: loss_function(*args, **kwargs | terms)
    try:
        output = forward(**arguments | terms | {"labels": own_targets, "return_dict": True})
    finally:
        model.loss_function = loss_function
    own = output["loss"]
    output["loss"] = (own - own.detach()) + slices.communicator.sum(own.detach()) / ranks
    output["logits"] = _NoLogits()
    return output


class _NoLogits:
    """What stands where the logits would be, and explains when it is used."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NO_LOGITS)

    def __getitem__(self, index: object) -> NoReturn:
        raise AnyzeroError(_NO_LOGITS)

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise AnyzeroError(_NO_LOGITS)

    def __repr__(self) -> str:
        return f"<{_NO_LOGITS}>"
