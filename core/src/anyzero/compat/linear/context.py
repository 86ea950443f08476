"""`deepspeed.linear.Init`, which optimises the linear layers of a model that is built inside it."""

import weakref
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from anyzero import zero
from anyzero.checkpoint.export.description import transformers_model_in
from anyzero.compat.linear.config import LoRAConfig, QuantizationConfig
from anyzero.compat.linear.layers import LoRAOptimizedLinear, check_configs, optimise
from anyzero.errors import ConfigError

_active: list["Init"] = []


class Init:
    """As the block ends, the layers that `target_mods` names become `OptimizedLinear`s.

    A transformers model gets its adapters then too, and any other from `init_lora`. With
    `base_weight_sharding`, the model is built in shards, as in `zero.Init`.
    """

    def __init__(
        self, lora_config: LoRAConfig | None = None, quant_config: QuantizationConfig | None = None
    ) -> None:
        check_configs(lora_config, quant_config)
        self.lora_config, self.quant_config = lora_config, quant_config
        self._parents = weakref.WeakKeyDictionary[nn.Module, None]()
        self._hooks, self._has_found_layers = ExitStack(), False

    def __enter__(self) -> None:
        if self.lora_config and self.lora_config.base_weight_sharding > 1:
            self._hooks.enter_context(zero.Init())
        self._hooks.enter_context(register_module_module_registration_hook(self._note))
        _active.append(self)

    def __exit__(self, *failure: Any) -> None:
        _active.remove(self)
        self._hooks.__exit__(*failure)
        if failure[0] is not None or not (self.lora_config or self.quant_config):
            return
        children = {child for parent in self._parents for child in parent.children()}
        for model in [parent for parent in self._parents if parent not in children]:
            if self._optimise(model) and self.lora_config and transformers_model_in(model) is model:
                init_lora(model)
        if not self._has_found_layers:
            raise ConfigError(
                f"No nn.Linear that was built in linear.Init has any of {self._targets} in its "
                "name. Give LoRAConfig the target_mods of this model."
            )

    @property
    def _targets(self) -> list[str]:
        targets = (self.lora_config or LoRAConfig()).target_mods
        return [targets] if isinstance(targets, str) else targets

    def _note(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        self._parents[parent] = None

    def _optimise(self, model: nn.Module) -> bool:
        """Say whether it has had any layer to change."""
        layers = [
            layer
            for name, layer in model.named_modules()
            if type(layer) is nn.Linear and "lora_weight_" not in name
            if any(target in name for target in self._targets)
        ]
        if self.lora_config or self.quant_config:
            for layer in layers:
                optimise(layer, self.lora_config, self.quant_config)
        self._has_found_layers |= bool(layers)
        return bool(layers)


def init_lora(model: nn.Module) -> None:
    """Give each `LoRAOptimizedLinear` its adapter, and freeze all else."""
    for block in _active:  # a script may call this before the block ends
        block._optimise(model)
    model.requires_grad_(False)
    for layer in list(model.modules()):
        if isinstance(layer, LoRAOptimizedLinear):
            layer.init_lora()
