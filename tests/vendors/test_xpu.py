"""The xpu backend on a stand-in. The kernels here are the shared source, compiled for the host."""

import subprocess
import sys

import pytest
import torch

from anyzero.errors import ConfigError
from anyzero.plugins import NoDevice
from anyzero_xpu import plugin, visibility
from tests.support.parity import assert_matches_reference
from tests.support.ranks import run_alone
from tests.vendors import cuda_host_build, xpu_stand_in
from tests.vendors.cuda_like import (
    HOST_ONLY,
    RECIPE,
    SHARED_MEMORY,
    declared_in_torch,
    ops_in_use,
    skipped,
    train_twice_noting_warnings,
)
from tests.vendors.stand_in import OnStandIn, departures, simulator

MATCHING_IPEX = ".".join(torch.__version__.split(".")[:2]) + ".10+xpu"
WORKING = f"from {xpu_stand_in.__name__} import register_ipex_operators as register; register()"
FATAL = "import os; os._exit(127)"


@pytest.fixture
def built_by(tmp_path, cache):
    def kernels(version):
        return cuda_host_build.as_installed(cuda_host_build.build(cache), tmp_path / "k", version)

    return kernels


def _departures():
    module = xpu_stand_in.XpuStandIn(simulator())
    return departures(module, torch.xpu), set(vars(module.get_device_properties()))


def test_the_stand_in_has_only_what_torch_has():
    found, properties = run_alone(_departures)
    assert found == []
    assert properties <= declared_in_torch("_XpuDeviceProperties")
    assert "sycl_queue" in declared_in_torch("_XpuStreamBase")


def test_it_conforms_and_trains(tmp_path, built_by):
    backend = OnStandIn(tmp_path, xpu_stand_in.create, without="fp64", env=built_by("2025.3.2"))
    lacking = {"dtypes.fp64", "pinning.registration", "tooling.triton", *HOST_ONLY, *SHARED_MEMORY}
    assert skipped(backend.conform()) == lacking
    backend.assert_trains()


def _default_stream_first_asked_for_on_another(accelerator):
    first = accelerator.current_stream()
    with accelerator.module.stream(accelerator.Stream()):
        return accelerator.default_stream() == first != accelerator.current_stream()


def test_the_default_stream_is_not_just_the_current_one(tmp_path):
    assert OnStandIn(tmp_path, xpu_stand_in.create).run(_default_stream_first_asked_for_on_another)


def _memory_and_dtype(accelerator):
    block = torch.ones(1 << 20, device=accelerator.device())
    missing = accelerator.total_memory() - accelerator.available_memory()
    return missing >= block.nbytes, accelerator.preferred_dtype()


def test_an_integrated_gpu_has_a_memory_figure_and_no_bf16(tmp_path):
    backend = OnStandIn(tmp_path, xpu_stand_in.create, env={"STAND_IN_XPU": "integrated"})
    assert backend.run(_memory_and_dtype) == (True, torch.float32)


def _train_noting_imports(accelerator):
    return *train_twice_noting_warnings(accelerator), "anyzero_xpu._native" in sys.modules


def test_kernels_for_another_runtime_are_never_loaded(tmp_path, built_by):
    backend = OnStandIn(tmp_path, xpu_stand_in.create, env=built_by("2026.0.0"))
    [(runs, [warning], was_loaded)] = backend.run_ranks(1, _train_noting_imports)
    assert "oneAPI 2026.0.0, and torch for 2025.3" in warning and "anyzero build xpu" in warning
    assert not was_loaded
    assert_matches_reference(RECIPE, [runs])


def _ops_and_facts(accelerator):
    return ops_in_use(accelerator), accelerator.facts()


def test_old_torch_runs_on_ipex_and_the_add_on(tmp_path):
    env = xpu_stand_in.install_ipex(tmp_path / "ipex", MATCHING_IPEX, WORKING)
    backend = OnStandIn(tmp_path, xpu_stand_in.create_old, env=env)
    ops, facts = backend.run(_ops_and_facts)
    assert (ops, facts["IPEX"]) == (["IpexAdam", "ReferenceNorm"], MATCHING_IPEX)
    results = backend.conform(ranks=1, only=("ops.adam", "memory.capacity", "graphs"))
    assert skipped(results) == {"graphs.replay"}
    backend.assert_trains()


