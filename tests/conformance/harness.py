"""Install a backend on a temporary path, and run the kit without a new interpreter's cost."""

import sys
import tempfile
from pathlib import Path

from anyzero.tools.conformance.plan import Request
from anyzero.tools.conformance.supervisor import supervise
from tests.support.ranks import run_ranks

_PLUGIN = """
from importlib import import_module

from anyzero.plugins import Backend, hookimpl


@hookimpl
def anyzero_backend():
    return Backend(
        name={name!r},
        hal_version=1,
        priority=None,
        count_devices=lambda: {devices},
        create_accelerator=lambda: getattr(import_module({module!r}), {accelerator!r})(),
    )
"""


def install(folder, accelerator, module="tests.conformance.broken", devices=1):
    """Make a distribution whose backend is that class, and return the backend's name."""
    name = accelerator.lower()
    plugin = _PLUGIN.format(name=name, module=module, accelerator=accelerator, devices=devices)
    (folder / f"plugin_{name}.py").write_text(plugin)
    info = folder / f"anyzero_{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: anyzero-{name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[anyzero]\n{name} = plugin_{name}\n")
    return name


def run_kit(backend, path=None, env=None, timeout=60, **options):
    """What `run` returns, with the supervisor in a process that already has torch."""
    request = Request(backend=backend, timeout=timeout, **options)
    return run_ranks(1, _supervise, request, path, env=env, timeout=600, process_group=False)[0]


def _supervise(request, path):
    sys.path += [str(path)] if path else []
    with tempfile.TemporaryDirectory() as folder:
        return supervise(request, Path(folder), lambda result: None)
