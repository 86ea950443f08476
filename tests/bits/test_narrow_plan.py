"""`anyzero plan` with narrow master weights and state."""

import json
import shlex

import pytest
import typer
from typer.testing import CliRunner

from anyzero.cli import config
from anyzero.cli.plan import plan
from anyzero.config import parse_config
from tests.plan.meshes import write_model

app = typer.Typer(rich_markup_mode=None)
app.command()(plan)
app.add_typer(config.app)

NARROW = "--narrow-masters --state-dtype fp8"


def planned(tmp_path, options, model="1B"):
    """The command's result, and the config that it wrote. 16 bytes a weight would not fit."""
    output = tmp_path / "config.json"
    line = f"plan {model} --ranks 2 --device-memory 9GiB --host-memory 64GiB --overwrite {options}"
    result = CliRunner().invoke(app, [*shlex.split(line), "-o", str(output)])
    return result, json.loads(output.read_text()) if output.exists() else None


@pytest.mark.parametrize("more", ["", "--trainer"])
def test_narrow_state_fits_at_a_lower_stage(tmp_path, more):
    _, wide = planned(tmp_path, f"--dtype bf16 {more}")
    result, narrow = planned(tmp_path, f"--dtype bf16 {NARROW} {more}")
    assert narrow["zero_optimization"]["stage"] == 0 < wide["zero_optimization"]["stage"]
    assert "no fp32 masters, fp8 state" in result.output
    narrow["bf16"]["enabled"] = True
    assert len(parse_config(narrow).narrow_keys) == 2


def test_the_search_of_meshes_counts_narrow_state(tmp_path):
    model = shlex.quote(str(write_model(tmp_path, "1B")))
    options = "--dtype bf16 --global-batch 2 --sequence-length 64 --device-memory 8GiB"
    assert planned(tmp_path, options, model)[1] is None
    result, narrow = planned(tmp_path, f"{options} {NARROW}", model)
    assert result.exit_code == 0, result.output
    assert len(parse_config(narrow).narrow_keys) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"--dtype fp32 {NARROW}", "needs --dtype bf16"),
        ("--state-dtype int4", "fp32, bf16, fp8"),
        ("--optimizer OneBitAdam --state-dtype bf16", "OneBitAdam has no narrow state"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    result, written = planned(tmp_path, options)
    assert (result.exit_code, written) == (1, None)
    assert message in result.output
