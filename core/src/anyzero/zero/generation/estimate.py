"""Estimate the memory that a call of transformers' `generate` needs, besides the weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

_PROMPTS = ("inputs", "input_ids", "inputs_embeds")
_DEFAULT_NEW_TOKENS = 20
_COPIES_OF_SCORES = 8  # sampling sorts and sums them
_FP32 = torch.float32.itemsize


class Call(NamedTuple):
    """A call of a module's `generate`."""

    module: nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def option(self, name: str, default: Any = None) -> Any:
        """From the call, else from its generation config, else from the model's."""
        given = self.kwargs.get("generation_config", self.args[1] if self.args[1:] else None)
        configs = given, getattr(self.module, "generation_config", None)
        values = self.kwargs.get(name), *(getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), default)


class Needs(NamedTuple):
    """The memory that a call is expected to need."""

    nbytes: int
    is_complete: bool
    """False if it leaves something out: an encoder, say, or all of a model that is unknown."""


def estimate(call: Call) -> Needs:
    """The KV cache at its longest, the prompt's activations, and what the call returns."""
    prompts = (*call.args[:1], *map(call.kwargs.get, _PROMPTS))
    prompt = next((value for value in prompts if isinstance(value, torch.Tensor)), None)
    if prompt is None:
        return Needs(0, is_complete=False)
    try:
        config: Any = call.module.config
        decoder = config.get_text_config(decoder=True)
        # If the layers differ, as Gemma 4's do, all are taken to be like the largest.
        layers = decoder.per_layer_config if getattr(decoder, "is_heterogeneous", 0) else [decoder]
        nbytes = max(_bytes_for_each_sequence(call, layer, prompt.shape[1]) for layer in layers)
        copies = max(call.option("num_beams", 1), call.option("num_return_sequences", 1))
        is_decoder_only = decoder is config and not config.is_encoder_decoder
        return Needs(int(len(prompt) * copies * nbytes), is_decoder_only)
    except Exception:  # not such a model, or such a call. A config may raise errors of its own.
        return Needs(0, is_complete=False)


def _bytes_for_each_sequence(call: Call, config: Any, prompt: int) -> float:
    layers, width, heads = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
    cached_heads = int(getattr(config, "num_key_value_heads", None) or heads)
    head_width = int(getattr(config, "head_dim", None) or width // heads)
    inner_width = int(getattr(config, "intermediate_size", None) or 4 * width)
    inner_width *= getattr(config, "num_experts_per_tok", None) or 1
    itemsize = max(2, getattr(call.module, "dtype", torch.float32).itemsize)

    until_max_length = call.option("max_length", 0) - prompt
    new = call.option("max_new_tokens", max(until_max_length, _DEFAULT_NEW_TOKENS))
    length = prompt + new
    at_once = prompt if call.option("use_cache", True) else length

    cache = 2 * layers * cached_heads * head_width * length * itemsize
    activations = (6 * width + 3 * inner_width) * at_once * itemsize
    # Fused attention keeps only a mask, where eager attention has every head's scores.
    is_eager = getattr(config, "_attn_implementation", "eager") == "eager"
    attention = at_once**2 * (2 * heads * _FP32 if is_eager else itemsize)
    keeps_last_only = getattr(call.module, "_supports_logits_to_keep", lambda: False)()
    scores = _COPIES_OF_SCORES + (0 if keeps_last_only else at_once)
    scores += new * sum(bool(call.option(name)) for name in ("output_scores", "output_logits"))
    outputs = scores * config.vocab_size * _FP32
    if call.option("output_hidden_states"):
        outputs += (layers + 1) * width * length * itemsize
    if call.option("output_attentions"):
        outputs += layers * heads * length**2 * itemsize
    return float(cache + activations + attention + outputs)
