"""The pipeline's benchmarks run, at sizes too small to say anything of speed."""

import json
import re
from collections import Counter

import pytest

from tests.support.environments import launch_arguments
from tests.test_examples import run

SIZES = "--width=128 --layers=4 --batch=4 --length=8 --steps=1 --warmup=1".split()


@pytest.mark.sweep
def test_the_timeline_has_each_ranks_actions_and_bubbles(tmp_path):
    options = [*SIZES, "--schedules", "1f1b", "zero_bubble", "--timeline", tmp_path / "trace.json"]
    output = run(*launch_arguments(2), "benchmarks/bubbles.py", *options)
    assert re.findall(r"^\| (\w+) +\| +\d", output, re.M) == ["1f1b", "zero_bubble"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for rank in range(2):
        names = Counter(event["name"] for event in events if event["pid"] == rank + 1)
        assert names[f"F3, stage {rank}, 1f1b"] == names[f"W3, stage {rank}, zero_bubble"] == 1
        assert names["bubble"] >= 8


@pytest.mark.hosts
def test_between_hosts_a_pipeline_sends_less_than_stage_3_for_the_same_loss():
    output = run("benchmarks/pipeline_link.py", *SIZES, "--schedules", "1f1b")
    sent = dict(re.findall(r"^\| (\w.*?) +\| +([\d.]+) \|", output, re.M))
    assert 0 < 10 * float(sent["pipeline, 1f1b"]) < float(sent["stage 3"])
