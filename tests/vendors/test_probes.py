"""What the hpu, npu and mps probes say of each way in which their device can be missing."""

import json
import platform
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch

import anyzero
from anyzero.hal.plugins.discovery import find_plugin
from tests.plugins.fakes import Site

TORCH = version("torch").partition("+")[0]
UNSET = dict.fromkeys(("HABANA_VISIBLE_MODULES", "ASCEND_RT_VISIBLE_DEVICES"))
MUST_NOT_LOAD = "raise AssertionError('the probe imported the vendor')"


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def counting(module, devices):
    return f"class {module}:\n    device_count = staticmethod(lambda: {devices})"


def add_bridge(site, source, torch_version=TORCH):
    package = site.folder / "habana_frameworks" / "torch"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(source)
    (package / "required_version.txt").write_text(torch_version)


def add_torch_npu(site, source, release=TORCH):
    site.add_distribution("torch-npu", "torch.backends", "a = torch_npu:load", "torch_npu", source)
    metadata = next(site.folder.glob("torch_npu-*")) / "METADATA"
    metadata.write_text(metadata.read_text().replace("Version: 1.2", f"Version: {release}"))


def probed(name):
    plugin = find_plugin(name)
    return f"{plugin.status}: {plugin.reason}"


@pytest.mark.parametrize(
    ("bridge", "visible", "words"),
    [
        (None, None, "no-device: habana_frameworks is not installed"),
        ((MUST_NOT_LOAD, "2.2.0"), None, "no-device: the Gaudi bridge is built for torch 2.2.0"),
        ((MUST_NOT_LOAD,), "", "no-device: HABANA_VISIBLE_MODULES cannot be ''"),
        ((counting("hpu", 0),), None, "no-device: the Gaudi bridge finds no card"),
        (("raise OSError('no libSynapse.so')",), None, "failed: OSError: no libSynapse.so"),
        ((counting("hpu", 8),), None, "available: it found 8 devices"),
        ((counting("hpu", 8),), "5,4", "available: it found 2 devices"),
    ],
)
def test_hpu(site, bridge, visible, words):
    if bridge:
        add_bridge(site, *bridge)
    assert site.run(probed, "hpu", HABANA_VISIBLE_MODULES=visible).startswith(words)


@pytest.mark.parametrize(
    ("package", "visible", "words"),
    [
        (None, None, "no-device: torch_npu is not installed"),
        ((MUST_NOT_LOAD, "2.1.0"), None, "no-device: torch-npu 2.1.0 does not work with torch"),
        ((counting("npu", 0),), None, "no-device: torch_npu finds no device"),
        ((counting("npu", 0),), "", "no-device: ASCEND_RT_VISIBLE_DEVICES is empty"),
        ((counting("npu", 0),), "1,0", "no-device: ASCEND_RT_VISIBLE_DEVICES must be strictly"),
        ((counting("npu", 0),), "NPU-a1", "no-device: ASCEND_RT_VISIBLE_DEVICES takes only"),
        ((counting("npu", 0),), "9", "no-device: torch_npu finds none of the devices"),
        ((counting("npu", 2),), "0,1", "available: it found 2 devices"),
    ],
)
def test_npu(site, package, visible, words):
    if package:
        add_torch_npu(site, *package)
    assert site.run(probed, "npu", ASCEND_RT_VISIBLE_DEVICES=visible).startswith(words)


def probed_on(system, is_built, is_available):
    platform.system = lambda: system
    torch.backends.mps.is_built = lambda: is_built
    torch.backends.mps.is_available = lambda: is_available
    return probed("mps")


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (("Linux", False, False), "no-device: Metal is part of macOS, and this is Linux"),
        (("Darwin", False, False), "was built without MPS"),
        (("Darwin", True, False), "no-device: torch finds no Metal device"),
        (("Darwin", True, True), "available: it found 1 device"),
    ],
)
def test_mps(site, machine, words):
    assert words in site.run(probed_on, *machine)


def test_asking_for_a_backend_without_its_package_gives_the_cure(site):
    error = site.run(anyzero.get_accelerator, accelerator="npu", **UNSET)
    assert "CANN toolkit" in str(error) and "DS_ACCELERATOR=cpu" in str(error)


@pytest.mark.skipif(sys.platform == "darwin", reason="there the mps probe has to ask torch")
def test_without_their_hardware_the_probes_import_no_torch_and_start_no_process():
    program = (
        "import subprocess, sys; subprocess.call = None\n"
        "from anyzero.plugins.discovery import find_plugin\n"
        "statuses = [find_plugin(name).status for name in ('hpu', 'npu', 'mps')]\n"
        "print(*statuses, 'torch' in sys.modules)"
    )
    found = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert found.split() == ["no-device"] * 3 + ["False"]


def test_the_report_completes_where_torch_npu_makes_importing_torch_raise(site):
    add_torch_npu(site, "import torch\nraise ImportError('libhccl.so: cannot open shared object')")
    command = [sys.executable, "-m", "anyzero", "report", "--json"]
    report = json.loads(subprocess.check_output(command, env=site.environment()))
    assert report["backends"]["npu"]["status"] == "failed"
    assert "libhccl.so" in report["backends"]["npu"]["reason"]
    assert report["backends"]["hpu"]["status"] == "no-device"
