"""The sections that choose dtypes."""

from typing import Annotated

from anyzero.config.section import AmountHint, AnyHint, DtypeName, NotBuilt, Section, SwitchHint


class Bf16(Section):
    enabled: bool = False
    bf16_master_weights_and_grads: Annotated[bool, NotBuilt("bf16 master weights")] = False
    bf16_optimizer_states: Annotated[bool, NotBuilt("bf16 optimizer state")] = False
    check_grad_overflow: SwitchHint = None
    immediate_grad_update: SwitchHint = None


class Fp16(Section):
    enabled: bool = False
    auto_cast: bool = False
    """Cast the floating-point inputs of `engine(...)` to fp16."""
    consecutive_hysteresis: SwitchHint = None
    fp16_master_weights_and_grads: SwitchHint = None
    hysteresis: AmountHint = None
    initial_scale_power: AmountHint = None
    loss_scale: AmountHint = None
    loss_scale_window: AmountHint = None
    min_loss_scale: AmountHint = None


class TorchAutocast(Section):
    enabled: bool = False
    dtype: DtypeName | None = None
    """By default, the device's own choice."""
    lower_precision_safe_modules: AnyHint = None


class DataTypes(Section):
    grad_accum_dtype: DtypeName = "fp32"
    buffer_dtype: DtypeName | None = None
    keep_in_fp32_modules: list[str] | None = None
    """Patterns of names, with `*` for any text. By default, those that the model itself lists."""
    param_dtype: Annotated[DtypeName | None, NotBuilt("a separate dtype for parameters")] = None
