"""The shape of the report, which is also that of its JSON. Memory is in bytes."""

from typing import Literal, TypedDict

from anyzero.hal.plugins.discovery import Status


class DeviceReport(TypedDict):
    """One device. What its backend could not tell is `None`."""

    name: str
    model: str | None
    total_memory: int | None
    available_memory: int | None


class OpReport(TypedDict):
    """Which implementation of one op training would use, and why."""

    implementation: Literal["native", "reference"]
    reason: str


class CollectivesReport(TypedDict):
    """The library behind a backend's collectives, and the class that calls it."""

    library: str
    implementation: str


class BackendReport(TypedDict):
    """One installed backend: whether it works, and what it has."""

    status: Status
    reason: str
    distribution: str
    priority: int | None
    devices: list[DeviceReport]
    ops: dict[str, OpReport]
    collectives: CollectivesReport | None
    facts: dict[str, str]
    unknown: list[str]
    """What could not be learnt although the backend works, each with why."""


class MissingBackend(TypedDict):
    """A backend that is not installed, although its hardware seems to be present."""

    evidence: str
    install: str


class SharedMemoryReport(TypedDict):
    """The size of the host's shared memory."""

    path: str
    total: int
    available: int


class Report(TypedDict):
    """All that `anyzero report` shows."""

    selected: str | None
    selected_because: str | None
    problems: list[str]
    """Why training could not start, or would land on the CPU by accident."""
    backends: dict[str, BackendReport]
    not_installed: dict[str, MissingBackend]
    versions: dict[str, str | None]
    shared_memory: SharedMemoryReport | None
    environment: dict[str, str]
