"""The part of the report that runs torch and the plugins, in a process that may not survive it."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from anyzero.errors import AnyzeroError
from anyzero.hal.plugins.discovery import (
    Plugin,
    declared_origins,
    give_up_on,
    installed_plugins,
    load_plugin,
)
from anyzero.hal.plugins.failures import explain_error
from anyzero.hal.plugins.interface import Backend
from anyzero.hal.plugins.selection import (
    VARIABLE,
    accelerator_of,
    device_type_that_torch_sees,
    refuse_accidental_host,
    requested_name,
    select_backend,
)
from anyzero.tools.report import questions
from anyzero.tools.report.schema import BackendReport, DeviceReport

if TYPE_CHECKING:
    from anyzero.hal.accelerator import Accelerator

T = TypeVar("T")

REQUEST, STEP, FINDINGS = "request.json", "step", "findings.json"
IMPORTING_TORCH = "importing torch"


@dataclass
class InspectionRequest:
    """What the supervisor asks of one run of the inspector."""

    fatal_steps: dict[str, str] = field(default_factory=dict)
    """The steps that ended an earlier attempt, and how. They are not tried again."""

    only: str | None = None
    """The one backend to open, in place of all that have a device."""


@dataclass
class Findings:
    """What one run of the inspector learnt about torch and the backends."""

    torch_version: str | None = None
    torch_failure: str | None = None
    torch_sees: str | None = None
    selected: str | None = None
    selected_because: str | None = None
    problems: list[str] = field(default_factory=list)
    backends: dict[str, BackendReport] = field(default_factory=dict)
    opened: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    variable_prefixes: list[str] = field(default_factory=list)


class _StepFailed(Exception):
    """The failure of one step of an inspection, in words that the report can show."""


class _Inspection:
    """One run of the inspector. It names each step in a file first, in case the step is fatal."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._request = InspectionRequest(**json.loads((folder / REQUEST).read_text()))
        self._found = Findings()

    def run(self) -> Findings:
        found = self._found
        try:
            found.torch_version = self._step(IMPORTING_TORCH, _import_torch)
        except _StepFailed as failure:
            found.torch_failure = str(failure)
        plugins = self._load_plugins()
        found.backends = {name: _unopened(plugin) for name, plugin in plugins.items()}
        # Before any backend is opened, because opening one can change what torch sees.
        self._select()
        for name in sorted(plugins, key=lambda name: name != found.selected):
            backend = plugins[name].backend
            if backend and plugins[name].devices and self._request.only in (None, name):
                self._open(name, backend)
        return found

    def _step(self, step: str, action: Callable[[], T]) -> T:
        if step in self._request.fatal_steps:
            raise _StepFailed(self._request.fatal_steps[step])
        (self._folder / STEP).write_text(json.dumps(step))
        try:
            return action()
        except AnyzeroError as error:
            raise _StepFailed(str(error)) from None
        except BaseException as error:
            raise _StepFailed(f"{step} raised {explain_error(error)}") from None

    def _load_plugins(self) -> dict[str, Plugin]:
        for origin in declared_origins():
            try:
                self._step(f"loading and probing {origin}", partial(load_plugin, origin))
            except _StepFailed as failure:
                give_up_on(origin, str(failure))
        return installed_plugins()

    def _select(self) -> None:
        found = self._found
        try:
            backend = self._step("selecting a backend", select_backend)
            found.selected, found.selected_because = backend.name.lower(), _why(backend)
            if found.torch_version:
                self._step("checking for accelerators", lambda: refuse_accidental_host(backend))
        except _StepFailed as failure:
            found.problems.append(str(failure))
        if found.torch_version:
            with suppress(_StepFailed):  # if it matters, the check above has said so
                found.torch_sees = self._step("asking torch", device_type_that_torch_sees)

    def _open(self, name: str, backend: Backend) -> None:
        found, entry = self._found, self._found.backends[name]
        if found.torch_failure:
            entry["status"], entry["reason"] = "failed", f"it needs torch: {found.torch_failure}"
            return
        found.opened.append(name)
        try:
            self._describe(name, backend, entry)
        except _StepFailed as failure:
            entry["status"], entry["reason"] = "failed", str(failure)

    def _describe(self, name: str, backend: Backend, entry: BackendReport) -> None:
        """What training needs fails the backend. The rest is only left unknown."""

        def needed(what: str, ask: Callable[[Accelerator], T]) -> T:
            return self._step(f"asking {name} for {what}", lambda: ask(accelerator))

        def optional(what: str, ask: Callable[[Accelerator], T]) -> T | None:
            try:
                return needed(what, ask)
            except _StepFailed as failure:
                entry["unknown"].append(str(failure))
                return None

        accelerator = self._step(f"opening {name}", lambda: accelerator_of(backend))
        entry["ops"] = needed("its ops", questions.ops)
        entry["collectives"] = needed("its collectives", questions.collectives)
        for index, device in enumerate(needed("its devices", questions.device_names)):
            model = optional(f"the model of {device}", partial(questions.model, index))
            memory = optional(f"the memory of {device}", partial(questions.memory, index))
            total, available = memory or (None, None)
            entry["devices"].append(
                DeviceReport(
                    name=device, model=model, total_memory=total, available_memory=available
                )
            )
        entry["facts"] = optional("its facts", questions.facts) or {}
        names, prefixes = optional("its variables", questions.variables) or ([], [])
        self._found.variables += names
        self._found.variable_prefixes += prefixes


def _import_torch() -> str:
    import torch

    return str(torch.__version__)


def _why(backend: Backend) -> str:
    if requested_name():
        return f"{VARIABLE} names it"
    return f"of the backends with a device it has the highest priority, {backend.priority}"


def _unopened(plugin: Plugin) -> BackendReport:
    return BackendReport(
        status=plugin.status,
        reason=plugin.reason,
        distribution=f"{plugin.origin.distribution} {plugin.origin.version}",
        priority=plugin.backend.priority if plugin.backend else None,
        devices=[],
        ops={},
        collectives=None,
        facts={},
        unknown=[],
    )


def main(folder: str) -> None:
    findings = _Inspection(Path(folder)).run()
    Path(folder, FINDINGS).write_text(json.dumps(asdict(findings)))
    os._exit(0)  # a vendor's threads and exit handlers can hang, and tearing down torch is slow
