"""`anyzero plan`, as a user runs it."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from anyzero.cli import config
from anyzero.cli.plan import plan
from anyzero.tools.plan.models import count_parameters, model_from

app = typer.Typer(rich_markup_mode=None)
app.command()(plan)
app.add_typer(config.app)

WRITTEN = Path("anyzero_config.json")
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


@pytest.mark.parametrize(
    ("options", "stage", "optimizer", "weights"),
    [
        ("--device-memory 80GiB", 0, None, None),
        ("--device-memory 1GB --dtype fp16 --optimizer sgd", 1, None, None),
        ("--device-memory 600MB --dtype fp32 --accumulation 4", 3, None, None),
        ("--device-memory 300MB", 2, "cpu", None),
        ("--device-memory 150MB --host-memory 1GB --nvme-path 'a b'", 3, "nvme", "cpu"),
        ("--host-memory 1.5GB --nvme-path 'a b' --dtype fp32", 3, "nvme", None),
    ],
)
def test_it_writes_a_sound_config_for_the_fastest_that_fits(options, stage, optimizer, weights):
    space = "--nvme-space 1TB" if "nvme" in options else "--host-memory 64GiB"
    done = invoke(f"plan 100M --ranks 4 {space} {options}")
    assert done.exit_code == 0, done.output
    assert "Activations are extra" in done.output
    zero = json.loads(WRITTEN.read_text())["zero_optimization"]
    tiers = [zero.get(key, {}).get("device") for key in ("offload_optimizer", "offload_param")]
    assert [zero["stage"], *tiers] == [stage, optimizer, weights]
    first_that_fits = next(row for row in done.output.splitlines() if row.endswith(" yes"))
    assert first_that_fits.split()[:3] == [str(stage), optimizer or "none", weights or "none"]
    if optimizer == "nvme":
        assert zero["offload_optimizer"]["nvme_path"] == str(Path("a b").absolute())
    checked = invoke(f"config check {WRITTEN}")
    assert checked.exit_code == 0
    assert "Warning" not in checked.output
    assert list(Path().iterdir()) == [WRITTEN]


def test_it_replaces_a_file_only_when_told_to():
    WRITTEN.write_text("mine")
    done = invoke("plan 1M")
    assert (done.exit_code, WRITTEN.read_text()) == (1, "mine")
    assert "--overwrite" in done.output
    assert invoke("plan 1M --overwrite").exit_code == 0
    assert "zero_optimization" in WRITTEN.read_text()


def test_on_the_cpu_the_ranks_share_one_memory():
    line = "plan 10M --ranks 4 --dtype fp32 --host-memory 500MB --overwrite"
    together, apart = invoke(line).output, invoke(f"{line} --ranks-per-host 1").output
    assert "is stage 1" in together  # a rank needs 160 MB at stage 0
    assert "is stage 0" in apart
    assert " cpu " not in together


def test_when_nothing_fits_each_piece_of_advice_works():
    line = "plan 100M --ranks 2 --ranks-per-host 2 --device-memory 200MB --host-memory 500MB"
    done = invoke(line)
    assert done.exit_code == 1
    assert not WRITTEN.exists()
    advice = done.output.partition("Nothing fits")[2]
    remedies = [f"--ranks {re.search(r'([0-9]+) ranks', advice)[1]}"]
    for number, unit, what in re.findall(r"([\d.]+) (.iB) of (\w+ \w+)", advice):
        option = what.lower().replace(" ", "-")
        folder = "--nvme-path swap" * ("nvme" in option)
        remedies.append(f"--{option} {float(number) + 0.1}{unit} {folder}")
    assert len(remedies) == 4
    for remedy in remedies:
        assert invoke(f"{line} {remedy} --overwrite").exit_code == 0, remedy


@pytest.mark.parametrize(
    ("text", "count"),
    [("7e9", 7e9), ("7B", 7e9), ("350m", 35e7), ("1.5 B", 15e8), ("1,000,000", 1e6), ("1T", 1e12)],
)
def test_a_count_gives_a_model_of_that_size_with_no_weights(text, count):
    model = model_from(text)
    assert count_parameters(model) == pytest.approx(count, rel=0.002)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_hugging_face_config_gives_its_own_model():
    pytest.importorskip("transformers")
    Path("config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    assert all(parameter.is_meta for parameter in model_from("config.json").parameters())
    done = invoke("plan . --ranks 8 --device-memory 80GiB --dtype fp32")
    assert "1,235,814,400 parameters" in done.output  # with the head tied to the embedding


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "t5", "num_layers": 1, "initializer_factor": 1.0},
        {"model_type": "mamba2", "num_hidden_layers": 1, "time_step_limit": [0.0, float("inf")]},
    ],
    ids=["whole float", "infinity"],
)
def test_a_configs_numbers_keep_their_types(config):
    pytest.importorskip("transformers")
    Path("config.json").write_text(json.dumps(config, indent=2))
    built = model_from(".").config.to_dict()
    assert {key: repr(built[key]) for key in config} == {k: repr(v) for k, v in config.items()}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1,\n}', "line"),
        (b"\x80", "as JSON"),
        (b"[]", "no model_type"),
        pytest.param(b"[" * 10**6, "as JSON", id="deep"),
        pytest.param(bytes(17 << 20), "over 16 MB", id="huge"),
    ],
)
def test_a_file_that_is_no_config_is_refused(content, message):
    Path("config.json").write_bytes(content)
    assert message in invoke("plan .").output


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "never run"),
        ({"model_type": None}, "no model_type"),
        ({"text_config": {"num_hidden_layers": 10**9}}, "up to 2048"),
        ({"hidden_size": "wide"}, "cannot build"),
    ],
)
def test_a_config_that_cannot_be_built_is_refused(change, message):
    pytest.importorskip("transformers")
    Path("config.json").write_text(json.dumps(LLAMA | change))
    Path("mine.py").write_text("raise SystemExit('it ran')")
    done = invoke("plan config.json")
    assert done.exit_code == 1
    assert message in done.output


def test_only_a_config_needs_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    Path("config.json").write_text(json.dumps(LLAMA))
    assert "needs transformers" in invoke("plan .").output
    assert invoke("plan 1M").exit_code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("7", "as in 7B"),
        ("1e999", "1K to 100T"),
        ("-- -7B", "1K to 100T"),
        ("nan", "neither a parameter count"),
        ("1,5B", "neither a parameter count"),
        ("someone/model", "Nothing is downloaded"),
        ("7B --ranks 0", "--ranks"),
        ("7B --ranks 99999999999", "--ranks"),
        ("7B --ranks 2 --ranks-per-host 4", "only 2"),
        ("7B --device-memory 80", "with its unit"),
        ("7B --host-memory lots", "--host-memory"),
        ("7B --dtype int4", "fp32, bf16, fp16"),
        ("7B --optimizer Shampoo", "AdamW"),
        ("7B --nvme-space 1TB", "needs --nvme-path"),
        (f"7B --nvme-path {shlex.quote(__file__)}/swap", "is a file"),
        ("1M --output missing/config.json", "No such file"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(line, message):
    done = invoke(f"plan {line}")
    assert done.exit_code != 0
    assert message in done.output
    assert not list(Path().iterdir())
