"""A language model's own loss, from a head that runs on slices."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


def has_loss_by_token(model: Any, forward: Callable[..., Any]) -> bool:
    """Whether the model's loss is a sum over tokens, which it can be told how to take."""
    names = survey.names_reached_from(_function_of(forward), type(model))
    return (
        "loss_function" in names
        and "logsumexp" not in names  # a z-loss, which is a mean over the tokens at hand
        and {"shift_labels", "num_items_in_batch"}.issubset(
            inspect.signature(model.loss_function).parameters
        )
        and not any(map(survey.has_outside_code, survey.modules_after_decoder(model)))
        and not any(survey.obstacles_after_decoder(model))
    )


def asks_only_for_loss(model: Any, arguments: Arguments) -> bool:
    """Whether the call has a label for each token, and needs no whole output."""
    tokens, kept = tokens_in(arguments), arguments.get("logits_to_keep", 0)
    if tokens is None or not is_per_token(arguments.get("labels"), *tokens.shape[:2]):
        return False
    has_states = arguments.get("output_hidden_states") or model.config.output_hidden_states
    return not (torch.is_tensor(kept) or kept or has_states)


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
    with _giving_loss_function(model, terms):
        output = forward(**arguments | terms | {"labels": own_targets, "return_dict": True})
    own = output["loss"]
    output["loss"] = (own - own.detach()) + slices.communicator.sum(own.detach()) / ranks
    output["logits"] = _NoLogits()
    return output


def run_to_own_loss(
    model: Any, forward: Callable[..., Any], arguments: Arguments, slices: Slices
) -> Any:
    """The model's output with this slice's loss, for a caller that has cut the labels itself."""
    labels, targets = arguments["labels"], arguments.get("shift_labels")
    if not _takes_shift_labels(model, forward):
        if targets is not None:
            raise AnyzeroError(
                f"{type(model).__name__} ignores shift_labels, so its loss on a slice would pair "
                "tokens with the wrong labels. Call it without labels, and compute the loss from "
                "its logits."
            )
        return forward(**arguments)
    if targets is None:  # the last token's label is in the next rank's slice
        whole = shifted(slices.gather(labels, 1), arguments.get("ignore_index", -100))
        targets = slices.cut(whole, 1)
    with _giving_loss_function(model, {"shift_labels": targets}):
        return forward(**arguments | {"shift_labels": targets})


def _takes_shift_labels(model: Any, forward: Callable[..., Any]) -> bool:
    function = _function_of(forward)
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())
    if "shift_labels" in (*inspect.signature(function).parameters, *constants):
        return True
    names = survey.names_reached_from(function, type(model))
    if "forward" in names:
        names |= survey.names_used_by(model)
    parameters = inspect.signature(model.loss_function).parameters
    return "loss_function" in names and "shift_labels" in parameters


def _function_of(forward: Callable[..., Any]) -> Callable[..., Any]:
    function = inspect.unwrap(forward)
    return getattr(function, "__func__", function)  # type: ignore[no-any-return]


@contextmanager
def _giving_loss_function(model: Any, keywords: Arguments) -> Iterator[None]:
    """Some models hand their keywords to a fused loss, and some hand them to none."""
    loss_function = model.loss_function
    model.loss_function = lambda *args, **kwargs: loss_function(*args, **kwargs | keywords)
    try:
        yield
    finally:
        model.loss_function = loss_function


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
