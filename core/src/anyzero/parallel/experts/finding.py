"""Find a model's experts: by its `ep_plan`, by the config's patterns, or by their class."""

import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NoReturn, TypeAlias

from torch import nn

from anyzero.config.expert_schema import ExpertParallel
from anyzero.errors import ConfigError
from anyzero.parallel.experts.listed import ListedExperts
from anyzero.parallel.experts.routed import ExpertList, RoutedExperts, lists_to_divide
from anyzero.parallel.experts.stacked import StackedExperts
from anyzero.parallel.splitting import unsplit_shape

_EXPERTS_STYLES = ("ep_dispatch_experts", "moe_tp_experts")
_STACK_STYLE = "grouped_gemm"
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)

Found: TypeAlias = StackedExperts | ListedExperts | RoutedExperts


def find_experts(model: nn.Module, config: ExpertParallel) -> list[Found]:
    """Every layer's, in the same order on every rank. There is at least one."""
    plan = _plan_of(model)
    stacked: list[Found] = []
    listed: dict[nn.Module, ListedExperts] = {}
    for name, parent, module in _named(model, plan, config):
        if not isinstance(module, _LISTS):
            stacked.append(_stacked(name, parent, module, plan))
            continue
        # A block's lists are one layer, since ranks move from one to the next at different times.
        block = _caller_of(name, model)
        earlier = listed.get(block, ListedExperts(name, [], block))
        listed[block] = ListedExperts(earlier.name, [*earlier.experts, *module.children()], block)
    routed = lists_to_divide(model)
    found = [*stacked, *listed.values(), *routed]
    if not found:
        _refuse_for_want_of_experts(model, config)
    _refuse_sharing(model, [*listed.values(), *routed])
    return found


def _plan_of(model: nn.Module) -> dict[str, str]:
    """The plans of all the transformers models in it, by the names that their modules have here."""
    plan: dict[str, str] = {}
    for prefix, module in model.named_modules():
        if isinstance(own := vars(module).get("_ep_plan"), Mapping):
            plan |= {f"{prefix}.{key}".lstrip("."): style for key, style in own.items()}
    return plan


def _named(
    model: nn.Module, plan: dict[str, str], config: ExpertParallel
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """Each module that holds experts, with its name and its parent."""
    planned = [pattern for pattern, style in plan.items() if style in _EXPERTS_STYLES]
    layers, child_name, last = config.moe_layer_pattern, config.expert_pattern, None
    for name, module in model.named_modules():
        if not name or (last and name.startswith(f"{last}.")):
            continue
        if isinstance(module, ExpertList):  # it is divided whatever it is called
            last = name
            continue
        parent, _, child = name.rpartition(".")
        # Wrappers such as peft's put a prefix before the model's own names.
        if layers is not None and not any(re.fullmatch(layers, end) for end in _endings(parent)):
            continue
        if child_name is not None:
            is_named = child == child_name
        else:
            is_planned = any(fnmatchcase(name, pattern) for pattern in planned)
            is_named = is_planned or (layers is not None and child == "experts")
        if is_named:
            yield name, model.get_submodule(parent), module
            last = name


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def _stacked(
    name: str, block: nn.Module, module: nn.Module, plan: dict[str, str]
) -> StackedExperts:
    adapters = []
    while isinstance(inner := getattr(module, "base_layer", None), nn.Module):
        if not hasattr(module, "parameter_name"):
            _refuse(name, f"a {type(module).__name__} wraps it")
        adapters.append(module)
        module = inner
    if hasattr(module, "parametrizations"):
        _refuse(name, "its weights are parametrized")
    tensors = (*module.named_parameters(), *module.named_buffers())
    shapes = {key: unsplit_shape(tensor) for key, tensor in tensors}
    counts = {shape[0] for key, shape in shapes.items() if "." not in key and len(shape) >= 3}
    if len(counts) != 1:
        _refuse(name, "it is not a list of modules, and its weights are not stacked by expert")
    planned = [pattern for pattern, style in plan.items() if style == _STACK_STYLE]
    stacks = [
        key
        for key, shape in shapes.items()
        if ("." not in key and shape[:1] == (*counts,))
        or any(fnmatchcase(f"{name}.{key}", pattern) for pattern in planned)
    ]
    for key, _ in module.named_parameters(recurse=False):
        if key not in stacks:
            _refuse(name, f"its {key} does not have a row for each expert")
    try:
        inspect.signature(module.forward).bind("tokens", "experts", "weights")
    except TypeError:
        _refuse(name, "it does not take tokens, their experts' numbers and their weights")
    return StackedExperts(name, module, block, stacks, adapters, *counts)


def _caller_of(name: str, model: nn.Module) -> nn.Module:
    """The list itself if it has a forward of its own, or else the nearest module above it."""
    parts = name.split(".")
    for end in range(len(parts), 0, -1):
        module = model.get_submodule(".".join(parts[:end]))
        if type(module).forward not in (nn.Module.forward, nn.Sequential.forward):
            return module
    return model


def _refuse_sharing(model: nn.Module, layers: list[ListedExperts | RoutedExperts]) -> None:
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    for layer in layers:
        block_uses = Counter(p for _, p in layer.block.named_parameters(remove_duplicate=False))
        repeats = sum(m is layer.block for _, m in model.named_modules(remove_duplicate=False))
        for index, expert in enumerate(layer.experts):
            own = Counter(p for _, p in expert.named_parameters(remove_duplicate=False))
            for key, parameter in expert.named_parameters():
                if not own[parameter] == block_uses[parameter] == uses[parameter] / repeats:
                    _refuse(layer.name, f"expert {index} shares its {key} with another module")


def _refuse(name: str, reason: str) -> NoReturn:
    raise ConfigError(
        f"The experts of {name} cannot be divided among ranks, because {reason}. Leave that layer "
        "out of expert_parallel.moe_layer_pattern, or switch expert_parallel off."
    )


def _refuse_for_want_of_experts(model: nn.Module, config: ExpertParallel) -> NoReturn:
    names = (name for name, _ in model.named_modules() if "expert" in name.rpartition(".")[2])
    parent, _, child = next(names, "layers.0.mlp.experts").rpartition(".")
    pattern = re.sub(r"\d+", "[0-9]+", parent)
    is_named = config.moe_layer_pattern is not None or config.expert_pattern is not None
    cause = "no module has the names that it gives" if is_named else "no ep_plan names any"
    raise ConfigError(
        f"expert_parallel found no experts in this {type(model).__name__}: {cause}. Name the "
        "modules that have them with a regular expression, and the child that holds them, as in "
        f'"moe_layer_pattern": "{pattern}", "expert_pattern": "{child}".'
    )
