"""Unmodified TRL on two ranks: each trainer at stages 2 and 3, against itself under DDP.

`make test-long` runs the `SAMPLE`, and `make test-trl` runs all.
"""

import json
import os
import subprocess
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.clients.forking import VARIABLES, forking
from tests.clients.support import RANKS, assert_same_weights
from tests.clients.trl_recipes import (
    EXACT,
    IN_BF16,
    MAIN,
    OPTIONS,
    RECIPES,
    SAVE_EVERY,
    STEPS,
    VARIANTS,
)
from tests.support.ports import free_port
from tests.support.ranks import LOOPBACK, TRANSPORTS

SAMPLE = {
    *("sft-3-shm", "sft-qlora-3-gloo", "sft-8bit-adam-exact-2-shm", "dpo-3-gloo", "dpo-lora-2-shm"),
    *("grpo-3-shm", "grpo-lora-3-gloo", "rloo-2-gloo", "kto-lora-3-shm", "reward-3-shm"),
}
TOLERANCE = 2e-5
TIMINGS = ("runtime", "per_second", "time", "flos")


def cases(names, *layouts):
    for name in names:
        for stage, transport in layouts:
            label = f"{name}-{stage}-{transport}"
            mark = pytest.mark.clients if label in SAMPLE else pytest.mark.sweep
            yield pytest.param(name, stage, transport, id=label, marks=mark)


@dataclass(frozen=True)
class Run:
    folder: Path
    ranks: list
    """What the job's `train` returned on each."""
    inputs: Path

    def weights(self, name="trained"):
        """As `save_model` wrote them: the whole model's, or the adapter's."""
        (file,) = (self.folder / name).glob("*.safetensors")
        weights, config = load_file(file), file.with_name("config.json")
        is_tied = config.exists() and json.loads(config.read_text())["tie_word_embeddings"]
        if is_tied and "lm_head.weight" in weights:  # below stage 3, as with DeepSpeed
            assert torch.equal(weights.pop("lm_head.weight"), weights["model.embed_tokens.weight"])
        return weights

    def metrics(self):
        return {
            f"{key} at step {entry['step']}": value
            for entry in self.ranks[0]["log"]
            for key, value in entry.items()
            if not key.endswith(TIMINGS)
        }


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Trains a recipe, or gives the run that already has. With no stage, it is under DDP."""
    inputs = tmp_path_factory.mktemp("inputs")

    @cache
    def train(name, stage=None, transport="shm", killed=False):
        folder = tmp_path_factory.mktemp(name)
        call = RANKS, "train", inputs, folder, RECIPES[name], stage
        env = TRANSPORTS[transport] | {"LOCAL_WORLD_SIZE": str(RANKS)}
        if killed:
            assert run(*call, "kill", env=env, may_die=range(RANKS)) == [None] * RANKS
            assert [x.name for x in folder.glob("checkpoint-*")] == [f"checkpoint-{SAVE_EVERY}"]
        return Run(folder, run(*call, "resume" if killed else None, env=env), inputs)

    with forking("tests.clients.trl_job", preload=["bitsandbytes"]) as run:
        run(1, "write_inputs", inputs, process_group=False)
        yield train


@pytest.mark.parametrize(
    ("name", "stage", "transport"),
    [
        *cases(MAIN, (2, "shm"), (2, "gloo"), (3, "shm"), (3, "gloo")),
        *cases(VARIANTS, (2, "shm"), (3, "shm"), (3, "gloo")),
    ],
)
def test_it_trains_as_under_ddp(train, name, stage, transport):
    found, expected = train(name, stage, transport), train(name)
    untrained = expected.weights("untrained")
    for key, weight in expected.weights().items():
        assert (weight - untrained[key]).abs().max() > 25 * TOLERANCE, f"{key} has not moved"
    assert {f"grad_norm at step {STEPS}", f"eval_loss at step {STEPS}"} <= set(expected.metrics())

    for ours, theirs in zip(found.ranks, expected.ranks, strict=True):
        assert ours["completions"] == theirs["completions"]
    assert found.metrics() == pytest.approx(expected.metrics(), rel=1e-3, abs=1e-5)
    if "8bit" in name:
        assert_same_but_for_flipped_codes(found.weights(), expected.weights())
    else:
        assert_same_weights(found.weights(), expected.weights(), TOLERANCE)
    assert not found.ranks[0]["warnings"]


def assert_same_but_for_flipped_codes(found, expected):
    """A gradient's last bit can tip a moment into the next 8-bit code. See the next test."""
    assert_same_weights(found, expected, 0.1 * OPTIONS["learning_rate"])
    errors = torch.cat([(found[key] - weight).abs().flatten() for key, weight in expected.items()])
    assert (errors > TOLERANCE).float().mean() < 1e-4


