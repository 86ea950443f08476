"""Plugins for tests, installed as real distributions into a folder."""

import os
import sys
import textwrap
from pathlib import Path

import torch

import anyzero
from anyzero.errors import AnyzeroError
from tests.support.ranks import run_alone

_PLUGIN = """
import os, signal, sys, time
from anyzero.plugins import Backend, NoDevice, hookimpl

{on_import}

def probe():
    {probe}

def create():
    from anyzero.accelerator import Accelerator
    from anyzero_cpu.device_module import HostModule

    class Fake(Accelerator):
        plugin = __name__

        def is_synchronized_device(self):
            return True

        def has_pinned_memory(self):
            return False

{members}

    return Fake("cpu", HostModule())

@hookimpl
def anyzero_backend():
    return Backend(
        name={name!r}, hal_version={hal_version!r}, priority={priority!r},
        count_devices=probe, create_accelerator=create,
    )
"""

BROKEN = {
    "raises": ({"on_import": "raise OSError('libacme.so is missing')"}, "libacme.so is missing"),
    "sys_exit": ({"on_import": "sys.exit('wrong torch')"}, "SystemExit: wrong torch"),
    "os_exit": ({"on_import": "print('goodbye'); os._exit(0)"}, "status 0, after writing: goodbye"),
    "segfault": ({"on_import": "os.kill(os.getpid(), signal.SIGSEGV)"}, "signal 11"),
    "bad_probe": ({"probe": "raise RuntimeError('driver too old')"}, "driver too old"),
    "bad_count": ({"probe": "return None"}, "'NoneType' object cannot be interpreted"),
    "bad_priority": ({"priority": "high"}, "its priority is 'high'"),
    "future": ({"hal_version": 2}, "targets HAL version 2, and this is 1"),
    "impostor": ({"backend_name": "cpu"}, "use the same name, 'cpu'"),
}
"""Each way to fail: the arguments for `Site.add_plugin`, and what the explanation must hold."""


class Site:
    """A folder of distributions that only the processes started through it can see."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def add_distribution(self, name, group, entry_point, module, source):
        (self.folder / f"{module}.py").write_text(source)
        info = self.folder / f"{name.replace('-', '_')}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{entry_point}\n")

    def add_plugin(
        self,
        name,
        *,
        distribution=None,
        backend_name=None,
        priority=10,
        hal_version=1,
        on_import="",
        probe="return 1",
        members="",
    ):
        distribution = distribution or f"anyzero-{name}"
        module = distribution.replace("-", "_")
        source = _PLUGIN.format(
            name=backend_name or name,
            priority=priority,
            hal_version=hal_version,
            on_import=on_import,
            probe=probe,
            members=textwrap.indent(textwrap.dedent(members), " " * 8),
        )
        self.add_distribution(distribution, "anyzero", f"{name} = {module}", module, source)

    def run(self, function, *args, accelerator=None, **env):
        """What `function` returns in a new process, or the anyzero error that it raises."""
        env = {"DS_ACCELERATOR": accelerator, **env}
        return run_alone(call_within, self.folder, function, *args, env=env)

    def environment(self, **env):
        inherited = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
        return inherited | {"PYTHONPATH": str(self.folder)} | env


def call_within(folder, function, *args):
    sys.path.insert(0, str(folder))
    try:
        return function(*args)
    except AnyzeroError as error:
        return error


def selected_plugin():
    return getattr(anyzero.get_accelerator(), "plugin", "the real cpu")


def train_a_step():
    """The plugin that trained, once a step has lowered the loss."""
    model, batch = torch.nn.Linear(5, 3), torch.ones(2, 5)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
        "zero_optimization": {"stage": 3},
    }
    engine = anyzero.initialize(model=model, config=config)[0]
    before = engine(batch).sum()
    engine.backward(before)
    engine.step()
    assert engine(batch).sum() < before
    return selected_plugin()
