"""The `optimizer.params` of the optimizers that DeepSpeed defines, with its defaults."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_Beta = Annotated[float, Field(ge=0, lt=1)]
_Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Steps = Annotated[int, Field(ge=1)]
_NoEffect = Annotated[Any, Field(exclude=True)]
"""It chooses among implementations of the same arithmetic."""


class Params(BaseModel):
    """The keys that any of these optimizers accepts."""

    model_config = ConfigDict(extra="allow")

    set_grad_none: _NoEffect = None
    fp32_optimizer_states: _NoEffect = None
    foreach: _NoEffect = None
    fused: _NoEffect = None

    def given(self) -> dict[str, Any]:
        """The known keys that the config sets. The classes have the defaults for the others."""
        return self.model_dump(exclude=set(self.model_extra or ()), exclude_none=True)


class LionParams(Params):
    """Lion's keys, which all the others have too."""

    lr: _Rate | None = None
    betas: tuple[_Beta, _Beta] | None = None
    weight_decay: _Rate | None = None


class _MomentParams(LionParams):
    """The keys of an optimizer that keeps two moments."""

    eps: _Rate | None = None
    bias_correction: bool | None = None


class LambParams(_MomentParams):
    """LAMB's keys."""

    eps_inside_sqrt: bool | None = None
    max_coeff: _Rate | None = None
    min_coeff: _Rate | None = None
    amsgrad: Annotated[Literal[False], Field(exclude=True)] = False


class _AdamChoices(_MomentParams):
    """The keys that choose between Adam and AdamW."""

    adam_w_mode: Annotated[bool, Field(exclude=True)] = True
    torch_adam: _NoEffect = False


class AdamParams(_AdamChoices):
    """Adam's and AdamW's keys."""

    amsgrad: bool | None = None
    maximize: bool | None = None


class MuonParams(_AdamChoices):
    """Muon's keys, with those of the Adam that it uses for other parameters than matrices."""

    muon_lr: _Rate | None = None
    adam_lr: _Rate | None = None
    momentum: _Beta | None = None
    ns_method: Literal["gram", "standard"] | None = None
    per_head_muon: bool = False


class OneBitParams(_MomentParams):
    """The keys that the 1-bit optimizers have in common."""

    eps_inside_sqrt: bool | None = None
    amsgrad: Annotated[Literal[False], Field(exclude=True)] = False
    cuda_aware: Annotated[bool, Field(exclude=True)] = False
    comm_backend_name: Annotated[
        Literal["nccl", "mpi", "hccl", "compressed"], Field(exclude=True)
    ] = "nccl"


class OneBitAdamParams(OneBitParams):
    """1-bit Adam's keys."""

    freeze_step: _Steps | None = None


class ZeroOneAdamParams(OneBitParams):
    """0/1 Adam's keys."""

    var_freeze_step: _Steps | None = None
    var_update_scaler: _Steps | None = None
    local_step_scaler: _Steps | None = None
    local_step_clipper: _Steps | None = None


class OneBitLambParams(OneBitAdamParams):
    """1-bit LAMB's keys."""

    max_coeff: _Rate | None = None
    min_coeff: _Rate | None = None
    coeff_beta: _Beta | None = None
    factor_max: _Rate | None = None
    factor_min: _Rate | None = None
    factor_threshold: _Rate | None = None
