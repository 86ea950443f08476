"""The sections that choose dtypes, and how the loss is scaled."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    ValidationInfo,
    field_validator,
)

from anyzero.config.section import (
    AS_DTYPE_NAME,
    Amount,
    AnyHint,
    DtypeName,
    Index,
    NotBuiltMark,
    Section,
    SwitchHint,
)


class Bf16(Section):
    """The `bf16` section."""

    enabled: bool = False
    """Compute in bf16, with fp32 master weights."""
    bf16_master_weights_and_grads: bool = False
    """Keep no fp32 master weights, and add gradients up in bf16. Updates are rounded at random."""
    bf16_optimizer_states: bool = False
    """Keep the optimizer's state in bf16, as `data_types.optimizer_state_dtype` does."""
    check_grad_overflow: SwitchHint = None
    immediate_grad_update: SwitchHint = None


class Fp16(Section):
    """The `fp16` section, which includes loss scaling."""

    enabled: bool = False
    """Compute in fp16, with fp32 master weights and a scaled loss."""
    auto_cast: bool = False
    """Cast the floating-point inputs of `engine(...)` to fp16."""
    loss_scale: Annotated[Amount, Field(allow_inf_nan=False)] = 0
    """A fixed scale, or 0 for one that adapts, as the keys below say."""
    initial_scale_power: Annotated[int, Field(ge=-126, le=127)] = 16
    """The scale starts at 2 to this power."""
    loss_scale_window: Annotated[int, Field(ge=0)] = 1000
    """How many steps without an overflow double the scale."""
    hysteresis: Annotated[int, Field(ge=0)] = 2
    """How many overflows it takes to start halving it."""
    consecutive_hysteresis: bool = False
    """Start that count again after each good step, not only when the scale doubles."""
    min_loss_scale: Annotated[Amount, Field(allow_inf_nan=False)] = 1
    """The scale's floor. An overflow there is an error."""
    fp16_master_weights_and_grads: bool = False
    """Keep no fp32 master weights, and add gradients up in fp16. Updates are rounded at random."""

    @field_validator("loss_scale_window", "min_loss_scale")
    @classmethod
    def _positive_if_used(cls, value: float, info: ValidationInfo) -> float:
        if not value and not info.data.get("loss_scale"):
            raise ValueError("Input should be greater than 0, unless loss_scale is fixed")
        return value


class TorchAutocast(Section):
    """The `torch_autocast` section."""

    enabled: bool = False
    """Run `engine(...)` under `torch.autocast`."""
    dtype: DtypeName | None = None
    """By default, the device's own choice."""
    lower_precision_safe_modules: AnyHint = None


class DataTypes(Section):
    """The `data_types` section: the dtypes of gradients, state, buffers and chosen modules."""

    grad_accum_dtype: DtypeName = "fp32"
    """What gradients are added up in, if that is wider than their own dtype.

    With bf16 or fp16 master weights, the default is their own dtype.
    """
    optimizer_state_dtype: Annotated[Literal["fp32", "bf16", "fp8"], AS_DTYPE_NAME] = "fp32"
    """What the optimizer's state, such as Adam's moments, is kept in."""
    rounding_seed: Annotated[Index, Field(lt=1 << 32)] = 0
    """The seed of the random rounding of narrow master weights and optimizer state."""
    buffer_dtype: DtypeName | None = None
    """What floating-point buffers are cast to. By default they keep their dtypes."""
    keep_in_fp32_modules: list[str] | None = None
    """Patterns of names, with `*` for any text. By default, those that the model itself lists."""
    param_dtype: Annotated[DtypeName | None, NotBuiltMark("a separate dtype for parameters")] = None
