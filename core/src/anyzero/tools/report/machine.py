"""What can be learnt of the machine without torch or any vendor's code."""

import os
import platform
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from anyzero.hal.host import find_tool
from anyzero.hal.plugins.hints import KnownBackend
from anyzero.tools.report.schema import SharedMemoryReport

_SHARED_MEMORY = "/dev/shm"


def hardware_evidence(known: KnownBackend, root: Path = Path("/")) -> str | None:
    """Why the backend's hardware seems to be present, if it does."""
    for node in known.device_nodes:
        if (root / node.lstrip("/")).exists():
            return f"{node} exists"
    if known.pci_devices and (device := _pci_device_of(known, root)):
        return f"the PCI device {device} is from its vendor"
    if known.machine == (platform.system(), platform.machine()):
        return "it is built into this kind of machine"
    return None


def toolchain_versions() -> dict[str, str | None]:
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError:
        compiler = [os.environ["CXX"]]
    return {"cmake": _version("cmake"), "c++": _version(*compiler)}


def shared_memory() -> SharedMemoryReport | None:
    try:
        usage = shutil.disk_usage(_SHARED_MEMORY)
    except OSError:
        return None
    return SharedMemoryReport(path=_SHARED_MEMORY, total=usage.total, available=usage.free)


def _pci_device_of(known: KnownBackend, root: Path) -> str | None:
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        with suppress(OSError, ValueError):
            vendor, kind = (int((device / file).read_text(), 16) for file in ("vendor", "class"))
            if (vendor, kind >> 16) in known.pci_devices:
                return device.name
    return None


def _version(tool: str, *arguments: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = [find_tool(tool) or tool, *arguments, "--version"]
        output = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, timeout=10
        )
        return output.decode(errors="replace").partition("\n")[0].strip()
    return None
