"""A transformers model whose decoder runs on slices, and what its callers give and get.

The sequence is cut where it enters the decoder. What comes before, such as the merging of images
into the text, sees all of it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from anyzero._torch_private import is_called_from
from anyzero.errors import AnyzeroError
from anyzero.parallel.communication import Communicator
from anyzero.parallel.sequence import loss, survey
from anyzero.parallel.sequence.adapters import adapt_attention
from anyzero.parallel.sequence.attention import is_marked_as_slice
from anyzero.parallel.sequence.batches import Arguments, join_slices, require_same_batch, tokens_in
from anyzero.parallel.sequence.decoder import SlicedDecoder
from anyzero.parallel.sequence.slices import Slices
from anyzero.parallel.splitting import shares

_SPLIT = "_sequence_split"
_LABELS = {"labels", "shift_labels"}


class Convention(Enum):
    """What the caller gives a split model, and gets back."""

    WHOLE = auto()
    """The same whole batch on every rank of the group, and the whole result."""
    SLICES = auto()
    """Each rank's own slice, and that slice's result, as in DeepSpeed."""
    SLICES_IN_TRAINING = auto()
    """Those in training. In evaluation, each rank runs whole sequences of its own."""


@dataclass
class _Call:
    """One call of the model by its user."""

    slices: Slices | None
    """`None` if it runs unsplit."""
    gathers_output: bool = False


class SplitModel:
    """What stands in front of the forward of a model, of its decoder, and of any in between."""

    def __init__(self, model: nn.Module, communicator: Communicator, convention: Convention):
        self._communicator, self.convention = communicator, convention
        self._decoder = SlicedDecoder(survey.decoder_of(model))
        self._call: _Call | None = None
        self._has_loss_by_token: dict[nn.Module, bool] = {}

    @staticmethod
    def of(model: nn.Module) -> "SplitModel | None":
        return vars(model).get(_SPLIT)

    @staticmethod
    def install(model: nn.Module, communicator: Communicator, convention: Convention) -> None:
        """Split the model, or change how it is split."""
        split = SplitModel(model, communicator, convention)
        if _SPLIT not in vars(decoder := survey.decoder_of(model)):
            adapt_attention(decoder)
        for module in survey.path_to_decoder(model):
            if _SPLIT not in vars(module):
                # Not a hook, since peft calls `forward` itself.
                vars(module)["forward"] = _Forward(module)
            vars(module)[_SPLIT] = split

    def run(self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments) -> Any:
        if self._call is not None:
            return self._continue(module, forward, arguments, self._call)
        if self.convention is Convention.WHOLE:
            slices = self._slices_of_whole(module, arguments)
        else:
            slices, arguments = self._joined(module, arguments)
        try:
            self._call = _Call(slices)
            if slices is None:
                return forward(**arguments)
            return self._run_split(module, forward, arguments | {"use_cache": False}, slices)
        finally:
            self._call = None

    def _run_split(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments, slices: Slices
    ) -> Any:
        is_whole = self.convention is Convention.WHOLE
        if arguments.get("labels") is not None and module is not self._decoder.module:
            if not is_whole:
                return loss.run_to_own_loss(module, forward, arguments, slices)
            if module not in self._has_loss_by_token:
                self._has_loss_by_token[module] = loss.has_loss_by_token(module, forward)
            if self._has_loss_by_token[module] and loss.asks_only_for_loss(module, arguments):
                output = loss.run_to_loss(module, forward, arguments, slices)
                return _as_asked(output, module, arguments)
        self._call = _Call(slices, gathers_output=is_whole)
        return self._continue(module, forward, arguments, self._call)

    def _continue(
        self, module: nn.Module, forward: Callable[..., Any], arguments: Arguments, call: _Call
    ) -> Any:
        if call.slices is None or module is not self._decoder.module:
            return forward(**arguments)
        output = self._decoder.run(forward, arguments | {"return_dict": True}, call.slices)
        tokens = tokens_in(arguments)
        assert tokens is not None
        # A balancing loss is a product of two means over the whole batch.
        names = ["router_logits"]
        if call.gathers_output:
            names += ["last_hidden_state", "hidden_states"]
        for name in filter(output.__contains__, names):
            output[name] = _gathered(output[name], len(tokens), call.slices)
        return _as_asked(output, module, arguments)

    def _slices_of_whole(self, module: nn.Module, arguments: Arguments) -> Slices | None:
        """A call that cannot be split is run whole on every rank, which gives the same result."""
        tokens, ranks = tokens_in(arguments), self._communicator.size
        if tokens is None or _is_generating():
            return None
        may_decode = not module.training and arguments.get("labels") is None
        runs_whole = (
            _has_cache(arguments)
            or _asks_for("output_attentions", module, arguments)
            or bool(arguments.get("use_cache"))
            or (may_decode and _asks_for("use_cache", self._decoder.module, arguments))
        )
        if module.training or not runs_whole:
            require_same_batch(self._communicator, tokens, arguments)
        if runs_whole or tokens.size(1) < ranks:
            return None
        return Slices(self._communicator, tuple(map(len, shares(tokens.size(1), ranks))))

    def _joined(self, module: nn.Module, arguments: Arguments) -> tuple[Slices | None, Arguments]:
        tokens = tokens_in(arguments)
        is_exempt = self.convention is Convention.SLICES_IN_TRAINING and not module.training
        if is_exempt and not is_marked_as_slice(arguments.get("position_ids")):
            return None, arguments
        if tokens is None or _is_generating():
            return None, arguments
        needs_cache = _has_cache(arguments) or (arguments.get("use_cache") and not module.training)
        if needs_cache or _asks_for("output_attentions", module, arguments):
            raise AnyzeroError(
                "A model that is given slices of a sequence has no cache and no attention weights. "
                "Use generate, or register it with disable_in_eval=True and call eval()."
            )
        # The code around a multimodal model's decoder needs all the tokens.
        is_multimodal = module.config is not self._decoder.module.config
        names = survey.arguments_of(module) if is_multimodal else []
        return join_slices(self._communicator, tokens, arguments, set(names) - _LABELS)


class _Forward:
    """A module's forward, with its signature, which passes each call through the module's split."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.__wrapped__ = module, module.forward
        self.__name__ = "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        split: SplitModel = vars(self._module)[_SPLIT]
        names = survey.arguments_of(self._module)[: len(args)]
        arguments = dict(**dict(zip(names, args, strict=True)), **kwargs)
        return split.run(self._module, self.__wrapped__, arguments)


def _is_generating() -> bool:
    return is_called_from(("transformers.generation",))


def _has_cache(arguments: Arguments) -> bool:
    return any(arguments.get(name) is not None for name in survey.CACHES)


def _asks_for(name: str, module: nn.Module, arguments: Arguments) -> bool:
    given = arguments.get(name)
    return bool(getattr(module.config, name, False) if given is None else given)


def _as_asked(output: Any, module: nn.Module, arguments: Arguments) -> Any:
    return output if _asks_for("return_dict", module, arguments) else output.to_tuple()


def _gathered(value: Any, samples: int, slices: Slices) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_gathered(item, samples, slices) for item in value)
    if not torch.is_tensor(value):
        return value
    if value.dim() == 2:  # a router's tokens have lost their samples
        return slices.gather(value.reshape(samples, slices.own_length, -1), 1).flatten(0, 1)
    if value.dim() == 4 and value.shape[:2] != (samples, slices.own_length):
        return slices.gather(value, 2)  # several streams of hidden states, stacked
    return slices.gather(value, 1)
