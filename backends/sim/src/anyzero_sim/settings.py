"""What kind of device to simulate, as the environment describes it."""

import os
from dataclasses import dataclass

from anyzero.errors import ConfigError

CAPACITY_VARIABLE = "ANYZERO_SIM_CAPACITY"
WITHOUT_VARIABLE = "ANYZERO_SIM_WITHOUT"
CAPABILITIES = ("streams", "pinning", "fp64", "bf16", "collectives", "graphs", "kernels")

_DEFAULT_CAPACITY = 8 << 30
_FEWEST_DEVICES = 4


@dataclass(frozen=True)
class Settings:
    """The machine to simulate."""

    devices: int
    capacity: int
    """Of each device, in bytes."""
    capabilities: frozenset[str]

    @staticmethod
    def from_environment() -> "Settings":
        return Settings(count_devices(), _capacity(), frozenset(CAPABILITIES) - _removed())


def count_devices() -> int:
    """Enough for every local rank to have its own."""
    ranks, rank = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "LOCAL_RANK"))
    return max(
        _FEWEST_DEVICES,
        int(ranks) if ranks.isdecimal() else 0,
        int(rank) + 1 if rank.isdecimal() else 0,
    )


def _capacity() -> int:
    text = os.environ.get(CAPACITY_VARIABLE, "").strip() or str(_DEFAULT_CAPACITY)
    if not text.isdecimal() or not 0 < int(text) < 1 << 63:
        raise ConfigError(
            f"{CAPACITY_VARIABLE} is {text!r}. Give a positive whole number of bytes, "
            f"such as {_DEFAULT_CAPACITY}."
        )
    return int(text)


def _removed() -> set[str]:
    names = {name.strip() for name in os.environ.get(WITHOUT_VARIABLE, "").lower().split(",")}
    if unknown := sorted(names - {*CAPABILITIES, "all", ""}):
        raise ConfigError(
            f"{WITHOUT_VARIABLE} names {', '.join(map(repr, unknown))}. "
            f"Use all, or a comma-separated list from: {', '.join(CAPABILITIES)}."
        )
    return set(CAPABILITIES) if "all" in names else names
