"""How a layer's tokens were spread over its experts, which the monitors report."""

from collections.abc import Sequence
from operator import add

from torch import nn

from anyzero._torch_private import in_backward

ATTRIBUTE = "expert_load"
"""That in which a module keeps its `Load`."""


class Load:
    """The tokens that one expert group has sent to each of a layer's experts, and dropped."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        """The layer's. By default it is that of the module that keeps this."""
        self._tokens: list[int] = []
        self._dropped = 0

    def add(self, tokens: Sequence[int], dropped: int = 0) -> None:
        """Count a forward in training. A token counts once for each expert that it chose."""
        if not in_backward():  # an activation checkpoint has counted it already
            self._tokens = list(map(add, self._tokens, tokens) if self._tokens else tokens)
            self._dropped += dropped

    def take(self) -> dict[str, float]:
        """The figures since the last call. There are none if the layer has had no tokens."""
        tokens, dropped = self._tokens, self._dropped
        self._tokens, self._dropped = [], 0
        if not (chosen := sum(tokens) + dropped):
            return {}
        imbalance = max(tokens) * len(tokens) / max(sum(tokens), 1)
        return {"imbalance": imbalance, "dropped": dropped / chosen}


def loads_in(model: nn.Module) -> dict[str, Load]:
    """Each layer's, by its name."""
    found = ((name, vars(module).get(ATTRIBUTE)) for name, module in model.named_modules())
    return {load.name or name: load for name, load in found if isinstance(load, Load)}
