"""The file that `anyzero bench` writes, and `anyzero plan` and `anyzero tune` read."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from anyzero.errors import ConfigError

_MOST_MEGABYTES = 16

_Figure = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Count = Annotated[int, Field(gt=0, le=1 << 20)]
_Memory = Annotated[int, Field(ge=1 << 20, le=1 << 60)]


class Figures(BaseModel):
    """Fields of `Cluster`. One that could not be measured, as a network on one host, is `None`."""

    memory_bandwidth: _Figure | None = None
    launch_latency: _Figure | None = None
    link_bandwidth: _Figure | None = None
    link_latency: _Figure | None = None
    network_bandwidth: _Figure | None = None
    network_latency: _Figure | None = None
    host_bandwidth: _Figure | None = None
    disk_bandwidth: _Figure | None = None


class CollectiveTime(BaseModel):
    """One collective of one size, in all groups of one kind at once."""

    name: str
    group: Literal["host", "network", "all"]
    ranks: int
    nbytes: int
    """Of the whole tensor."""
    seconds: float


class DiskRate(BaseModel):
    """What the slowest host's ranks reach together, in bytes a second, with one kind of request."""

    request_bytes: int
    depth: int
    """How many requests each rank has in flight."""
    write: float
    read: float


class Measured(BaseModel):
    """A cluster, in bytes, seconds and floating-point operations."""

    version: Literal[1]
    device: str
    ranks: _Count
    ranks_per_host: _Count
    device_memory: _Memory | None
    """`None` where the host is the device."""
    host_memory: _Memory
    device_speeds: dict[str, _Figure]
    """By dtype."""
    figures: Figures
    collectives: list[CollectiveTime] = []
    disk: list[DiskRate] = []

    @staticmethod
    def read(path: Path) -> "Measured":
        with path.open("rb") as file:
            content = file.read(_MOST_MEGABYTES << 20)
        try:
            return Measured.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "the file"
            raise ConfigError(
                f"{path} is not what `anyzero bench` writes ({place}: {problem['msg']}). "
                "Run that again, and give its --output."
            ) from None

    def figures_for(self, dtype: str) -> dict[str, float]:
        """The fields of `Cluster` that it has, for a model that computes in that dtype."""
        speed = self.device_speeds.get(dtype)
        if dtype != "fp32":  # the two 16-bit dtypes run on the same units
            speed = speed or self.device_speeds.get("bf16") or self.device_speeds.get("fp16")
        return self.figures.model_dump(exclude_none=True) | (
            {"device_speed": speed} if speed else {}
        )
