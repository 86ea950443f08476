"""A config past a limit gets a short refusal, and no file gets any error but ours."""

import json
import warnings
from contextlib import suppress

import pytest

from anyzero.config import parse_config, read_config
from anyzero.errors import ConfigError
from tests.cli.commands import invoke
from tests.support.fuzzing import SEEDS, mutations, within_caps
from tests.support.ranks import run_alone


def nvme(path):
    return json.dumps({"zero_optimization": {"offload_param": {"nvme_path": path}}})


def past_the_limits():
    return [
        ('{"train_batch_size": 1e400}', "'1e400', which is too large"),
        ('{"optimizer": {"params": {"lr": -1e400}}}', "too large"),
        ('{"train_batch_size": ' + "9" * 5_000 + "}", "too large"),
        ('{"a":' * 150_000, "more than 32 deep"),
        (json.dumps(dict.fromkeys(map(str, range(5_000)), 1)), "more than 1,000 keys"),
        (json.dumps({"a": [1] * 20_000}), "10,000 values"),
        ("{a: n" + "," * 900_000 + "\n}", "takes over 1 s"),
        (json.dumps({"comms_logger": {"prof_ops": [[]] * 9_000}}), "And 8,980 more"),
        (json.dumps({"gradient_clipping": "x" * 900_000}), "gradient_clipping is 'xxx"),
        (nvme("a\0b"), "nvme_path is .* no NUL"),
        (nvme("\ud800"), "nvme_path is .* only characters"),
        (nvme("x/" * 400_000), "nvme_path is .* at most 4,096 bytes"),
        (json.dumps({"csv_monitor": {"output_path": "~\0"}}), "output_path is .* no NUL"),
        (json.dumps({"tensorboard": {"job_name": "a\0"}}), "job_name is .* no NUL"),
        (json.dumps({"flops_profiler": {"output_file": "\0"}}), "output_file is .* no NUL"),
    ]


def refuse_each(file):
    for text, expected in past_the_limits():
        file.write_text(text)
        with within_caps(), pytest.raises(ConfigError, match=expected) as caught:
            parse_config(read_config(file))
        assert len(str(caught.value)) < 2000


def test_a_file_past_a_limit_gets_a_short_refusal(tmp_path):
    run_alone(refuse_each, tmp_path / "config.json")


def test_a_path_with_a_nul_and_dicts_that_hold_themselves_are_refused():
    with pytest.raises(ConfigError, match="its path has a NUL"):
        read_config("a\0b")
    narrow, wide = {}, {}
    narrow["self"], wide["left"], wide["right"] = narrow, wide, wide
    with pytest.raises(ConfigError, match="more than 32 deep"):
        read_config(narrow)
    with pytest.raises(ConfigError, match="more than 1,000 keys"):
        read_config(wide)


def test_the_command_explains_a_number_that_is_too_large(tmp_path):
    (tmp_path / "config.json").write_text('{"train_batch_size": 1e400}')
    result = invoke("config", "check", tmp_path / "config.json")
    assert result.exit_code == 1 and "too large" in result.output


GOOD = {
    "train_batch_size": 8,
    "gradient_clipping": 0.5,
    "steps_per_print": 1e3,
    "fp16": {"enabled": True, "loss_scale": 0, "initial_scale_power": 12},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "betas": [0.9, 0.99]}},
    "zero_optimization": {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "~/swap"}},
    "csv_monitor": {"enabled": True, "job_name": "run"},
    "tensor_parallel": {"autotp_size": 1},
}
PIECES = (
    rb"""{ } [ ] , : " ' ''' # /* // \u0000 \ud800 \u-001 e400 9 - null NaN "auto" [] {} "a":1,"""
)
VALUES = [
    None,
    True,
    -1,
    10**30,
    1e308,
    float("nan"),
    "",
    "auto",
    "\0",
    "\ud800",
    [],
    [[]],
    {"": {}},
]


def with_each_value(section):
    for key, value in section.items():
        inner = with_each_value(value) if isinstance(value, dict) else []
        yield from ({**section, key: other} for other in [*VALUES, *inner])


def read_mutations(file, seeds):
    warnings.simplefilter("ignore")
    good = json.dumps(GOOD, indent=1).encode()
    texts = [json.dumps(document, indent=1).encode() for document in with_each_value(GOOD)]
    texts += [text for seed in seeds for text in mutations(seed, good, PIECES.split())]
    accepted = 0
    for text in texts:
        file.write_bytes(text)
        with within_caps(), suppress(ConfigError):
            parse_config(read_config(file))
            accepted += 1
    assert 0 < accepted < len(texts)


@pytest.mark.parametrize("seeds", SEEDS)
def test_a_mutated_file_gives_only_our_error(tmp_path, seeds):
    run_alone(read_mutations, tmp_path / "config.json", seeds)
