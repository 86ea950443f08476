"""The shape of the report, which is also that of its JSON. Memory is in bytes."""

from typing import Literal, TypedDict

from anyzero.hal.plugins.discovery import Status


class Device(TypedDict):
    name: str
    model: str | None
    total_memory: int | None
    available_memory: int | None


class Op(TypedDict):
    implementation: Literal["native", "reference"]
    reason: str


class Collectives(TypedDict):
    library: str
    implementation: str


class BackendReport(TypedDict):
    status: Status
    reason: str
    distribution: str
    priority: int | None
    devices: list[Device]
    ops: dict[str, Op]
    collectives: Collectives | None
    facts: dict[str, str]
    unknown: list[str]
    """What could not be learnt although the backend works, each with why."""


class MissingBackend(TypedDict):
    evidence: str
    install: str


class SharedMemory(TypedDict):
    path: str
    total: int
    available: int


class Report(TypedDict):
    selected: str | None
    selected_because: str | None
    problems: list[str]
    """Why training could not start, or would land on the CPU by accident."""
    backends: dict[str, BackendReport]
    not_installed: dict[str, MissingBackend]
    versions: dict[str, str | None]
    shared_memory: SharedMemory | None
    environment: dict[str, str]
