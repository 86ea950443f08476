"""DeepSpeed's 1-bit optimizer classes, with its arguments and anyzero's arithmetic.

`deepspeed`, the engine, is not needed: `initialize` gives the optimizer its ranks. DeepSpeed never
corrects the bias, whatever it is told, so here `bias_correction` is off unless it is asked for.
"""

from collections.abc import Iterable
from typing import Any

from anyzero.errors import ConfigError
from anyzero.optim import classes
from anyzero.optim.kinds import thin_subclass
from anyzero.optim.one_bit.checks import warn_of_transport

_Betas = tuple[float, float]


@thin_subclass
class OnebitAdam(classes.OneBitAdam):
    """1-bit Adam, with the arguments of DeepSpeed's `OnebitAdam`."""

    def __init__(
        self,
        params: Iterable[Any],
        deepspeed: Any = None,
        lr: float = 1e-3,
        freeze_step: int = 100_000,
        bias_correction: bool = False,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        cuda_aware: bool = False,
        comm_backend_name: str = "nccl",
    ) -> None:
        _check(self, max_grad_norm, amsgrad, cuda_aware, comm_backend_name)
        super().__init__(
            params, lr, freeze_step, bias_correction, betas, eps, eps_inside_sqrt, weight_decay
        )

    @property
    def adam_freeze_key(self) -> bool:
        """Whether the warm-up has ended."""
        return not self._next_step_is_exact(self.state)


@thin_subclass
class ZeroOneAdam(classes.ZeroOneAdam):
    """0/1 Adam, with the arguments of DeepSpeed's `ZeroOneAdam`."""

    def __init__(
        self,
        params: Iterable[Any],
        deepspeed: Any = None,
        lr: float = 1e-3,
        bias_correction: bool = False,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        var_freeze_step: int = 100_000,
        var_update_scaler: int = 16,
        local_step_scaler: int = 32_678,
        local_step_clipper: int = 16,
        amsgrad: bool = False,
        cuda_aware: bool = False,
        comm_backend_name: str = "nccl",
    ) -> None:
        _check(self, max_grad_norm, amsgrad, cuda_aware, comm_backend_name)
        super().__init__(
            params,
            lr,
            bias_correction,
            betas,
            eps,
            eps_inside_sqrt,
            weight_decay,
            var_freeze_step,
            var_update_scaler,
            local_step_scaler,
            local_step_clipper,
        )


@thin_subclass
class OnebitLamb(classes.OneBitLamb):
    """1-bit LAMB, with the arguments of DeepSpeed's `OnebitLamb`."""

    def __init__(
        self,
        params: Iterable[Any],
        deepspeed: Any = None,
        lr: float = 1e-3,
        freeze_step: int = 100_000,
        bias_correction: bool = False,
        betas: _Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
        cuda_aware: bool = False,
        comm_backend_name: str = "nccl",
        coeff_beta: float = 0.9,
        factor_max: float = 4.0,
        factor_min: float = 0.5,
        factor_threshold: float = 0.1,
    ) -> None:
        _check(self, max_grad_norm, amsgrad, cuda_aware, comm_backend_name)
        super().__init__(
            params,
            lr,
            freeze_step,
            bias_correction,
            betas,
            eps,
            eps_inside_sqrt,
            weight_decay,
            max_coeff,
            min_coeff,
            coeff_beta,
            factor_max,
            factor_min,
            factor_threshold,
        )

    @property
    def lamb_freeze_key(self) -> bool:
        """Whether the warm-up has ended."""
        return not self._next_step_is_exact(self.state)

    def get_lamb_coeffs(self) -> list[float]:
        """The trust ratio of each parameter that the last step moved."""
        return [float(ratio) for ratio in self._trust_ratios.values()]


def _check(
    optimizer: object, max_grad_norm: float, amsgrad: bool, cuda_aware: bool, backend: str
) -> None:
    name = type(optimizer).__name__
    if max_grad_norm:
        raise ConfigError(f"{name}'s max_grad_norm does not clip. Use gradient_clipping.")
    if amsgrad:
        raise ConfigError(f"{name} has no amsgrad. Use torch's Adam or AdamW.")
    warn_of_transport(backend, cuda_aware)
