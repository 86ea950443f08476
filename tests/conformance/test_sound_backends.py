"""The kit passes on the CPU and the simulated device, and skips only what a device lacks."""

import pytest

from anyzero.tools.conformance.checks import CHECKS
from tests.conformance.harness import install, run_kit

ONE_DEVICE = """
from anyzero_sim.accelerator import SimAccelerator

class Single(SimAccelerator):
    def device_count(self):
        return 1
"""

EVERY_CHECK = {"backend.load", *(name for name in CHECKS if not name.startswith("bench."))}


def skipped(results):
    assert results.passed, str(results)
    assert {result.name for result in results} == EVERY_CHECK
    assert all(result.detail for result in results if result.skipped)
    return {result.name for result in results if result.skipped}


def test_cpu():
    results = run_kit("cpu")
    assert results.ranks == 3
    assert skipped(results) == {
        "collectives.side_stream",
        "devices.visibility",
        "graphs.replay",
        "pinning.registration",
        "pinning.transfers",
        "streams.event_waits",
        "streams.record_stream",
        "streams.stream_waits",
        "tooling.triton",
    }


def test_sim():
    lacking = skipped(run_kit("sim"))
    assert not {name.partition(".")[0] for name in lacking} & {
        "collectives",
        "dtypes",
        "graphs",
        "streams",
        "training",
    }


def test_sim_with_every_capability_removed():
    results = run_kit("sim", env={"ANYZERO_SIM_WITHOUT": "all"}, ranks=3)
    assert skipped(results) >= {"dtypes.fp64", "pinning.transfers", "streams.stream_waits"}
    assert results["training.stage3.bf16"].detail == "the device has no bf16"
    assert not results["training.stage3.bf16"].passed
    assert results["training.stage3.fp32"].passed
    assert "HostStagedCollectives" in results["collectives.setup"].detail


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_collectives_on_one_rank(backend):
    results = run_kit(backend, ranks=1, only=("collectives", "training.stage3.fp32"))
    assert results.passed, str(results)
    assert results["collectives.point_to_point"].skipped
    assert results["collectives.subgroups"].passed


def test_ranks_that_were_told_to_share_a_device(tmp_path):
    (tmp_path / "single.py").write_text(ONE_DEVICE)
    name = install(tmp_path, "Single", module="single")
    results = run_kit(
        name, tmp_path, {"ANYZERO_SHARE_DEVICES": "1"}, ranks=2, only=("devices", "all_gather")
    )
    assert results.passed, str(results)
    assert results.ranks == 2 and results["collectives.all_gather"].passed


def test_bench_times_each_op_and_each_collective():
    results = run_kit("cpu", ranks=2, only=("bench",))
    assert results.passed, str(results)
    baselines = {result.name: result.timing.baseline for result in results if result.timing}
    collectives = ("all_gather", "reduce_scatter", "all_reduce", "broadcast", "all_to_all", "send")
    assert baselines == {
        **{
            f"bench.{name}": "the reference"
            for name in ("adam", "lion", "adagrad", "sgd", "norm", "codec")
        },
        **{f"bench.{name}": "a plain copy" for name in collectives},
    }
    timing = results.to_dict()["checks"][-1]["timing"]
    assert timing["seconds"] > 0 and timing["baseline_seconds"] > 0
