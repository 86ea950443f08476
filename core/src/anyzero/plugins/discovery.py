"""Load the installed plugins one by one, keeping each failure instead of raising it."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points

import pluggy

from anyzero.plugins import spec
from anyzero.plugins.spec import ENTRY_POINT_GROUP, HAL_VERSION, Backend


@dataclass(frozen=True)
class Plugin:
    """An installed plugin: its backend and device count, or why it has neither."""

    name: str
    backend: Backend | None = None
    devices: int = 0
    failure: str | None = None

    def __str__(self) -> str:
        if self.failure:
            return f"{self.name} (failed: {self.failure})"
        return f"{self.name} ({'available' if self.devices else 'no device'})"


@cache
def installed_plugins() -> dict[str, Plugin]:
    plugins: dict[str, Plugin] = {}
    origins: dict[str, str] = {}
    for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.value):
        plugin = _load(entry_point)
        if plugin.name in plugins:
            clash = f"both {origins[plugin.name]} and {entry_point.value} use this name"
            plugin = Plugin(plugin.name, failure=clash)
        plugins[plugin.name], origins[plugin.name] = plugin, entry_point.value
    return dict(sorted(plugins.items()))


def _load(entry_point: EntryPoint) -> Plugin:
    name = entry_point.name.lower()
    try:
        backend = _describe(entry_point)
        name = backend.name.lower()
        if backend.hal_version != HAL_VERSION:
            mismatch = f"it targets HAL version {backend.hal_version}, and this is {HAL_VERSION}"
            return Plugin(name, failure=mismatch)
        return Plugin(name, backend, backend.count_devices())
    except (Exception, SystemExit) as error:  # some vendor stacks exit when they dislike torch
        return Plugin(name, failure=f"{type(error).__name__}: {error}")


def _describe(entry_point: EntryPoint) -> Backend:
    # A manager for each plugin, because pluggy's own loader stops at the first that raises.
    manager = pluggy.PluginManager(ENTRY_POINT_GROUP)
    manager.add_hookspecs(spec)
    manager.register(entry_point.load(), entry_point.name)
    manager.check_pending()
    match manager.hook.anyzero_backend():
        case [Backend() as backend]:
            return backend
    raise TypeError(f"{entry_point.value} has no anyzero_backend hook that returns a Backend")
