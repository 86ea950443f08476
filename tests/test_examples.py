"""The examples, the README and the benchmark run as their instructions say."""

import json
import os
import re
import shlex
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from tests.support.environments import REPOSITORY, launch_arguments
from tests.support.markdown import code_blocks
from tests.support.ranks import LOOPBACK

README = REPOSITORY / "README.md"
TORCHRUN = "torchrun --nproc-per-node 2"
SCRIPT_COMMANDS = [
    "python train.py",
    f"{TORCHRUN} train.py",
    f"anyzero as-deepspeed {TORCHRUN} deepspeed_job.py",
]
REPORT = "anyzero report"
FINE_TUNING = f"{TORCHRUN} examples/finetune.py --model distilbert/distilgpt2 --text FILE"
RUN_BY_MAKE = ['pip install "./core[cpu]"', "make demo", "make test"]
"""`make test-install` runs the first, and a test below runs the demo's script."""


def as_arguments(command):
    """What follows `python` to run it with this interpreter, and on a free loopback port."""
    command = command.replace(TORCHRUN, shlex.join([sys.executable, *launch_arguments(2)]))
    program, *arguments = shlex.split(command)
    return ["-m", program, *arguments] if program == "anyzero" else arguments


def run(*arguments, check=True, cwd=REPOSITORY):
    env = os.environ | LOOPBACK | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=env, capture_output=True, text=True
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


@pytest.mark.parametrize("command", SCRIPT_COMMANDS)
def test_the_readmes_script_learns(command, tmp_path):
    (script,) = code_blocks(README, "python")
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "deepspeed_job.py").write_text(script.replace("anyzero", "deepspeed"))
    output = run(*as_arguments(command), cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss (.*)$", output, re.M)]
    assert len(losses) == 5
    assert losses[-1] < 0.8 * losses[0]


def test_the_readmes_report_runs():
    assert "cpu" in run(*as_arguments(REPORT))


def test_no_command_in_the_readme_is_left_out():
    lines = "".join(code_blocks(README, "sh")).splitlines()
    shown = {line.partition("#")[0].strip() for line in lines}
    assert shown == {*SCRIPT_COMMANDS, REPORT, FINE_TUNING, *RUN_BY_MAKE}


def test_the_benchmarks_engines_reach_the_same_loss(tmp_path):
    sizes = "--width=64 --layers=2 --length=8 --steps=1 --repeats=1 --stages 0 3 --dtype=fp32"
    chart, timeline = tmp_path / "chart.svg", tmp_path / "timeline.json"
    output = run("benchmarks/compare.py", *sizes.split(), "--chart", chart, "--timeline", timeline)
    losses = re.findall(r"\| (anyzero|FSDP2|DDP) .* ([\d.]+) \|$", output, re.M)
    assert [name for name, _ in losses] == ["anyzero", "DDP", "anyzero", "FSDP2", "anyzero"]
    assert [float(loss) for _, loss in losses] == pytest.approx([float(losses[0][1])] * 5, abs=1e-3)
    assert "DeepSpeed is left out" in output
    assert "FSDP2, stage 3" in chart.read_text()
    categories = {event.get("cat") for event in json.loads(timeline.read_text())["traceEvents"]}
    assert categories >= {"compute", "gather", "reduce", "optimizer", "python"}


def save_a_tiny_writer_and_judge(folder):
    """The writer picks words at random, and the judge has learnt to like the word "good"."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import (
        GPT2Config,
        GPT2ForSequenceClassification,
        GPT2LMHeadModel,
        PreTrainedTokenizerFast,
    )

    vocabulary = {word: i for i, word in enumerate("<end> <other> good bad dull long".split())}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<other>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )
    special = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    config = GPT2Config(vocab_size=6, n_embd=32, n_layer=1, n_head=2, **special)
    torch.manual_seed(0)
    writer, judge = GPT2LMHeadModel(config), GPT2ForSequenceClassification(config)
    optimizer = torch.optim.Adam(judge.parameters(), lr=0.01)
    for _ in range(30):
        texts = torch.randint(1, 6, (32, 12))
        judge(texts, labels=(texts[:, -1] == vocabulary["good"]).long()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for name, model in {"writer": writer, "judge": judge}.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def test_grpo_raises_the_reward_and_saves_the_model_whole(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    save_a_tiny_writer_and_judge(tmp_path)
    folders = [
        f"--model={tmp_path}/writer",
        f"--judge={tmp_path}/judge",
        f"--output={tmp_path}/out",
    ]
    sizes = "--lr=3e-3 --length=3 --group=16 --steps=40".split()
    output = run(*launch_arguments(2), "examples/grpo.py", *folders, *sizes)
    first, last = map(float, re.search(r"Reward: ([\d.]+).*?([\d.]+) over", output, re.S).groups())
    assert last > max(first + 0.3, 0.8)
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert tuned(torch.ones(1, 6, dtype=torch.long)).logits[0, -1].argmax() == 2  # "good"


@pytest.mark.hub
def test_fine_tuning_distilgpt2_lowers_its_loss_and_saves_it_whole(tmp_path):
    from transformers import AutoModelForCausalLM

    text = tmp_path / "my notes.txt"
    text.write_text(topics["assignment"], encoding="utf-8-sig", newline="\r\n")
    arguments = as_arguments(FINE_TUNING.replace("FILE", shlex.quote(str(text))))
    first, last = first_and_last_loss(run(*arguments, f"--output={tmp_path}/tuned"))
    assert last < first - 0.5
    _, problems = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned", output_loading_info=True)
    assert not any(problems.values())


@pytest.mark.hub
def test_fine_tuning_names_a_text_that_is_missing(tmp_path):
    assert "absent.txt" in run("examples/finetune.py", "--text=absent.txt", check=False)
