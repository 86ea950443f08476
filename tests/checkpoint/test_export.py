"""Every way out of a checkpoint gives a complete state dict."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from anyzero.checkpoint import progress
from anyzero.errors import AnyzeroWarning
from anyzero.utils import zero_to_fp32
from tests.checkpoint.models import new_model
from tests.checkpoint.support import (
    assert_identical,
    flip,
    new_engine,
    train,
    warns_on_rank_zero,
)
from tests.cli.commands import invoke
from tests.support.parity import weights_of
from tests.support.ranks import run_ranks

EXTRA, FROZEN = "counter._extra_state", "blocks.0.up.weight"


def save(folder):
    expected = {}
    for stage in (0, 3):
        gathers = {"stage3_gather_16bit_weights_on_model_save": stage == 3}
        engine = train(new_engine(stage, bf16={"enabled": True}, zero_optimization=gathers), 2)
        engine.save_checkpoint(folder, "lean", exclude_frozen_parameters=True)
        engine.save_checkpoint(folder, stage, {"epoch": 4})
        assert engine.save_16bit_model(folder / f"16bit{stage}")
        state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
        assert state is None if engine.global_rank else FROZEN not in state
        weights, module = weights_of(engine), engine.module
        others = {"table": module.table, "counter.mean": module.counter.mean, EXTRA: {"calls": 2}}
        expected[stage] = weights | {"head.weight": weights["embed.weight"]} | others
    with warns_on_rank_zero("stage3_gather_16bit_weights_on_model_save"):
        assert new_engine().save_16bit_model(folder / "refused") is False
    return expected


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("to export")
    return SimpleNamespace(folder=folder, states=run_ranks(2, save, folder)[0])


def cast(state, dtype, without=()):
    parameters = dict(new_model().named_parameters(remove_duplicate=False))
    return {n: v.to(dtype) if n in parameters else v for n, v in state.items() if n not in without}


def read_shards(folder, index="model.safetensors.index.json", read=load_file):
    places = json.loads((folder / index).read_text())["weight_map"]
    assert {path.name for path in folder.iterdir()} == {index, *places.values()}
    return {name: read(folder / file)[name] for name, file in places.items()}


@pytest.mark.parametrize("stage", [0, 3])
def test_tied_and_frozen_weights_buffers_and_extra_state_load_strictly(saved, stage):
    state = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(saved.folder, stage)
    assert_identical(state, saved.states[stage])
    assert state["head.weight"] is state["embed.weight"]
    new_model().load_state_dict(state)
    model = zero_to_fp32.load_state_dict_from_zero_checkpoint(new_model(1), saved.folder, stage)
    assert_identical(dict(model.state_dict()), state)
    half = torch.load(saved.folder / f"16bit{stage}/pytorch_model.bin", weights_only=True)
    assert_identical(half, cast(state, torch.bfloat16))


def test_lazy_tensors_and_leaving_out_frozen_ones(saved):
    get = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    lazy = get(saved.folder, exclude_frozen_parameters=True, lazy_mode=True)
    assert set(saved.states[3]) - set(lazy) == {FROZEN}
    assert_identical(lazy["head.weight"].contiguous(), saved.states[3]["embed.weight"])
    with pytest.warns(AnyzeroWarning, match=FROZEN):
        assert set(get(saved.folder, "lean")) == set(lazy)


def test_the_command_writes_shards_and_replaces_an_earlier_export(saved, tmp_path):
    (tmp_path / "model.safetensors").touch()
    done = invoke("export", saved.folder, tmp_path, "--dtype=fp32", "--max-shard-size=5kB")
    assert f"Warning: {EXTRA} is left out" in done.output
    assert_identical(read_shards(tmp_path), cast(saved.states[3], torch.float32, [EXTRA]))
    assert len(list(tmp_path.iterdir())) > 4
    with patch.object(progress, "FIRST_SECONDS", 0):
        done = invoke("export", saved.folder / "0", tmp_path, "--dtype=bf16")
    assert "Exporting to" in done.output
    assert_identical(read_shards(tmp_path), cast(saved.states[0], torch.bfloat16, [EXTRA]))


@pytest.mark.parametrize("formats", [(True, False), (False, True)])
def test_an_export_beside_one_in_the_other_format_says_which_counts(saved, tmp_path, formats):
    convert = zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict
    with pytest.warns(AnyzeroWarning) as caught:
        for safe in formats:
            convert(saved.folder, tmp_path, safe_serialization=safe)
    expected = "model.safetensors takes precedence over pytorch_model.bin"
    assert sum(expected in str(warning.message) for warning in caught) == 1


def test_a_refused_export_leaves_the_earlier_one(saved, tmp_path):
    source, out = shutil.copytree(saved.folder / "3", tmp_path / "copy"), tmp_path / "out"
    invoke("export", source, out, "--max-shard-size=5kB")
    before = read_shards(out)
    flip(damaged := next(source.glob("*rank1-model*")), -9000)
    flip(damaged, damaged.stat().st_size // 5)
    for arguments, expected in [
        ([source, out, "--max-shard-size=5kB", "--dtype=fp16"], str(damaged)),
        ([saved.folder, out, "--max-shard-size=big"], "'big'"),
        ([saved.folder, out, "--dtype=int3"], "bf16"),
        ([tmp_path / "absent", out], "no checkpoint"),
    ]:
        done = invoke("export", *arguments)
        assert done.exit_code and expected in done.output
    assert_identical(read_shards(out), before)


def test_the_script_beside_latest_has_deepspeeds_command_line(saved, tmp_path):
    script = [sys.executable, "zero_to_fp32.py", ".", tmp_path / "bin", "--tag", "0"]
    subprocess.run([*script, "--max_shard_size", "5KB"], cwd=saved.folder, check=True)
    state = read_shards(tmp_path / "bin", "pytorch_model.bin.index.json", torch.load)
    assert_identical(state, saved.states[0])
    options = ["--safe_serialization", "--exclude_frozen_parameters"]
    with patch("sys.argv", ["", str(saved.folder), str(tmp_path), *options]), pytest.warns():
        zero_to_fp32.main()
    expected = cast(saved.states[3], torch.float32, [EXTRA, FROZEN])
    assert_identical(load_file(tmp_path / "model.safetensors"), expected)


def test_lightnings_converter_gets_the_weights_and_the_client_state(saved, tmp_path):
    converter = pytest.importorskip("lightning.pytorch.utilities.deepspeed")
    with (
        patch.dict(sys.modules, {"deepspeed.utils.zero_to_fp32": zero_to_fp32}),
        patch.object(converter, "_DEEPSPEED_AVAILABLE", True),
    ):
        converter.convert_zero_checkpoint_to_fp32_state_dict(saved.folder, tmp_path / "model.pt")
    assert_identical(torch.load(tmp_path / "model.pt"), {"epoch": 4, "state_dict": saved.states[3]})


def tune_distilgpt2(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    engine = new_engine(3, model, lambda model: torch.optim.SGD(model.parameters(), lr=0.01))
    tokens = torch.arange(16)[None]
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(folder)
    with torch.no_grad():
        return engine.eval()(tokens).logits


@pytest.mark.hub
def test_exported_distilgpt2_loads_in_transformers(tmp_path):
    from transformers import AutoModelForCausalLM

    logits, _ = run_ranks(2, tune_distilgpt2, tmp_path / "run", timeout=600)
    out = tmp_path / "out"
    assert invoke("export", tmp_path / "run", out, "--max-shard-size=200MB").exit_code == 0
    model, problems = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(problems.values())
    torch.testing.assert_close(model(torch.arange(16)[None]).logits, logits)
