"""`run` and the command, as a vendor meets them."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from typer.testing import CliRunner

from anyzero.cli import app
from anyzero.conformance import run
from anyzero.errors import ConfigError
from anyzero.tools.conformance.plan import Entry, Offer, Request, choose_entries, choose_ranks
from tests.conformance.harness import install, run_kit

SCRIPT = """
import sys
from anyzero.conformance import run

results = run("cpu", only=["rng.state", "graphs.replay", "all_to_all"], ranks=2)
assert "torch" not in sys.modules
print(results)
print([result.name for result in results if result.passed])
"""

BACKEND = """
import os, time
from anyzero_cpu.accelerator import CpuAccelerator

class Loud(CpuAccelerator):
    def manual_seed(self, seed):
        print("chatter")
        raise RuntimeError("[/bold] [red]x[/red] \\x1b[2J :smile:")

class Stuck(CpuAccelerator):
    def __init__(self):
        with open(os.environ["PID_FILE"], "w") as file:
            file.write(str(os.getpid()))
        time.sleep(3600)
"""


def command(*arguments):
    return CliRunner().invoke(app, ["conformance", *arguments])


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "awkward.py").write_text(BACKEND)
    for accelerator in ("Loud", "Stuck"):
        install(tmp_path, accelerator, module="awkward")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_a_plain_script_needs_no_main_guard_and_ranks_can_be_new_interpreters(tmp_path):
    # A package that hooks into `import torch`, as vendors' do, rules out forking.
    info = tmp_path / "vendor-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\nvendor = vendor:load\n")
    (tmp_path / "vendor.py").write_text(
        "import os\ndef load():\n    open('imported-by-' + os.environ['LOCAL_RANK'], 'w').close()\n"
    )
    (tmp_path / "script.py").write_text(SCRIPT)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.startswith("cpu on 2 ranks: 5 passed, 0 failed, 2 skipped\n")
    assert "graphs.replay skipped: the device has no graphs" in output
    assert "'collectives.all_to_all'" in output
    assert sorted(file.name for file in tmp_path.glob("imported-by-*")) == [
        "imported-by-0",
        "imported-by-1",
    ]


def test_json_for_the_selected_backend(monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    done = command("--json", "--only", "graphs", "--only", "NormBuilder", "--bench")
    assert done.exit_code == 0, done.output
    report = json.loads(done.stdout)
    assert (report["backend"], report["passed"], report["counts"]["skipped"]) == ("cpu", True, 1)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert (statuses["graphs.replay"], statuses["bench.norm"]) == ("skipped", "passed")


def test_a_failure_sets_the_status_and_its_text_is_shown_as_written(plugins):
    done = command("--backend", "loud", "--only", "rng")
    assert done.exit_code == 1
    assert "manual_seed: raised RuntimeError: [/bold] [red]x[/red] \\x1b[2J :smile:" in done.stdout
    assert "\x1b[2J" not in done.output and "chatter" not in done.output
    assert done.stdout.endswith("loud on 3 ranks: 3 passed, 1 failed, 0 skipped\n")


def test_an_interrupted_run_leaves_no_process(plugins):
    pid_file = plugins / "pid"
    env = os.environ | {"PYTHONPATH": str(plugins), "PID_FILE": str(pid_file)}
    program = "import anyzero.conformance as kit, signal; "
    program += "signal.signal(signal.SIGINT, signal.default_int_handler); kit.run('stuck')"
    with subprocess.Popen([sys.executable, "-c", program], env=env) as caller:
        while not (pid_file.exists() and pid_file.read_text()):
            assert caller.poll() is None
            time.sleep(0.05)
        rank = psutil.Process(int(pid_file.read_text()))
        caller.send_signal(signal.SIGINT)
    deadline = time.monotonic() + 10
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if rank.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(rank.pid)
            time.sleep(0.05)


def test_an_unknown_backend_fails_with_the_cure():
    results = run_kit("nosuch")
    assert not results
    assert [result.name for result in results] == ["backend.load"]
    assert "no such backend is installed" in str(results)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--ranks", "0"], "ranks must be a whole number, at least 1"),
        (["--timeout", "nan"], "timeout must be a positive number"),
        (["--backend", " "], "name is empty"),
        (["--backend", "cpu", "--only", "op"], "No check, group or member is called 'op'"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    done = command(*arguments)
    assert done.exit_code == 1
    assert words in done.stderr


def test_run_refuses_a_fraction_of_a_rank():
    with pytest.raises(ConfigError, match="whole number"):
        run("cpu", ranks=1.5)


@pytest.mark.parametrize(
    ("devices", "can_share", "asked", "chosen"),
    [
        (1, False, None, 1),
        (8, False, None, 8),
        (8, False, 2, 2),
        (1, True, None, 3),
        (1, True, 5, 5),
    ],
)
def test_the_number_of_ranks(devices, can_share, asked, chosen):
    offer = Offer("acme", devices, can_share, ())
    assert choose_ranks(Request(ranks=asked, timeout=1), offer) == chosen


def test_more_ranks_than_devices_are_refused():
    with pytest.raises(ConfigError, match="2 ranks need a device each, and acme has 1"):
        choose_ranks(Request(ranks=2, timeout=1), Offer("acme", 1, False, ()))


def test_timings_run_only_when_asked_for():
    offer = Offer("acme", 1, False, (Entry("ops.norm", ("Norm",)), Entry("bench.norm", ("Norm",))))
    for options, count in (({}, 1), ({"only": ("Norm",)}, 1), ({"bench": True}, 2)):
        assert len(choose_entries(Request(timeout=1, **options), offer)) == count
