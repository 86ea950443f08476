"""`anyzero bench`, and `anyzero plan` on its result."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from anyzero.hal.host import this_host
from anyzero.tools.bench.collectives import Grouping, link_figures
from anyzero.tools.plan.cluster import Cluster, Group
from anyzero.tools.plan.measured import CollectiveTime
from tests.cli.commands import invoke
from tests.support.setups import run_on

QUICK = "--max-size", "1MiB", "--file-size", "2MiB", "--seconds", "0.001"
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}


def _bench(*arguments, ranks_per_host=None):
    if ranks_per_host:
        import torch.distributed as dist

        from anyzero.tools.bench import rank

        host = this_host()._replace(network=str(dist.get_rank() // ranks_per_host))
        rank.this_host = lambda: host
    result = invoke("bench", *QUICK, *arguments)
    return result.exit_code, result.output


def _bench_on_two_hosts(*arguments):
    return _bench(*arguments, ranks_per_host=2)


def test_it_measures_without_harm_and_plan_reads_the_result(folder):
    (disk := folder / "disk").mkdir()
    (disk / "checkpoint").write_text("precious")
    result = folder / "cluster.json"
    (status, output), (_, silent) = run_on("sim", 2, _bench, "--folder", disk, "-o", result)
    assert status == 0 and "reduce-scatter" in output and not silent, output
    assert {path.name: path.read_text() for path in disk.iterdir()} == {"checkpoint": "precious"}
    measured = json.loads(result.read_text())
    assert {name for name, value in measured["figures"].items() if value is None} == {
        "network_bandwidth",
        "network_latency",
    }
    assert len({time["name"] for time in measured["collectives"]}) == 6 and measured["disk"]

    measured["figures"]["link_bandwidth"], measured["device_speeds"]["bf16"] = 12e9, 34e12
    result.write_text(json.dumps(measured))
    Path("config.json").write_text(json.dumps(LLAMA))
    batch = "--global-batch", "2", "--sequence-length", "8", "--tp", "1", "--sp", "1", "--pp", "1"
    plan = invoke("plan", ".", "--cluster", result, *batch, "--link-latency", "7us")
    assert plan.exit_code == 0, plan.output
    for expected in ("Ranks:  2", "8.0 GiB", "34 TFLOPS", "12 GB/s and 7 us"):
        assert expected in plan.output


@pytest.mark.sweep
def test_hosts_of_unequal_sizes(folder):
    results = run_on("gloo", 3, _bench_on_two_hosts, "-o", folder / "cluster.json")
    assert [status for status, _ in results] == [0] * 3, results
    measured = json.loads(Path("cluster.json").read_text())
    groups = {(time["group"], time["ranks"]) for time in measured["collectives"]}
    assert groups == {("host", 2), ("network", 2), ("all", 3)}
    assert measured["figures"]["network_bandwidth"] > 0 and measured["ranks_per_host"] == 2


def test_the_figures_are_those_that_give_the_plan_the_measured_times():
    cluster = Cluster(ranks=32, ranks_per_host=8, link_bandwidth=70e9, network_bandwidth=9e9)
    hosts = Grouping("host", [list(range(8))] * 4), Group(8)
    network = Grouping("network", [list(range(4))] * 8), Group(4, stride=8)
    for grouping, group in (hosts, network):
        times = [
            CollectiveTime(
                name=name,
                group=grouping.kind,
                ranks=group.size,
                nbytes=nbytes,
                seconds=cluster.ring_seconds(group, nbytes),
            )
            for name in ("all-gather", "reduce-scatter")
            for nbytes in (1 << 10, 1 << 28)
        ]
        figures = link_figures(grouping, times)
        assert len(figures) == 2
        assert figures == pytest.approx(
            {name: getattr(cluster, name) for name in figures}, rel=0.03
        )


def _bad_requests(folder):
    return [
        _bench("--folder", folder / "absent", "-o", folder / "new.json"),
        _bench("--folder", folder, "--file-size", "1PiB", "-o", folder / "new.json"),
        _bench("-o", folder / "mine.json"),
    ]


def test_bad_requests_end_every_rank_with_the_cause(folder):
    Path("mine.json").write_text("mine")
    causes = "which is not a folder", "would take over half", "mine.json exists"
    for results in run_on("shm", 2, _bad_requests, folder):
        for (status, output), cause in zip(results, causes, strict=True):
            assert status == 1 and cause in output
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"mine.json": "mine"}


@pytest.mark.sweep
def test_it_starts_its_own_ranks(folder):
    command = sys.executable, "-m", "anyzero", "bench", "-H", "", "--num_gpus", "2", "--folder", "."
    subprocess.run([*command, *QUICK], check=True)
    assert json.loads(Path("anyzero_cluster.json").read_text())["ranks"] == 2
    assert [path.name for path in folder.iterdir()] == ["anyzero_cluster.json"]
