"""The examples, the README and the benchmark run as their instructions say."""

import os
import re
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from tests.support.environments import REPOSITORY, launch_arguments
from tests.support.ranks import LOOPBACK


def run(*arguments, check=True):
    env = os.environ | LOOPBACK | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=REPOSITORY, env=env, capture_output=True, text=True
    )
    assert bool(done.returncode) != check, done.stdout + done.stderr
    return done.stdout if check else done.stderr


def first_and_last_loss(output):
    return map(float, re.search(r"Loss: ([\d.]+) over.*?([\d.]+) over", output, re.S).groups())


def test_the_demos_loss_falls():
    output = run(*launch_arguments(2), "examples/demo.py", "--steps=40")
    first, last = first_and_last_loss(output)
    assert last < first - 1
    for shown in ("tokens/s", "The class ", "Unsharded"):
        assert output.count(shown) == 1


def test_the_readmes_example_runs_under_plain_python(tmp_path):
    code = re.search(r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.S)[1]
    (tmp_path / "train.py").write_text(f"{code}\nprint(engine.global_steps)")
    assert int(run(tmp_path / "train.py")) > 1


def test_the_benchmarks_engines_reach_the_same_loss():
    sizes = "--width=64 --layers=2 --length=8 --steps=1 --repeats=1 --stages=3 --dtype=fp32"
    output = run("benchmarks/compare.py", *sizes.split())
    losses = re.findall(r"\| (anyzero|FSDP2|DDP) .* ([\d.]+) \|$", output, re.M)
    assert [name for name, _ in losses] == ["anyzero", "FSDP2", "DDP"]
    assert [float(loss) for _, loss in losses] == pytest.approx([float(losses[0][1])] * 3, abs=1e-3)
    assert "DeepSpeed is left out" in output


@pytest.mark.hub
def test_fine_tuning_distilgpt2_lowers_its_loss_and_saves_it_whole(tmp_path):
    from transformers import AutoModelForCausalLM

    text = tmp_path / "my notes.txt"
    text.write_text(topics["assignment"], encoding="utf-8-sig", newline="\r\n")
    options = ["--model=distilbert/distilgpt2", f"--text={text}", f"--output={tmp_path}/tuned"]
    first, last = first_and_last_loss(run(*launch_arguments(2), "examples/finetune.py", *options))
    assert last < first - 0.5
    _, problems = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(problems.values())


@pytest.mark.hub
def test_fine_tuning_names_a_text_that_is_missing(tmp_path):
    assert "absent.txt" in run("examples/finetune.py", "--text=absent.txt", check=False)