def test_our_kernels_come_before_ipex(tmp_path, built_by):
    env = xpu_stand_in.install_ipex(tmp_path / "ipex", MATCHING_IPEX, WORKING) | built_by("2024.2")
    backend = OnStandIn(tmp_path, xpu_stand_in.create_old, env=env)
    assert backend.run(ops_in_use) == ["PointerAdam", "PointerNorm"]


@pytest.mark.parametrize(
    ("version", "on_import", "reason"),
    [
        ("2.1.40+xpu", FATAL, "does not match torch"),
        (MATCHING_IPEX.removesuffix("+xpu"), FATAL, "not a +xpu build"),
        (MATCHING_IPEX, "raise OSError('no libmkl')", "no libmkl"),
        (MATCHING_IPEX, "raise SystemExit(127)", "SystemExit(127)"),
    ],
)
def test_an_unfit_ipex_is_left_alone(tmp_path, version, on_import, reason):
    env = xpu_stand_in.install_ipex(tmp_path / "ipex", version, on_import)
    ops, facts = OnStandIn(tmp_path, xpu_stand_in.create_old, env=env).run(_ops_and_facts)
    assert ops == ["ReferenceAdam", "ReferenceNorm"]
    assert reason in facts["IPEX"]


@pytest.mark.parametrize(
    ("release", "mask", "message"),
    [
        (None, "", "was not built for XPU; install its"),
        ("20250302", "", "finds no Intel GPU; install the Level Zero driver"),
        ("20250302", "7", "visible with ZE_AFFINITY_MASK='7'; unset"),
    ],
)
def test_each_absence_has_its_own_cure(monkeypatch, release, mask, message):
    monkeypatch.setattr(torch.version, "xpu", release)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 0)
    monkeypatch.setenv(visibility.MASK, mask)
    with pytest.raises(NoDevice, match=message):
        plugin.count_devices()


_PROBE = """
import sys
from anyzero.plugins.discovery import find_plugin
print(*(find_plugin(name).reason for name in ("cuda", "xpu")), "torch" in sys.modules, sep="\\n")
"""


@pytest.mark.parametrize(
    ("version", "devices"),
    [("'2.13.0+cpu'; xpu = None", 0), ("'2.8.0+xpu'; xpu = '20250101'", 2), ("'2.5.1+xpu'", 2)],
)
def test_probes_import_torch_only_if_it_suits_them_and_never_ipex(tmp_path, version, devices):
    xpu_stand_in.install_ipex(tmp_path, "2.8.10+xpu", FATAL)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"__version__ = {version}")
    (tmp_path / "torch/__init__.py").write_text("class xpu: device_count = lambda: 2")
    output = subprocess.check_output([sys.executable, "-c", _PROBE], cwd=tmp_path, text=True)
    cuda, xpu, has_torch = output.splitlines()
    assert "neither CUDA nor ROCm" in cuda
    assert ("found 2 devices" if devices else "not built for XPU") in xpu
    assert has_torch == str(devices > 0)


def test_the_mask_takes_indices_and_composite_tiles():
    flat, composite = {}, {visibility.HIERARCHY: "COMPOSITE"}
    visibility.restrict(flat, [2, "0", 2])
    visibility.restrict(composite, ["0.1", 1])
    assert (flat[visibility.MASK], composite[visibility.MASK]) == ("2,0", "0.1,1")


@pytest.mark.parametrize(
    ("devices", "message"),
    [([], "cannot hide"), (["GPU-8f"], "takes indices"), ([-1], "takes"), (["0.1"], "COMPOSITE")],
)
def test_the_mask_refuses_the_rest(devices, message):
    with pytest.raises(ConfigError, match=message):
        visibility.restrict({}, devices)
