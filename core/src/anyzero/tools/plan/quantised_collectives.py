"""ZeRO++ in a plan: its keys in the config, and the bytes that it sends and works with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from anyzero.hal.ops import BlockFormat
from anyzero.tools.plan.adapters import Lora
from anyzero.tools.plan.traffic import Payload
from anyzero.zero.encoded.feedback import chunk_length
from anyzero.zero.plan.blueprint import FlatPlan
from anyzero.zero.plan.encodings import GRADIENTS, WEIGHTS
from anyzero.zero.plan.policy import Policy


class QuantisedCollectives(NamedTuple):
    """Which collectives are quantised, and whether the gradients' errors are fed back."""

    gathers: bool = False
    reductions: bool = False
    loco: bool = False

    def keys(self, stage: int) -> dict[str, Any]:
        """For the `zero_optimization` section."""
        keys: dict[str, Any] = {}
        if self.gathers and stage > 0:
            keys["zero_quantized_weights"] = True
        if self.gathers and stage in (1, 2):
            keys["allow_rounded_parameters"] = True
        if self.reductions:
            keys["zero_quantized_gradients"] = True
        if self.loco:
            keys["zeropp_loco_param"] = {"err_beta": 0.8, "reset_T": 1024}
        return keys

    def sent(self, exact: Payload, itemsize: int, lora: Lora | None = None) -> Payload:
        """What travels in place of `exact`, whose weights have elements of `itemsize` bytes."""
        weights, trained_weights, gradients, calls = exact
        if self.reductions:
            gradients = trained_weights / itemsize * _bytes_per_value(GRADIENTS)
        if self.gathers:
            is_base_encoded = lora and (lora.has_4bit_base or lora.base_format)
            encodable = trained_weights if is_base_encoded else weights
            share = _bytes_per_value(WEIGHTS) / itemsize
            weights, trained_weights = weights - encodable * (1 - share), trained_weights * share
        return Payload(weights, trained_weights, gradients, calls)

    def __str__(self) -> str:
        names = ["8-bit gathers", "4-bit reductions", "LoCo"]
        return ", ".join(name for name, is_on in zip(names, self, strict=True) if is_on)


EXACT = QuantisedCollectives()


def reduction_bytes(flats: Sequence[FlatPlan], policy: Policy) -> int:
    """The working memory of those flats' encoded reductions: records, and chunks in fp32."""
    layouts = [flat.layout for flat in flats if flat.rounds.gradients]
    chunk = chunk_length(policy.device_is_host)
    if policy.config.zero_optimization.zeropp_loco_param is None:  # the sum so far
        wide = max((min(chunk, layout.shard_size) for layout in layouts), default=0)
    else:  # the gradient, and its error
        wide = max((2 * min(chunk, layout.size) for layout in layouts), default=0)
    return sum(2 * GRADIENTS.nbytes(layout.size) for layout in layouts) + 4 * wide


def _bytes_per_value(format: BlockFormat) -> float:
    return format.block_bytes / format.block_size
