"""The benchmark of parallelism runs, and notices an engine that trains differently."""

import json

import pytest

from tests.test_examples import run


@pytest.mark.sweep
def test_only_the_engine_with_another_loss_is_named():
    pytest.importorskip("transformers")
    slower = json.dumps({"optimizer": {"type": "AdamW", "params": {"lr": 1e-5}}})
    sizes = "--width=256 --layers=1 --length=8 --steps=1 --warmup=1 --repeats=1".split()
    options = ["tp", *sizes, "--peers", "--configs", "{}", slower]
    complaint = run("benchmarks/parallel.py", *options, check=False).splitlines()[-1]
    assert complaint == f"These did not reach one process's loss: anyzero {slower}."
