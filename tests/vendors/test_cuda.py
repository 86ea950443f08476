"""The cuda backend on a stand-in, with its kernels compiled for the host."""

import ctypes
import os
import threading

import pynvml
import pytest
import torch

from anyzero.errors import AcceleratorError, ConfigError
from anyzero.plugins import NoDevice
from anyzero_cuda import plugin, visibility
from anyzero_cuda.accelerator import CudaAccelerator
from tests.support.parity import assert_matches_reference
from tests.support.ranks import run_alone
from tests.vendors import cuda_host_build, cuda_kernel_checks, cuda_stand_in
from tests.vendors.cuda_like import (
    BEYOND_ADAM,
    HOST_ONLY,
    RECIPE,
    SHARED_MEMORY,
    declared_in_torch,
    ops_in_use,
    skipped,
    train_twice_noting_warnings,
)
from tests.vendors.forwarding import numbered_handle
from tests.vendors.stand_in import OnStandIn, departures, simulator

ROCM = {"STAND_IN_BUILD": "hip"}


@pytest.fixture
def bare(tmp_path):
    return OnStandIn(tmp_path, cuda_stand_in.create)


@pytest.fixture
def built(tmp_path, cache):
    env = cuda_host_build.as_installed(cuda_host_build.build(cache), tmp_path / "kernels", "13.0")
    return OnStandIn(tmp_path, cuda_stand_in.create, env=env)


def _departures():
    module = cuda_stand_in.CudaStandIn(simulator())
    return departures(module, torch.cuda), set(vars(module.get_device_properties()))


def test_the_stand_ins_have_only_what_the_vendor_has():
    found, properties = run_alone(_departures)
    assert found == []
    assert properties <= declared_in_torch("_CudaDeviceProperties")
    assert "cuda_stream" in declared_in_torch("_CudaStreamBase")
    assert departures(cuda_stand_in.NvmlStandIn(), pynvml) == []


def test_it_conforms(built):
    lacking = {"pinning.registration", "tooling.triton", *HOST_ONLY, *SHARED_MEMORY}
    assert skipped(built.conform()) == lacking


def test_it_trains_on_its_kernels(built):
    assert built.run(ops_in_use) == ["PointerAdam", "PointerNorm"]
    built.assert_trains()


@pytest.mark.parametrize("check", cuda_kernel_checks.CHECKS)
def test_the_kernels_tile_correctly(built, check):
    built.run(check)


def _streams_launched_on(accelerator):
    norm = cuda_kernel_checks.native(accelerator, "NormBuilder")
    last = cuda_host_build.runtime_variable(ctypes.c_size_t, "last_stream")
    pairs = []
    for index, stream in ((0, None), (0, accelerator.Stream()), (2, None)):
        with accelerator.stream(stream):
            values, totals = (torch.ones(n, device=accelerator.device(index)) for n in (9, 2))
            norm(values, totals)
            pairs.append((last.value, numbered_handle(accelerator.current_stream(index))))
    return pairs


def test_kernels_go_to_the_current_stream_of_the_tensors_device(built):
    used, current = zip(*built.run(_streams_launched_on), strict=True)
    assert used == current
    assert len(set(used)) == 3


def _train_on_another_architecture(accelerator):
    cuda_host_build.runtime_variable(ctypes.c_bool, "is_other_architecture").value = True
    return train_twice_noting_warnings(accelerator)


def test_kernels_for_another_architecture_give_way_to_the_reference(built):
    [(runs, [warning])] = built.run_ranks(1, _train_on_another_architecture)
    assert "cudaErrorNoKernelImageForDevice" in warning and "anyzero build cuda" in warning
    assert_matches_reference(RECIPE, [runs])


def _ask_for_binding_and_train(accelerator):
    os.environ["ANYZERO_CUDA_BIND_CPUS"] = "1"  # only now, so that its one warning is noted
    return train_twice_noting_warnings(accelerator)


def test_it_trains_with_neither_kernels_nor_nvml(bare):
    env = {"STAND_IN_NVML": "no driver"}
    [(runs, warnings)] = bare.run_ranks(1, _ask_for_binding_and_train, env=env)
    [of_kernels] = [warning for warning in warnings if "BIND_CPUS has no effect" not in warning]
    assert "were not compiled" in of_kernels and "anyzero build cuda" in of_kernels
    assert len(warnings) == 2
    assert_matches_reference(RECIPE, [runs])


def test_rocm_uses_torchs_operators(tmp_path):
    rocm = OnStandIn(tmp_path, cuda_stand_in.create, env=ROCM)
    assert rocm.run(ops_in_use) == ["TorchFusedAdam", "TorchNorm"]
    assert rocm.run(_facts) == {"ROCm": "7.1", "RCCL": "2.28.9", "architecture": "gfx942"}
    results = rocm.conform(ranks=1, only=("ops", "devices.visibility"))
    assert skipped(results) == {"ops.sources", *HOST_ONLY, *BEYOND_ADAM}
    assert results["ops.lion.fp32"].detail.endswith("no kernel for it on ROCm")
    rocm.assert_trains(ranks=1)


def _facts(accelerator):
    return accelerator.facts()


def test_nvml_is_asked_by_uuid(bare):
    facts = bare.run(_facts)
    assert facts["driver"] == "580.1, for CUDA up to 12.8"
    near = [facts[f"CPUs near GPU {index}"].split(", ")[0] for index in range(4)]
    assert near == ["0-2,5", "0-2,5", "63", "0"]
    assert facts["links of GPU 1"] == "to 0 by NVLink"
    assert (
        facts["links of GPU 3"] == "to 0-1 by one PCIe switch; to 2 by the link between NUMA nodes"
    )