@pytest.mark.parametrize(("name", "stage", "transport"), [*cases(EXACT, (2, "shm"), (3, "gloo"))])
def test_from_the_same_gradients_8_bit_adam_gives_the_same_bits(train, name, stage, transport):
    assert_same_weights(train(name, stage, transport).weights(), train(name).weights(), tolerance=0)


@pytest.mark.parametrize(("name", "stage", "transport"), [*cases(MAIN, (2, "shm"), (3, "shm"))])
def test_after_a_kill_it_resumes_to_the_same_bits(train, name, stage, transport):
    resumed, unbroken = train(name, stage, transport, killed=True), train(name, stage, transport)
    assert resumed.ranks[0]["steps"] == STEPS - SAVE_EVERY
    assert not resumed.ranks[0]["warnings"]
    assert_same_weights(resumed.weights(), unbroken.weights(), tolerance=0)


def assert_moved_alike(found, expected, untrained):
    ours, theirs = (
        torch.cat([(weights[key].float() - start).flatten() for key, start in untrained.items()])
        for weights in (found, expected)
    )
    assert (ours - theirs).norm() < 0.2 * theirs.norm()


@pytest.mark.parametrize(("name", "stage", "transport"), [*cases(IN_BF16, (3, "shm"))])
def test_in_bf16_it_moves_the_weights_alike(train, name, stage, transport):
    # Under DDP's other rounding, GRPO would sample other tokens.
    expected = train(name, 2 if RECIPES[name].trainer == "GRPO" else None)
    found = train(name, stage, transport)
    assert_moved_alike(found.weights(), expected.weights(), train(name).weights("untrained"))
    assert not found.ranks[0]["warnings"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["dpo-precomputed", "dpo-lora-precomputed"])
def test_the_reference_log_probs_are_cached_under_a_hash_of_the_whole_weights(train, name):
    """Or a later run would take them for those of any other model of that architecture."""
    found, expected = (run.ranks[0]["model_hash"] for run in (train(name, 3, "shm"), train(name)))
    assert found and found == expected


@pytest.mark.sweep
def test_trls_own_command_trains_with_its_own_zero3_config(train, tmp_path):
    expected = train("sft")
    port = free_port()
    options = OPTIONS | {
        "accelerate_config": "zero3",
        "num_processes": RANKS,
        "main_process_port": port,
        "model_name_or_path": expected.inputs / "untied",
        "dataset_name": expected.inputs / "SFT",
        "output_dir": tmp_path / "trained",
    }
    flags = [str(word) for key, value in options.items() for word in (f"--{key}", value)]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    env = os.environ | LOOPBACK | VARIABLES | {"PATH": path, "HF_HOME": str(tmp_path / "home")}
    command = ["anyzero", "as-deepspeed", "trl", "sft", *flags]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "AnyzeroWarning" not in done.stderr, done.stderr

    checkpoint = tmp_path / "trained" / f"checkpoint-{STEPS}"
    assert (checkpoint / f"global_step{STEPS}").is_dir()
    log = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    losses = [expected.metrics()[f"loss at step {step + 1}"] for step in range(STEPS)]
    assert [entry["loss"] for entry in log] == pytest.approx(losses, rel=2e-2)
    weights = load_file(tmp_path / "trained" / "model.safetensors")
    assert_moved_alike(weights, expected.weights(), expected.weights("untrained"))


@pytest.mark.clients
def test_the_ranks_completions_end_at_different_lengths(train):
    """Or no rank would have to go on lending its shards after it has finished."""
    ranks = train("grpo").ranks
    first, second = ([max(map(len, batch)) for batch in rank["completions"]] for rank in ranks)
    assert first != second
