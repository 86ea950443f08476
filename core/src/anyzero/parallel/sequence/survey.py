"""Find a transformers model's decoder, and whatever in it would go wrong on a slice.

Apart from attention, a decoder must treat each token by itself. Nothing declares that, so this goes
by the kinds of its modules, and by the operations that their code names.
"""

import dis
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from torch import nn

REGISTRY = "ALL_ATTENTION_FUNCTIONS"
MASKING = "transformers.masking_utils"
CACHES = ("cache", "past_key_values")
"""The names that transformers has had for the argument."""

_KNOWN_PACKAGES = frozenset({"torch", "transformers", "peft", "bitsandbytes", "anyzero"})
_MIXING_MODULES = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.AvgPool1d, nn.MaxPool1d),
    *(nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.BatchNorm1d, nn.InstanceNorm1d),
)
_MIXING_NAMES = re.compile("Attention$|Attn$|Mixer|Mamba|Recurrent|Indexer|Pooler")
_ALONG_A_SEQUENCE = frozenset(
    "arange cumsum cumprod cummax logcumsumexp roll conv1d unfold tril triu fft "
    "scaled_dot_product_attention".split()
)


def is_transformers_model(module: object) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def has_outside_code(module: nn.Module) -> bool:
    """Whether its class or its forward comes from a script, a hub repository or another library."""
    code: list[Any] = [type(module), type(module).forward, vars(module).get("forward")]
    code += [inspect.unwrap(each) for each in code[1:] if each]
    origins = {str(getattr(each, "__module__", "")).partition(".")[0] for each in code if each}
    return not origins <= _KNOWN_PACKAGES


def outermost_models(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The transformers models that are the module, or are in it and in no other such model."""
    if is_transformers_model(module):
        yield name, module
        return
    for child_name, child in module.named_children():
        yield from outermost_models(child, f"{name}.{child_name}".lstrip("."))


def decoder_of(model: Any) -> nn.Module:
    """The innermost model that has the layers for text."""
    while (inner := model.get_decoder()) is not model and is_transformers_model(inner):
        model = inner
    # That search goes by the names of attributes, and stops early in some models.
    attention = attention_modules(model)
    models = [m for m in model.modules() if is_transformers_model(m)]
    holders = [m for m in models if attention and attention_modules(m) == attention]
    return holders[-1] if holders else model  # type: ignore[no-any-return]


def path_to_decoder(model: nn.Module) -> list[nn.Module]:
    """The models through which a caller can reach the decoder, from this one to the decoder."""
    decoder = decoder_of(model)
    return [m for m in model.modules() if is_transformers_model(m) and decoder in m.modules()]


def modules_after_decoder(model: nn.Module) -> list[nn.Module]:
    """The model itself and its heads."""
    heads = [child for child in model.children() if not any(outermost_models(child))]
    return [model, *(inner for head in heads for inner in head.modules())]


def obstacles_after_decoder(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Each module that keeps the model's head from running on slices, and why."""
    if len(path_to_decoder(model)) == 1:
        return
    if "start_positions" in arguments_of(model) or "argmax" in names_used_by(model):
        yield model, "picks tokens from the whole sequence"
    for module in modules_after_decoder(model):
        if reason := mixing_by(module):
            yield module, reason


def attention_modules(decoder: nn.Module) -> list[nn.Module]:
    """Those that look their attention function up in transformers' registry."""
    return [module for module in decoder.modules() if REGISTRY in names_used_by(module)]


def has_length_dependent_rotation(module: nn.Module) -> bool:
    """Whether it is a rotary embedding whose frequencies depend on the highest position."""
    kinds = vars(module).get("rope_type", {})
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds) or (
        is_rotary(module) and "max" in names_used_by(module)
    )


def obstacles_in(decoder: Any) -> Iterator[tuple[nn.Module, str]]:
    """Each module that keeps the decoder from running on slices, and why."""
    if not (attention := attention_modules(decoder)):
        yield decoder, "does not take its attention from transformers' AttentionInterface"
    for module in list(decoder.modules())[1:]:
        if reason := mixing_by(module):
            yield module, reason
        if has_length_dependent_rotation(module) and module not in decoder.children():
            yield module, "scales its frequencies by the length, inside a layer"
    for module in attention:
        if getattr(module, "is_cross_attention", False):
            yield module, "attends to another sequence"
        if "masked_fill" in names_used_by(module):
            yield module, "makes a mask of its own from the slice"
    for module in decoder.modules():
        if getattr(module, "layerdrop", 0):
            yield module, "has a layerdrop, so the ranks would skip different layers"
    for module in _dropping_keywords(decoder):
        if module in attention or "position_ids" not in arguments_of(module):
            yield module, "passes neither its keywords nor position_ids on to attention"
    if "position_ids" not in arguments_of(decoder):
        yield decoder, "takes no position_ids, so it would count from the start of each slice"
    harmless = {"arange"}  # with which it counts only if it is given no positions
    if vars(decoder).get("use_alibi") is False:
        harmless.add("cumsum")  # Falcon's, which only serves ALiBi
    if operations := names_used_by(decoder) & _ALONG_A_SEQUENCE - harmless:
        yield decoder, _uses(operations)
    if names_used_by(decoder).isdisjoint(mask_functions_of(decoder)):
        yield decoder, "does not make its masks with transformers' functions"


