import json
import re

import pytest

from tests.cli.commands import invoke
from tests.support.ranks import run_alone

SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@pytest.fixture
def check(tmp_path):
    def run(document):
        (tmp_path / "config.json").write_text(json.dumps(document))
        result = invoke("config", "check", tmp_path / "config.json")
        return result.exit_code, re.sub(" +", " ", result.output)

    return run


def test_it_prints_each_keys_class_and_the_effective_settings(check):
    zero = {
        "stage": 2,
        "cpu_offload": True,
        "contiguous_gradients": True,
        "max_live_parameters": "auto",
    }
    status, output = check(
        {
            "zero_optimization": zero | {"offload_param": {"device": "cpu"}},
            "bfloat16": {"enabled": True},
            "amp": {"enabled": False},
            "gradient_cliping": 2,
        }
    )
    assert status == 0
    assert {
        "zero_optimization.stage honoured",
        "zero_optimization.contiguous_gradients hint: no effect",
        "bfloat16.enabled honoured as bf16.enabled",
        "amp not built: switched off",
        "gradient_cliping unknown: no effect",
        "gradient_clipping 1",
        "bf16.enabled true",
        'zero_optimization.stage3_max_live_parameters "auto"',
        'zero_optimization.offload_optimizer.device "cpu"',
        'zero_optimization.offload_param.device "none"',
        "This config can train.",
    } <= set(map(str.strip, output.splitlines()))
    assert "Did you mean 'gradient_clipping'" in output
    assert "offload_param' has no effect at stage 2" in output


@pytest.mark.parametrize(
    ("sizes", "ranks"),
    [
        ((None, None, None), "any number"),
        (("auto", 4, 2), "any number"),
        ((24, 4, 2), "3"),
        ((24, 4, "auto"), "any divisor of 6"),
        ((7, None, None), "any divisor of 7"),
    ],
)
def test_batch_sizes_pass_if_some_number_of_ranks_satisfies_them(check, sizes, ranks):
    status, output = check(dict(zip(SIZES, sizes, strict=True)))
    assert status == 0
    assert f" ranks {ranks}\n" in output


def named(key, name, **params):
    return {key: {"type": name, "params": params}}


@pytest.mark.parametrize(
    "document",
    [
        named("optimizer", "AdamW", lr="auto", betas="auto"),
        named("optimizer", "Muon", lr=0.1) | {"zero_optimization": {"stage": 3}},
        named("scheduler", "WarmupDecayLR", total_num_steps="auto", warmup_type="auto"),
        named("scheduler", "WarmupLR", warmup_max_lr=[0.1, 0.2]),
        {
            "zero_optimization": {
                "stage": 3,
                "offload_param": {"device": "nvme", "nvme_path": "auto"},
            }
        },
    ],
)
def test_what_a_client_or_a_script_decides_is_left_to_it(check, document):
    status, output = check(document)
    assert (status, "Warning" in output) == (0, False), output


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (dict(zip(SIZES, (20, 4, 2), strict=True)), "is 4 * 2 * ranks"),
        (named("optimizer", "MuAdam"), "'MuAdam'"),
        (named("optimizer", "Adam", lr=-1, eps="auto"), "optimizer.params.lr is -1"),
        (named("optimizer", "LBFGS"), "LBFGS"),
        (named("scheduler", "WarmupLr2"), "'WarmupLr2'"),
        (named("scheduler", "WarmupDecayLR", warmup_max_lr="auto"), "total_num_steps"),
        ({"amp": {"enabled": True}}, "amp not built: refused"),
        ({"zero_optimization": {"stage": "${stage}"}}, "zero_optimization.stage is '${stage}'"),
    ],
)
def test_a_config_that_cannot_train_exits_with_1_and_says_why(check, document, expected):
    status, output = check(document)
    assert status == 1
    assert expected in output


def test_a_keys_text_cannot_drive_the_terminal(check):
    assert "\x1b" not in check({"\x1b[2J[red]": 1, "wandb": {"enabled": True, "team": "\x1b"}})[1]


def exit_code_of_check(file):
    return invoke("config", "check", file).exit_code


def test_it_looks_at_no_device_and_no_folder(tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path / "absent")}
    document = named("optimizer", "Adam") | {
        "zero_optimization": {"stage": 2, "offload_optimizer": nvme},
        "csv_monitor": {"enabled": True, "output_path": str(tmp_path / "absent")},
    }
    (file := tmp_path / "config.json").write_text(json.dumps(document))
    assert run_alone(exit_code_of_check, file, env={"DS_ACCELERATOR": "no-such-backend"}) == 0
    assert list(tmp_path.iterdir()) == [file]
