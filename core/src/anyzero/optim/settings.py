"""A group's hyper-parameters, to and from plain data."""

import copy
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, ValidationError

from anyzero.errors import CheckpointError

ADVICE = "Use the optimizer that it was saved from, or pass load_optimizer_states=False."
# These say what a group holds and which of torch's kernels steps it, so they belong to this run.
_NOT_SAVED = "params param_names exp_avg_mask foreach fused capturable differentiable".split()
_CHOOSE_THE_RULE = ("amsgrad", "maximize", "use_muon")
# They tell families apart where the saved one has no name, as in an imported checkpoint.
_TELLING = {"betas", "momentum", "lr_decay", "rho", "etas", "lambd"}


class _Scaler(BaseModel, strict=True):
    """The form that a saved loss scaler must have."""

    scale: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    good_steps: int
    hysteresis: int


class _Settings(BaseModel):
    """The form that an optimizer's saved settings must have."""

    param_groups: list[dict[str, Any]]
    loss_scaler: _Scaler | None = None
    family: str | None = None
    applied_steps: Annotated[int, Field(ge=0, lt=1 << 32, strict=True)] = 0
    shared_state: dict[Any, Any] = {}
    own_state: dict[str, dict[str, Any]] = {}


def of_group(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _plain(value) for key, value in group.items() if key not in _NOT_SAVED}


def check(saved: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], family: str) -> None:
    try:
        settings = _Settings.model_validate(saved)
    except ValidationError as error:
        raise CheckpointError(f"The saved optimizer's settings are damaged: {error}") from None
    if settings.family not in (None, family):
        raise CheckpointError(
            f"The saved optimizer is a kind of {settings.family}, not of {family}. {ADVICE}"
        )
    if len(saved_groups := settings.param_groups) != len(groups):
        raise CheckpointError(
            f"The saved optimizer has {len(saved_groups)} parameter groups, but this one has "
            f"{len(groups)}. {ADVICE}"
        )
    for index, (theirs, ours) in enumerate(zip(saved_groups, groups, strict=True)):
        had, has = _TELLING & theirs.keys(), _TELLING & ours.keys()
        if had and has and not had & has:
            raise CheckpointError(
                f"The saved optimizer has {min(had)}, so it is no kind of {family}. {ADVICE}"
            )
        for key in _CHOOSE_THE_RULE:
            if bool(theirs.get(key)) != bool(ours.get(key)):
                raise CheckpointError(
                    f"The saved optimizer's group {index} has {key}={bool(theirs.get(key))}, "
                    f"unlike this one's. {ADVICE}"
                )


def load_group(group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    for key, value in of_group(saved).items():
        if isinstance(group.get(key), torch.Tensor):
            group[key].copy_(torch.tensor(value, dtype=group[key].dtype))
        else:
            group[key] = tuple(value) if isinstance(group.get(key), tuple) else value


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(member) for member in value]
    return value.tolist() if hasattr(value, "tolist") else copy.deepcopy(value)
