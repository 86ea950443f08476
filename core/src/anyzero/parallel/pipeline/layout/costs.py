"""What each layer costs, and the division of a model that evens that out."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import nn

from anyzero.parallel.splitting import unsplit_shape

_CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")


def cost_of(layer: nn.Module, config: Any = None) -> int:
    """Its multiply-adds for each token, in forward and backward. It reads only shapes.

    An embedding only looks rows up, a token visits only some experts, and a frozen weight needs no
    gradient. `config` is transformers' for the model, if it has one.
    """
    own = 0
    if not isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        for name, parameter in layer.named_parameters(recurse=False):
            is_matrix = name == "weight" and isinstance(layer, nn.Linear)  # it may be packed
            shape = (layer.in_features, layer.out_features) if is_matrix else None
            passes = 3 if parameter.requires_grad else 2
            own += passes * math.prod(shape or unsplit_shape(parameter))  # type: ignore[arg-type]
    for name, child in layer.named_children():
        cost = cost_of(child, config)
        own += int(cost * _share_used(child, layer, config)) if name == "experts" else cost
    return own


def even_bounds(costs: Sequence[int], parts: int) -> list[int]:
    """The bounds of that many runs, none empty, whose costs have the least sum of squares.

    Among equals the first runs are the shortest, since the first stages keep most activations.
    """
    sums = list(accumulate(costs, initial=0))
    best = {0: (0, [0])}  # for the first so many items, in the runs so far
    for done in range(1, parts + 1):
        best = {
            stop: min(
                (squares + (sums[stop] - sums[start]) ** 2, [*bounds, stop])
                for start, (squares, bounds) in best.items()
                if start < stop
            )
            for stop in range(done, len(costs) - (parts - done) + 1)
        }
    return best[len(costs)][1]


def _share_used(experts: nn.Module, parent: nn.Module, config: Any) -> float:
    settings = (
        getattr(owner, name, None) for name in _CHOSEN_EXPERTS for owner in (parent, config)
    )
    chosen = next((setting for setting in settings if isinstance(setting, int)), None)
    stacked = [unsplit_shape(parameter) for parameter in experts.parameters(recurse=False)]
    count = stacked[0][0] if stacked and len(stacked[0]) == 3 else len(list(experts.children()))
    return min(1, chosen / count) if chosen and count else 1
