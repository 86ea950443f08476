"""Load the installed plugins one by one, keeping each failure instead of raising it."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Literal

import pluggy

from anyzero._version import __version__
from anyzero.hal.plugins import interface
from anyzero.hal.plugins.failures import explain_error, fatal_import
from anyzero.hal.plugins.hints import is_shipped
from anyzero.hal.plugins.interface import ENTRY_POINT_GROUP, HAL_VERSION, Backend, NoDevice

Status = Literal["available", "no-device", "failed"]


@dataclass(frozen=True)
class Origin:
    """Where a plugin is declared. Reading it runs none of the plugin's code."""

    name: str
    target: str
    distribution: str
    version: str

    def __str__(self) -> str:
        return f"{self.target} of {self.distribution}"


@dataclass(frozen=True)
class Plugin:
    """An installed plugin: its backend and device count, or why it has neither."""

    name: str
    origin: Origin
    backend: Backend | None = None
    devices: int = 0
    absence: str = "its probe found no device; check the driver and the visible-devices variable"
    failure: str | None = None

    @property
    def status(self) -> Status:
        if self.failure:
            return "failed"
        return "available" if self.devices else "no-device"

    @property
    def reason(self) -> str:
        if self.failure:
            return self.failure
        if not self.devices:
            return self.absence
        return "it found 1 device" if self.devices == 1 else f"it found {self.devices} devices"

    def __str__(self) -> str:
        if self.failure:
            return f"{self.name} (failed: {self.failure})"
        return f"{self.name} ({'available' if self.devices else 'no device'})"


_loaded: dict[Origin, Plugin] = {}


@cache
def declared_origins() -> list[Origin]:
    origins = {_origin(entry_point) for entry_point in entry_points(group=ENTRY_POINT_GROUP)}
    return sorted(origins, key=str)


def installed_plugins() -> dict[str, Plugin]:
    return _settle_names(map(load_plugin, declared_origins()))


def find_plugin(name: str) -> Plugin | None:
    """Where an entry point has that name, no other plugin is loaded, so none can interfere."""
    namesakes = [load_plugin(origin) for origin in declared_origins() if origin.name == name]
    return _settle_names(namesakes).get(name) or installed_plugins().get(name)


def load_plugin(origin: Origin) -> Plugin:
    if origin not in _loaded:
        _loaded[origin] = _load(origin)
    return _loaded[origin]


def give_up_on(origin: Origin, failure: str) -> None:
    """Count a plugin as failed without loading it."""
    _loaded[origin] = Plugin(origin.name, origin, failure=failure)


def _origin(entry_point: EntryPoint) -> Origin:
    metadata = entry_point.dist.metadata if entry_point.dist else None
    name, version = (metadata["Name"], metadata["Version"]) if metadata else ("", "")
    return Origin(entry_point.name.lower(), entry_point.value, name or "unnamed", version or "")


def _load(origin: Origin) -> Plugin:
    plugin = Plugin(origin.name, origin)
    try:
        entry_point = EntryPoint(origin.name, origin.target, ENTRY_POINT_GROUP)
        if not _is_ours(origin) and (ending := fatal_import(entry_point.module)):
            return replace(plugin, failure=f"importing {entry_point.module} {ending}")
        backend = _describe(entry_point)
        plugin = replace(plugin, name=backend.name.lower())
        if backend.hal_version != HAL_VERSION:
            mismatch = f"it targets HAL version {backend.hal_version!r}, and this is {HAL_VERSION}"
            return replace(plugin, failure=mismatch)
        if not isinstance(backend.priority, int | None):
            return replace(plugin, failure=f"its priority is {backend.priority!r}, not an integer")
        return _probe(replace(plugin, backend=backend), backend)
    except NoDevice as absence:
        return replace(plugin, absence=str(absence))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # some vendor stacks exit when they dislike torch
        return replace(plugin, failure=explain_error(error))


def _probe(plugin: Plugin, backend: Backend) -> Plugin:
    try:
        devices = operator.index(backend.count_devices())
    except NoDevice as absence:
        return replace(plugin, absence=str(absence))
    if devices < 0:
        raise ValueError(f"count_devices returned {devices}")
    return replace(plugin, devices=devices)


def _is_ours(origin: Origin) -> bool:
    """Our own entry points import no vendor's code, so they are spared the cost of a trial."""
    same_release = origin.version == __version__
    return same_release and is_shipped(origin.name) and _is_named_after(origin, origin.name)


def _describe(entry_point: EntryPoint) -> Backend:
    # A manager for each plugin, because pluggy's own loader stops at the first that raises.
    manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
    manager.add_hookspecs(interface)
    manager.register(entry_point.load(), entry_point.name)
    manager.check_pending()
    match manager.hook.anyzero_backend():
        case [Backend() as backend]:
            return backend
    raise TypeError(f"{entry_point.value} has no anyzero_backend hook that returns a Backend")


def _settle_names(plugins: Iterable[Plugin]) -> dict[str, Plugin]:
    """A contested name stays with the best claim, so a stranger cannot disable a backend."""
    rivals_for: dict[str, list[Plugin]] = {}
    for plugin in plugins:
        rivals_for.setdefault(plugin.name, []).append(plugin)
    settled: dict[str, Plugin] = {}
    for name, rivals in rivals_for.items():
        first, *others = sorted(rivals, key=_claim, reverse=True)
        clash = f"{' and '.join(str(rival.origin) for rival in rivals)} use the same name, {name!r}"
        tied = others and _claim(others[0]) == _claim(first)
        settled[name] = Plugin(name, first.origin, failure=clash) if tied else first
        for other in others:
            label = other.origin.name
            if label in rivals_for or label in settled:
                label = f"{name}@{other.origin.distribution}"
            settled[label] = Plugin(label, other.origin, failure=clash)
    return dict(sorted(settled.items()))


def _claim(plugin: Plugin) -> tuple[bool, bool]:
    return plugin.origin.name == plugin.name, _is_named_after(plugin.origin, plugin.name)


def _is_named_after(origin: Origin, name: str) -> bool:
    return re.sub(r"[-.]", "_", origin.distribution.lower()) == f"anyzero_{name}"
