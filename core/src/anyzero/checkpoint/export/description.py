"""Describe a live transformers or peft model. Neither library is imported for any other model."""

import json
import sys
from typing import Any

from torch import nn

from anyzero.checkpoint.export.hub_names import conversions_of
from anyzero.checkpoint.format.description import Description, LoraLayer
from anyzero.checkpoint.state.model import plain_name
from anyzero.zero.params.packed import Packed

_MERGEABLE = {
    f"peft.tuners.lora.layer.{name}"
    for name in "Linear Embedding Conv1d Conv2d Conv3d ParamWrapper".split()
}


def description_text(module: nn.Module) -> str | None:
    """For a checkpoint's manifest."""
    try:
        description = describe(module)
        model = transformers_model_in(module)
        if settings := getattr(model, "generation_config", None):
            document = json.loads(settings.to_json_string())
            document.pop("compile_config", None)  # as `save_pretrained` does
            description.generation_config = json.dumps(document)
        text = description.model_dump_json(exclude_defaults=True)
    except Exception:  # a model that we misread must still be saved, and exports as older ones do
        return None
    return None if text == "{}" else text


def describe(module: nn.Module) -> Description:
    description = Description()
    if (model := transformers_model_in(module)) is not None:
        description.architecture = type(model).__name__
        description.conversions = conversions_of(model)
    if "peft" in sys.modules:
        _add_configs(description, module, model)
        _add_layers(description, module)
    return description


def transformers_model_in(module: Any) -> Any:
    """The module without what peft and `torch.compile` wrap it in, if transformers made it."""
    library = sys.modules.get("transformers.modeling_utils")
    while library and not isinstance(module, library.PreTrainedModel):
        children = dict(module.named_children())
        is_peft = any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)
        inner = ["_orig_mod", "base_model", "model"] if is_peft else ["_orig_mod"]
        if (module := next((children[n] for n in inner if n in children), None)) is None:
            return None
    return module if library else None


def _add_configs(description: Description, module: Any, model: Any) -> None:
    for name, config in getattr(module, "peft_config", {}).items():
        document = config.to_dict() | {"inference_mode": True}
        if model is not None and document.get("task_type") is None:  # for `AutoPeftModel`
            kind = type(model)
            mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
            document["auto_mapping"] = mapping
        description.adapters[name] = json.dumps(document, default=_as_json)
        if config.is_prompt_learning:
            description.obstacle = f"{name} is a prompt, which changes no weight"


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def _add_layers(description: Description, module: nn.Module) -> None:
    tuner_layer = sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer
    copy_wrapper = sys.modules["peft.utils.other"].ModulesToSaveWrapper
    active: dict[str, None] = {}
    layer: Any
    for full_name, layer in module.named_modules(remove_duplicate=False):
        if not isinstance(layer, (tuner_layer, copy_wrapper)):
            continue
        name = plain_name(f"{full_name}.")[:-1]
        enabled = [] if layer.disable_adapters else list(layer.active_adapters)
        if isinstance(layer, copy_wrapper):
            if enabled and enabled[0] in layer.modules_to_save:
                description.copies[name] = enabled[0]
            continue
        active |= dict.fromkeys(layer.active_adapters)
        description.has_merged_layers |= layer.merged
        if obstacle := _obstacle(layer, enabled):
            description.obstacle = description.obstacle or f"{name} {obstacle}"
        else:
            description.layers[name] = _lora_layer(layer, [] if layer.merged else enabled)
    description.active = list(active)


def _obstacle(layer: Any, enabled: list[str]) -> str | None:
    if isinstance(getattr(layer.get_base_layer(), "weight", None), Packed):
        return "has a quantised base"
    if (kind := f"{type(layer).__module__}.{type(layer).__name__}") not in _MERGEABLE:
        return f"is a {kind}"
    if getattr(layer.get_base_layer(), "groups", 1) != 1:
        return "is a convolution with groups"
    if layer.merged and layer.disable_adapters:
        return "is both merged and disabled"
    for adapter, variant in getattr(layer, "lora_variant", {}).items():
        if adapter in enabled and not type(variant).__name__.startswith("Dora"):
            return f"uses {type(variant).__name__}"
    return None


def _lora_layer(layer: Any, applied: list[str]) -> LoraLayer:
    scalings = {name: float(layer.scaling[name]) for name in applied if name in layer.scaling}
    experts = getattr(layer, "num_experts", 1) if hasattr(layer, "parameter_name") else 1
    if experts > 1:
        transposed = not getattr(layer, "_did_swap_in_out_features", False)
    else:
        transposed = bool(layer.lora_embedding_A) or getattr(layer, "fan_in_fan_out", False)
    parameter = getattr(layer, "parameter_name", "weight")
    return LoraLayer(scalings=scalings, transposed=transposed, parameter=parameter, experts=experts)