def _free_memory(accelerator):
    return [accelerator.available_memory(i) for i in range(4)], accelerator.module._contexts


def test_other_gpus_memory_is_read_without_a_context_where_there_is_nvml(bare):
    free, contexts = bare.run(_free_memory)
    assert (free[1:], contexts) == ([200, 400, 50], {0})
    free, contexts = bare.run(_free_memory, env={"STAND_IN_NVML": "no driver"})
    assert min(free) > 2**30 and contexts == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("absence", "reason"), [("no driver", "Library Not Found"), ("no package", "nvidia-ml-py")]
)
def test_without_nvml_the_facts_say_what_is_unknown(bare, absence, reason):
    facts = bare.run(_facts, env={"STAND_IN_NVML": absence})
    assert (facts["NCCL"], facts["architecture"]) == ("2.28.9", "sm_90")
    for key in ("driver", "CPUs near GPU 0", "links of GPU 1"):
        assert facts[key].startswith("unknown") and reason in facts[key]


def _cpus_of_another_thread_after_selecting(accelerator, indices):
    done = threading.Event()
    other = threading.Thread(target=done.wait)
    other.start()
    found = []
    for index in indices:
        accelerator.set_device(index)
        found.append(os.sched_getaffinity(other.native_id))
    done.set()
    return found


def test_a_rank_is_bound_only_on_request_and_within_its_allowance(bare):
    allowed = os.sched_getaffinity(0)
    assert bare.run(_cpus_of_another_thread_after_selecting, [3]) == [allowed]
    env = {"ANYZERO_CUDA_BIND_CPUS": "1"}
    found = bare.run(_cpus_of_another_thread_after_selecting, [3, 0, 2], env=env)
    assert found == [allowed & near or allowed for near in ({0}, {0, 1, 2, 5}, {63})]


def _small_members(accelerator):
    accelerator.range_push("outer")
    accelerator.range_push("inner")
    accelerator.range_pop()
    assert accelerator.module.nvtx._open == ["outer"]
    assert accelerator.preferred_dtype() == torch.float32
    assert not accelerator.register_host_memory(4096, 4096)
    with pytest.raises(AcceleratorError, match="713"):
        accelerator.unregister_host_memory(4096)


def test_ranges_emulated_bf16_and_error_codes(bare):
    bare.run(_small_members, env={"STAND_IN_MAJOR": "7"})


@pytest.fixture
def torch_for(monkeypatch):
    def pretend(stack, devices=0):
        for name in ("cuda", "hip"):
            monkeypatch.setattr(torch.version, name, "7.1" if name == stack else None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: devices)

    for variable in (visibility.CUDA, visibility.HIP, visibility.ROCR):
        monkeypatch.delenv(variable, raising=False)
    return pretend


@pytest.mark.parametrize(
    ("stack", "variable", "message"),
    [
        (None, None, "built for neither CUDA nor ROCm; install"),
        ("cuda", None, "finds no GPU; check that nvidia-smi"),
        ("cuda", visibility.HIP, "finds no GPU"),
        ("hip", None, "finds no GPU; check that amd-smi"),
        ("cuda", visibility.CUDA, "visible with CUDA_VISIBLE_DEVICES=''; unset"),
        ("hip", visibility.HIP, "visible with HIP_VISIBLE_DEVICES=''; unset"),
    ],
)
def test_each_absence_has_its_own_cure(torch_for, monkeypatch, stack, variable, message):
    torch_for(stack)
    if variable:
        monkeypatch.setenv(variable, "")
    with pytest.raises(NoDevice, match=message):
        plugin.count_devices()


def test_the_probe_counts_what_torch_counts(torch_for):
    torch_for("hip", devices=3)
    assert plugin.count_devices() == 3


@pytest.mark.parametrize(
    ("stack", "before", "devices", "seen"),
    [
        ("cuda", {}, [3, "1"], [3, 1]),
        ("cuda", {}, [], []),
        ("cuda", {}, ["GPU-8f", "GPU-1a"], ["GPU-8f", "GPU-1a"]),
        ("cuda", {}, ["MIG-77"], ["MIG-77"]),
        ("hip", {visibility.CUDA: "5"}, [2, 0], [2, 0]),
        ("hip", {visibility.ROCR: "4,5,6"}, [2], [2]),
        ("hip", {visibility.ROCR: "4"}, [], []),
        ("hip", {visibility.HIP: "1,2,3"}, ["GPU-8f", "GPU-1a"], [0, 1]),
    ],
)
def test_torch_reads_back_the_visible_devices(torch_for, monkeypatch, stack, before, devices, seen):
    torch_for(stack)
    environment = dict(before)
    CudaAccelerator().set_visible_devices_envs(environment, devices)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert torch.cuda._parse_visible_devices() == seen


@pytest.mark.parametrize(
    ("stack", "devices", "message"),
    [
        ("cuda", [1, "01"], "repeat one"),
        ("cuda", [0, "GPU-8f"], "all indices"),
        ("cuda", [-1], "all indices"),
        ("cuda", ["GPU-8f", "MIG-77"], "all indices"),
        ("hip", ["MIG-77"], "all indices"),
        ("hip", [0, 2], "leaves only 2"),
    ],
)
def test_lists_that_would_lose_devices_are_refused(torch_for, stack, devices, message):
    torch_for(stack)
    with pytest.raises(ConfigError, match=message):
        CudaAccelerator().set_visible_devices_envs({visibility.ROCR: "4,5"}, devices)
