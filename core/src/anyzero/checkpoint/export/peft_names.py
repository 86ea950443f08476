"""Read the names in a peft model's state dict, and give those of the plain model or the adapter."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from anyzero.errors import CheckpointError

PREFIX = "base_model.model."
_PREFIX = re.compile(r"(^|\.)base_model\.model\.")
_LORA = re.compile(
    r"(?P<layer>.+)\.(?P<part>lora_(embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"\.(?!(weight|bias)$)"  # a model's own layer may be called lora_A
    r"(?P<adapter>[^.]+)(?P<rest>\.weight|\.bias|)"
)
_COPY = re.compile(r"(?P<module>.+?)\.(modules_to_save\.(?P<adapter>[^.]+)|original_module)\.")
_EMBEDDINGS = (".embed_tokens.base_layer.weight", ".lm_head.base_layer.weight")


def adapters_in(names: Iterable[str]) -> list[str]:
    """The names of the LoRA adapters."""
    return list(dict.fromkeys(match["adapter"] for n in names if (match := _LORA.fullmatch(n))))


def lora_layers(names: Iterable[str], adapter: str) -> dict[str, str]:
    """For each layer that has the adapter, the name of its matrix A."""
    matches = filter(None, map(_LORA.fullmatch, names))
    return {m["layer"]: m[0] for m in matches if m["adapter"] == adapter and m["part"][-1] == "A"}


def copies_of(names: Iterable[str], adapter: str) -> dict[str, str]:
    """As `Description.copies`, when that adapter is the active one."""
    matches = filter(None, map(_COPY.match, names))
    return {match["module"]: adapter for match in matches if match["adapter"] == adapter}


def unwrapped(name: str) -> str:
    """What a tensor or a layer was called before peft wrapped the model."""
    name = _COPY.sub(r"\g<module>.", _PREFIX.sub(r"\1", name, count=1), count=1)
    return re.sub(r"(\.base_layer)+(?=\.|$)", "", name)


def base_names(names: Collection[str], copies: Mapping[str, str]) -> dict[str, str]:
    """For each name in the plain model, that of the tensor which forward uses in its place."""
    _refuse_unknown_parts(names, "merged", ("base_layer", "lora_"))
    chosen = {}
    for name in names:
        copy = _COPY.match(name)
        if not _LORA.fullmatch(name) and not (
            copy and copies.get(copy["module"]) != copy["adapter"]
        ):
            chosen[unwrapped(name)] = name
    return chosen


def adapter_names(
    names: Collection[str], adapter: str, config: Mapping[str, Any], also: Collection[str]
) -> dict[str, str]:
    """For each name in `adapter_model.safetensors`, the state dict's.

    Those in `also` are kept although they are the base model's. peft loads them over the base's.
    """
    _refuse_unknown_parts(names, "exported", ("base_layer", "lora_", "trainable_tokens_"))
    bias, chosen = config.get("bias", "none"), {}
    biases = {"all": (".bias",), "lora_only": (".base_layer.bias",)}.get(bias, ())
    embeddings = () if config.get("trainable_token_indices") else _EMBEDDINGS
    for name in names:
        if lora := _LORA.fullmatch(name):
            rest = "" if lora["part"] == "lora_magnitude_vector" else lora["rest"]
            if lora["adapter"] == adapter:
                chosen[f"{lora['layer']}.{lora['part']}{rest}"] = name
        elif copy := _COPY.match(name):
            if copy["adapter"] == adapter:
                chosen[f"{copy['module']}.{name[copy.end() :]}"] = name
        elif name in also or name.endswith(biases + embeddings):
            chosen[name] = name
    if stray := next((n for n in chosen if _PREFIX.search(n) and not n.startswith(PREFIX)), None):
        raise CheckpointError(
            f"peft would not load {stray}, because its model was trained inside another module. "
            "Pass --state-dict for the tensors under their own names."
        )
    return {PREFIX + name.removeprefix(PREFIX): source for name, source in chosen.items()}


def _refuse_unknown_parts(names: Collection[str], done: str, known: tuple[str, ...]) -> None:
    """Beside its `base_layer`, a wrapped layer must hold only what we know how to treat."""
    layers = {name.partition(".base_layer.")[0] for name in names if ".base_layer." in name}
    for name in names:
        for dot in re.finditer(r"\.", name):
            rest = name[dot.end() :]
            is_known = rest.startswith(known) and (rest[:5] != "lora_" or _LORA.fullmatch(name))
            if name[: dot.start()] in layers and not is_known:
                raise CheckpointError(
                    f"{name} is no part of plain LoRA or DoRA, so its adapter cannot be {done}. "
                    "Use peft's own save_pretrained or merge_and_unload, on a gathered model."
                )
