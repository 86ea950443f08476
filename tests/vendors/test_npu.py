"""The Ascend backend, on a stand-in."""

import ast
import inspect
import re
import subprocess
import sys
import zipfile

import pytest

from anyzero.errors import ConfigError
from tests.vendors import npu_stand_in, published
from tests.vendors.cuda_like import BEYOND_ADAM, HOST_ONLY, SHARED_MEMORY
from tests.vendors.npu_stand_in import create, create_old
from tests.vendors.stand_in import RECIPES, OnStandIn, public_names


@pytest.fixture
def ascend(tmp_path):
    return OnStandIn(tmp_path, create, without="fp64")


def test_it_conforms(ascend):
    results = ascend.conform()
    assert results["collectives.setup"].detail == "TorchCollectives over hccl"
    skipped = {result.name for result in results if result.skipped}
    lacking = {"dtypes.fp64", "ops.sources", "tooling.triton"}
    assert skipped == lacking | HOST_ONLY | BEYOND_ADAM | SHARED_MEMORY


def test_stage_3_matches_the_reference(ascend):
    ascend.assert_trains()


def traits(accelerator):
    return {
        "dtypes": [str(dtype) for dtype in accelerator.supported_dtypes()],
        "graphs": accelerator.is_graph_capture_supported(),
        "registers": accelerator.register_host_memory(4096, 4096),
        "CANN": accelerator.facts()["CANN"],
    }


def test_an_old_release_on_an_old_chip_claims_less_and_still_trains(tmp_path):
    old = OnStandIn(tmp_path, create_old, without="fp64,bf16,graphs")
    assert old.run(traits) == {
        "dtypes": ["torch.float32"],
        "graphs": False,
        "registers": False,
        "CANN": "unknown, because this torch_npu cannot ask",
    }
    old.assert_trains(ranks=1, recipes=RECIPES[:1])


def use_the_vendors_calls(accelerator):
    for name in ("outer", "inner"):
        accelerator.range_push(name)
    for _ in range(3):
        accelerator.range_pop()
    assert accelerator.module.mstx._ended == ["inner", "outer"]
    assert not accelerator.register_host_memory(4096 + 8, 4096)
    accelerator.unregister_host_memory(4096 + 8)
    return accelerator.facts()


def test_ranges_nest_and_refusals_and_versions_are_passed_on(ascend):
    assert ascend.run(use_the_vendors_calls) == {
        "torch-npu": "2.13.0",
        "CANN": "8.5.0",
        "driver": "unknown: CANN does not say",
        "overflow": "gives infinity",
    }


def write_visible_devices(accelerator):
    for ids, cure in (([1, 0], "Give 0,1 in"), ([2, 2], "Give 2 in"), (["NPU-a1"], "only numbers")):
        with pytest.raises(ConfigError, match=cure):
            accelerator.set_visible_devices_envs({}, ids)
    written = [{}, {}]
    accelerator.set_visible_devices_envs(written[0], [2, "10"])
    accelerator.set_visible_devices_envs(written[1], [])
    return [env["ASCEND_RT_VISIBLE_DEVICES"] for env in written]


def test_visible_devices_must_be_strictly_ascending(ascend):
    assert ascend.run(write_visible_devices) == ["2,10", ""]


def departures_from_the_wheel(accelerator, path):
    with zipfile.ZipFile(path) as wheel:
        files = "__init__ utils memory random streams graphs mstx".split()
        source = {file: wheel.read(f"torch_npu/npu/{file}.py").decode() for file in files}
    npu, everything = accelerator.module, published.definitions(*source.values())
    found = published.departures_from(everything, npu, ["mstx", "utils"])
    found += published.departures_from(published.definitions(source["utils"]), npu.utils)
    found += published.departures_from(published.members_of(everything["mstx"]), npu.mstx)
    exported = ast.literal_eval(re.search(r"__all__ = (\[.*?\])", source["__init__"], re.S)[1])
    reachable = {*exported, *published.definitions(source["__init__"]), "utils"}
    found += [f"{name} is not exported" for name in public_names(npu) if name not in reachable]
    return found + [name for name in public_names(npu.npurt()) if name not in source["__init__"]]


@pytest.mark.hub
def test_the_stand_in_has_only_what_the_wheel_has(ascend, tmp_path):
    # Only downloaded: installed without CANN, it would make `import torch` raise.
    download = "-m pip download --quiet --no-deps --only-binary :all: torch-npu==2.13.0 --dest"
    subprocess.run([sys.executable, *download.split(), tmp_path], check=True)
    (path,) = tmp_path.glob("*.whl")
    assert ascend.run(departures_from_the_wheel, path) == []
    with zipfile.ZipFile(path) as wheel:
        schemas = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    arguments = re.search(r"func: npu_apply_adam_w\((.*?)\) ->", schemas)[1].split(", ")
    ours = list(inspect.signature(npu_stand_in.npu_apply_adam_w).parameters)
    assert ours == [*(argument.split()[1] for argument in arguments), "out"]
