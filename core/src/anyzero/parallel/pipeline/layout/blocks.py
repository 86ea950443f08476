"""Find the lists of blocks between which a model may be cut."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from anyzero.parallel.splitting import unsplit_shape

_SMALLEST_SHARE = 0.1  # of the largest list. A smaller one is a part of some head.


def items_of(module: nn.Module) -> list[nn.Module] | None:
    """Its modules in order, if it is only a container."""
    if isinstance(module, nn.ModuleDict):
        return [item for item in module.values() if item is not None]
    is_plain = type(module).forward in (nn.Sequential.forward, nn.Module.forward)
    if isinstance(module, nn.ModuleList | nn.Sequential) and is_plain:
        return [item for item in module if item is not None]
    return None


def repeated_blocks(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """The outermost containers that have much of the model's weights, each with its blocks."""
    lists = dict(_lists(model))
    sizes = {container: sum(map(_size, blocks)) for container, blocks in lists.items()}
    least = _SMALLEST_SHARE * max(sizes.values(), default=0)
    return {container: blocks for container, blocks in lists.items() if sizes[container] >= least}


def planned_blocks(model: nn.Module) -> dict[nn.Module, list[nn.Module]]:
    """The containers that transformers' `pp_plan` names, in the model or in any model inside it."""
    lists: dict[nn.Module, list[nn.Module]] = {}
    for module in model.modules():
        config = vars(module).get("config")
        for plan in (vars(module).get("_pp_plan"), getattr(config, "base_model_pp_plan", None)):
            for name in plan or ():
                with suppress(AttributeError):  # a config is shared by a model and its head
                    if isinstance(container := module.get_submodule(name), nn.ModuleList):
                        lists[container] = list(container)
    return lists


def _lists(module: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Module]]]:
    items = [item for item in items_of(module) or () if _size(item)]
    if isinstance(module, nn.ModuleDict) and not all(map(str.isdigit, module)):
        items = []  # parts with different jobs, or peft's adapters
    if len(items) > 1 and not isinstance(module, nn.Sequential):
        yield module, items
        return
    # A Sequential may be the whole model, with an embedding, a head or a list among its items.
    kinds = Counter(map(type, items))
    repeated = [item for item in items if kinds[type(item)] > 1]
    others = [child for child in module.children() if child not in repeated]
    inner = [found for child in others for found in _lists(child)]
    if repeated or (len(items) > 1 and not inner):
        yield module, repeated or items
    yield from inner


def _size(module: nn.Module) -> int:
    return sum(math.prod(unsplit_shape(parameter)) for parameter in module.parameters())
