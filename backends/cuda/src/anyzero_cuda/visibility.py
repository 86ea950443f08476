"""The variables that hide GPUs, and their syntax."""

from collections.abc import Iterable, MutableMapping

from anyzero.errors import ConfigError
from anyzero.hal.plugins import torch_build

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


def is_rocm() -> bool:
    return bool(torch_build().get("hip"))


def variables() -> list[str]:
    return [HIP, ROCR, CUDA] if is_rocm() else [CUDA]


def restrict(environment: MutableMapping[str, str], devices: Iterable[int | str]) -> None:
    """The order is kept, and no devices hide all. What a driver would quietly drop is refused."""
    names = [str(device).strip() for device in devices]
    prefixes = ["GPU-"] if is_rocm() else ["GPU-", "MIG-"]
    if are_indices := all(name.isdecimal() for name in names):
        names = [str(int(name)) for name in names]
    elif not any(all(name.startswith(prefix) for name in names) for prefix in prefixes):
        kinds = " or all ".join(f"{prefix}<uuid>" for prefix in prefixes)
        raise ConfigError(f"The visible devices {names} must be all indices or all {kinds}.")
    if len(set(names)) < len(names):
        raise ConfigError(f"The visible devices {names} repeat one, which would hide them all.")

    if not is_rocm():
        environment[CUDA] = ",".join(names)
    elif are_indices:
        if ROCR in environment and names:
            left = len(environment[ROCR].split(","))
            if max(map(int, names)) >= left:
                raise ConfigError(
                    f"The visible devices {names} count within {ROCR}, which leaves only {left}."
                )
        environment[HIP] = ",".join(names)
        environment.pop(CUDA, None)
    else:  # the other two would then pick among these
        environment[ROCR] = ",".join(names)
        environment.pop(HIP, None)
        environment.pop(CUDA, None)
