"""DeepSpeed's optimizer classes. Each has its arguments and defaults, and anyzero's arithmetic.

The config says where the step runs, so "CPU" and "Fused" are the same. State is always fp32.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from anyzero.errors import ConfigError, warn
from anyzero.optim import classes
from anyzero.optim.classes.base import exact, restore_exact_state
from anyzero.optim.kinds import thin_subclass

_Betas = tuple[float, float]


@thin_subclass
class FusedAdam(classes.Adam):
    """Adam, with the arguments of DeepSpeed's `FusedAdam`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, bool(adam_w_mode), bias_correction)
        _refuse_variants(self, amsgrad=amsgrad)


@thin_subclass
class DeepSpeedCPUAdam(classes.Adam):
    """Adam, with the arguments of DeepSpeed's `DeepSpeedCPUAdam`."""

    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        given = list(model_params)
        if any(isinstance(group, dict) and _is_another_optimizers(group) for group in given):
            warn(
                "DeepSpeedCPUAdam was given the groups of an optimizer that is not Adam, as "
                "Accelerate does under offload, so this run trains with Adam. To keep your own "
                'optimizer, set "zero_force_ds_cpu_optimizer" to false in the config.'
            )
        super().__init__(given, lr, betas, eps, weight_decay, bool(adamw_mode), bias_correction)
        _refuse_variants(self, amsgrad=amsgrad)


@thin_subclass
class DeepSpeedCPUAdagrad(torch.optim.Adagrad):
    """Adagrad, with the arguments of DeepSpeed's `DeepSpeedCPUAdagrad`."""

    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
        *,
        adamw_mode: bool = False,  # Accelerate passes it to every class
    ) -> None:
        # torch's kernels for lists take no state of another dtype than the parameters'.
        super().__init__(model_params, lr, weight_decay=weight_decay, eps=eps, foreach=False)
        for state in self.state.values():
            state["sum"] = exact(state["sum"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        restore_exact_state(self, state_dict)


@thin_subclass
class FusedLion(classes.Lion):
    """Lion, with the arguments of DeepSpeed's `FusedLion`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: _Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, weight_decay)


@thin_subclass
class DeepSpeedCPULion(classes.Lion):
    """Lion, with the arguments of DeepSpeed's `DeepSpeedCPULion`."""

    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        betas: _Betas = (0.9, 0.999),
        weight_decay: float = 0.0,
        fp32_optimizer_states: bool = True,
        *,
        adamw_mode: bool = False,  # Accelerate passes it to every class
    ) -> None:
        super().__init__(model_params, lr, betas, weight_decay)


@thin_subclass
class FusedLamb(classes.Lamb):
    """LAMB, with the arguments of DeepSpeed's `FusedLamb`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if max_grad_norm:
            raise ConfigError("FusedLamb's max_grad_norm does not clip. Use gradient_clipping.")
        super().__init__(
            params,
            lr,
            bias_correction,
            betas,
            eps,
            eps_inside_sqrt,
            weight_decay,
            max_coeff,
            min_coeff,
        )
        _refuse_variants(self, amsgrad=amsgrad)


def _is_another_optimizers(group: dict[str, Any]) -> bool:
    return "foreach" in group and "amsgrad" not in group  # all of torch's have the first


def _refuse_variants(optimizer: Optimizer, **arguments: bool) -> None:
    for variant in ("amsgrad", "maximize"):
        if any(settings.get(variant) for settings in (arguments, *optimizer.param_groups)):
            raise ConfigError(
                f"{type(optimizer).__name__} has no {variant}. Use torch's Adam or AdamW, and "
                'under Accelerate set "zero_force_ds_cpu_optimizer" to false in the config.'
            )
