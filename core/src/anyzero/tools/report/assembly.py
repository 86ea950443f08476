"""Put the report together from the inspector's findings and the machine's facts."""

import platform

from anyzero._version import __version__
from anyzero.hal.plugins.hints import KNOWN_BACKENDS, install_hint
from anyzero.hal.plugins.interface import HAL_VERSION, HOST_BACKEND
from anyzero.tools.report import machine
from anyzero.tools.report.environment import variables_that_matter, without_secrets
from anyzero.tools.report.inspector import Findings
from anyzero.tools.report.schema import MissingBackend, Report
from anyzero.tools.report.supervisor import inspect


def make_report(timeout: float) -> Report:
    """A step, such as one plugin's probe, that takes over `timeout` seconds may be given up."""
    found = inspect(timeout)
    report = Report(
        selected=found.selected,
        selected_because=found.selected_because,
        problems=_problems(found),
        backends=found.backends,
        not_installed=_not_installed(found),
        versions={
            "anyzero": __version__,
            "HAL": str(HAL_VERSION),
            "torch": found.torch_version,
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.release()} {platform.machine()}",
            **machine.toolchain_versions(),
        },
        shared_memory=machine.shared_memory(),
        environment=variables_that_matter(found.variables, found.variable_prefixes),
    )
    censored: Report = without_secrets(report)
    return censored


def _problems(found: Findings) -> list[str]:
    if found.selected and not found.torch_failure:
        selected = found.backends[found.selected]
        if selected["status"] == "failed":
            return [*found.problems, f"The {found.selected} backend failed: {selected['reason']}"]
    return found.problems


def _not_installed(found: Findings) -> dict[str, MissingBackend]:
    evidence = {name: machine.hardware_evidence(known) for name, known in KNOWN_BACKENDS.items()}
    evidence[HOST_BACKEND] = "every machine has a CPU"
    if found.torch_sees:
        evidence[found.torch_sees] = "torch sees such a device"
    return {
        name: MissingBackend(evidence=sign, install=install_hint(name))
        for name, sign in evidence.items()
        if sign and name not in found.backends
    }