def mixing_by(module: nn.Module) -> str | None:
    """How the module's own code makes a token depend on the others or on its place, if it does."""
    if is_rotary(module) or REGISTRY in names_used_by(module):
        is_named_so = False
    else:
        is_named_so = bool(_MIXING_NAMES.search(type(module).__name__))
    if isinstance(module, _MIXING_MODULES) or (is_named_so and not attention_modules(module)):
        return "mixes tokens, and not through transformers' AttentionInterface"
    operations = names_used_by(module) & _ALONG_A_SEQUENCE
    if counts_from_cache(module):
        operations -= {"arange"}
    return _uses(operations) if operations and not is_rotary(module) else None


def counts_from_cache(module: nn.Module) -> bool:
    """Whether it is Llama 4's attention, which numbers its queries from its cache's length on."""
    return {"attn_temperature_tuning", "get_seq_length"} <= names_used_by(module)


def drops_keywords(decoder: nn.Module) -> bool:
    """Whether a keyword that the decoder is given may not reach attention."""
    return any(True for _ in _dropping_keywords(decoder))


def _dropping_keywords(decoder: nn.Module) -> Iterator[nn.Module]:
    for module in decoder.modules():
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if not is_container and attention_modules(module) and not _reads_its_keywords(module):
            yield module


def globals_of(module: nn.Module) -> dict[str, Any]:
    """Those of the file that defines the module's forward, or the one that that extends."""
    return getattr(inspect.unwrap(forwards_of(type(module))[-1]), "__globals__", {})


def forwards_of(kind: type[nn.Module]) -> tuple[Callable[..., Any], ...]:
    """The class's forward, and each of its bases' that the one before may call."""
    found: list[Callable[..., Any]] = []
    for base in kind.__mro__:
        if (forward := vars(base).get("forward")) and (base is not nn.Module or not found):
            found.append(forward)
            if "forward" not in names_reached_from(forward, kind):
                break
    return tuple(found)


def arguments_of(module: nn.Module) -> list[str]:
    """The names of its forward's parameters. If that takes `*args`, they are a base's."""
    for forward in forwards_of(type(module)):
        parameters = inspect.signature(forward).parameters
        if not any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
            break
    return list(parameters)[1:]


def mask_functions_of(decoder: nn.Module) -> list[str]:
    """The names by which the decoder's file knows transformers' functions that make masks."""
    return [
        name
        for name, value in globals_of(decoder).items()
        if name.startswith("create_") and getattr(value, "__module__", None) == MASKING
    ]


def names_used_by(module: nn.Module) -> frozenset[str]:
    """The names in its class's forward, and in the methods and neighbours that that calls."""
    kind = type(module)
    return frozenset[str]().union(*(names_reached_from(each, kind) for each in forwards_of(kind)))


def names_reached_from(start: Callable[..., Any], owner: type) -> frozenset[str]:
    """The names in the function, and in the owner's methods and the neighbours that it calls."""
    return _names_reached_from(start, owner)


@cache
def _names_reached_from(start: Callable[..., Any], owner: type) -> frozenset[str]:
    names: set[str] = set()
    waiting = [start]
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if not isinstance(function, FunctionType) or function.__module__.startswith("torch."):
            continue
        new = set(_names_in(function.__code__)) - names
        names |= new
        for name in new:
            method = inspect.getattr_static(owner, name, None)
            if isinstance(method, FunctionType | staticmethod):
                waiting.append(method)
            neighbour: Any = function.__globals__.get(name)
            is_near = isinstance(neighbour, FunctionType) and (
                neighbour.__module__ == function.__module__
            )
            if is_near and not is_attention_function(name):
                waiting.append(neighbour)
    return frozenset(names)


def is_attention_function(name: str) -> bool:
    """Whether a model's file has its own plain attention under that name."""
    return name.endswith("eager_attention_forward")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _reads_its_keywords(module: nn.Module) -> bool:
    return all(_reads_keywords(inspect.unwrap(each)) for each in forwards_of(type(module)))


@cache
def _reads_keywords(function: Callable[..., Any]) -> bool:
    name = inspect.getfullargspec(function).varkw
    return name is not None and any(
        name in (step.argval if isinstance(step.argval, tuple) else [step.argval])
        for step in dis.get_instructions(function)
        if step.opname.startswith("LOAD_")
    )


def is_rotary(module: nn.Module) -> bool:
    is_named_so = "Rotary" in type(module).__name__
    return is_named_so and "position_ids" in arguments_of(module)


def _uses(operations: frozenset[str]) -> str:
    return f"calls {min(operations)}, which would see only a slice"
