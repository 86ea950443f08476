"""Run the inspector until it gets through, leaving out each step that ends it or hangs it."""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from anyzero.errors import AnyzeroError
from anyzero.hal.plugins.failures import explain_exit, python_command
from anyzero.tools.report import inspector
from anyzero.tools.report.environment import without_secrets
from anyzero.tools.report.inspector import Findings, InspectionRequest

_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def inspect(timeout: float) -> Findings:
    request, environment = InspectionRequest(), dict(os.environ)
    found = _persist(request, environment, timeout)
    if failure := found.torch_failure:
        # `import torch` imports each vendor's package, and one that is broken takes torch down.
        request, environment = InspectionRequest(), environment | {_AUTOLOAD: "0"}
        without_vendors = _persist(request, environment, timeout)
        if without_vendors.torch_failure:
            found.problems.insert(0, f"{failure}\nReinstall torch.")
            return found
        found = without_vendors
        found.problems.insert(
            0,
            f"{failure}\nA vendor's package breaks it. Mend or uninstall that package, or set "
            f"{_AUTOLOAD}=0, as was done for the rest of this report.",
        )
    for name in found.opened[1:]:
        if found.backends[name]["status"] == "failed":
            # It may only clash with one opened before: torch has one slot for an outside device.
            alone = _persist(
                InspectionRequest(request.fatal_steps, only=name), environment, timeout
            )
            found.backends[name] = alone.backends[name]
    return found


def _persist(request: InspectionRequest, environment: dict[str, str], timeout: float) -> Findings:
    while True:
        with tempfile.TemporaryDirectory(prefix="anyzero-report-") as name:
            folder = Path(name)
            (folder / inspector.REQUEST).write_text(json.dumps(asdict(request)))
            ending = _attempt(folder, environment, timeout)
            with suppress(FileNotFoundError, ValueError):
                return Findings(**json.loads((folder / inspector.FINDINGS).read_text()))
            step = _current_step(folder)
        if step is None or step in request.fatal_steps:
            raise AnyzeroError(without_secrets(f"Inspecting the backends {ending}"))
        request.fatal_steps[step] = f"{step} {ending}"


def _attempt(folder: Path, environment: dict[str, str], timeout: float) -> str:
    """Run the inspector once, and say how it ended."""
    program = f"from {inspector.__name__} import main; main({str(folder)!a})"
    log = folder / "output"
    with log.open("wb") as output:
        process = subprocess.Popen(
            python_command(program),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,  # so that whatever it starts can be ended with it
        )
    try:
        step = None
        while True:
            with suppress(subprocess.TimeoutExpired):
                return explain_exit(process.wait(timeout), log.read_bytes())
            previous, step = step, _current_step(folder)
            if step == previous:
                return f"did not finish in {timeout:g} s"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _current_step(folder: Path) -> str | None:
    with suppress(FileNotFoundError, ValueError):
        return str(json.loads((folder / inspector.STEP).read_text()))
    return None
