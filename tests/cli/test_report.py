"""Each report imports torch anew, so the plugins of many cases share one."""

import json

import pytest
import torch

from anyzero._text import printable
from anyzero.hal.plugins.hints import KNOWN_BACKENDS
from anyzero.tools.report import as_text
from anyzero.tools.report.environment import variables_that_matter, without_secrets
from anyzero.tools.report.machine import hardware_evidence
from tests.cli.commands import checked_report, run_script
from tests.plugins.fakes import BROKEN, Site

SECRETS = {
    "HF_TOKEN": "hf_abcdefgh",
    "NCCL_AUTH_KEY": "12345678",
    "TORCH_UNHEARD_OF": "correct-horse",
    "DATABASE_URL": "postgres://me:battery-staple@db/x",
}
SECRET_TEXTS = ["hf_abcdefgh", "12345678", "correct-horse", "battery-staple"]
HOSTILE = "[bold red]x[/nope] :smile: \x1b[2J\x1b]0;title\x07 \x9b31m \r\u202e"

VENDOR_MEMBERS = """
def device_count(self): return 2
def device_name(self, index=None): return f"acme:{index}"
def device_model(self, index): return "Acme X1"
def total_memory(self, index=None): return (80 << 30) + index
def communication_backend_name(self): return "acmeccl"
def facts(self): return {"driver": "7.1", "toolchain": "acmecc 3"}
def visible_devices_envs(self): return ["ACME_VISIBLE"]
"""
ONE_SLOT = """
import builtins
if hasattr(builtins, "slot"): raise RuntimeError("the slot is taken")
builtins.slot = None
"""


def fake_torch(site, source):
    """For cases that never need the real one, which is slow to import."""
    (site.folder / "torch.py").write_text(source)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("crowded") / "site")
    for fault, (arguments, _) in BROKEN.items():
        site.add_plugin(fault, **arguments)
    site.add_plugin("acme", priority=None, probe="return 2", members=VENDOR_MEMBERS)
    site.add_plugin("idle", probe="print('chatter'); os.write(1, b'{'); return 0")
    site.add_plugin("bare", probe="raise NoDevice('torch_bare is not installed')")
    site.add_plugin("shy", priority=None, members="def facts(self): raise OSError('no NVML')")
    quoted = "[os.environ[name] for name in ('HF_TOKEN', 'DATABASE_URL')]"
    site.add_plugin("leaky", probe=f"raise ValueError({quoted})")
    return checked_report(site, ACME_VISIBLE="4,5", NCCL_DEBUG="INFO", UNRELATED="x", **SECRETS)


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_is_explained(crowded, fault):
    entry = crowded[1]["backends"][fault]
    assert entry["status"] == "failed" and entry["ops"] == {}
    assert BROKEN[fault][1] in entry["reason"]


def test_check_fails_when_training_would_land_on_the_cpu_by_accident(crowded):
    status, report = crowded
    (problem,) = report["problems"]
    assert (status, report["selected"]) == (1, "cpu")
    assert "DS_ACCELERATOR=cpu" in problem and "anyzero-segfault" in problem


def test_an_absent_device_is_no_failure(crowded):
    idle, bare = (crowded[1]["backends"][name] for name in ("idle", "bare"))
    assert idle["status"] == bare["status"] == "no-device"
    assert bare["reason"] == "torch_bare is not installed"


def test_a_backend_gives_its_own_facts(crowded):
    acme = crowded[1]["backends"]["acme"]
    assert acme["status"] == "available" and acme["distribution"] == "anyzero-acme 1.2"
    assert [(d["name"], d["model"], d["total_memory"]) for d in acme["devices"]] == [
        ("acme:0", "Acme X1", 80 << 30),
        ("acme:1", "Acme X1", (80 << 30) + 1),
    ]
    assert acme["facts"] == {"driver": "7.1", "toolchain": "acmecc 3"}
    assert acme["collectives"]["library"] == "acmeccl"
    reference = {"implementation": "reference", "reason": "the backend has no kernel for it"}
    on_device = {name: op for name, op in acme["ops"].items() if name != "async_io"}
    assert on_device == dict.fromkeys(
        ["adam", "lion", "adagrad", "sgd", "narrow_step", "norm", "codec"], reference
    )
    assert "the cpu backend has the native one" in acme["ops"]["async_io"]["reason"]


def test_what_cannot_be_learnt_does_not_fail_a_backend(crowded):
    shy = crowded[1]["backends"]["shy"]
    assert shy["status"] == "available" and "no NVML" in shy["unknown"][0]


def test_the_variables_that_matter_are_shown_and_no_secret_is(crowded):
    report = crowded[1]
    assert report["environment"].items() >= {("ACME_VISIBLE", "4,5"), ("NCCL_DEBUG", "INFO")}
    assert report["environment"]["TORCH_UNHEARD_OF"] == "<hidden>"
    assert "UNRELATED" not in report["environment"]
    assert "postgres://<hidden>@db" in report["backends"]["leaky"]["reason"]
    assert not [secret for secret in SECRET_TEXTS if secret in json.dumps(report)]


def test_the_text_has_what_the_json_has(crowded):
    text = as_text(crowded[1])
    for phrase in (
        "PROBLEM",
        "highest priority",
        "no-device: torch_bare is not installed",
        "of 80.0 GiB free",
        "reference: the backend has no kernel",
        "acmecc 3",
        "no NVML",
        torch.__version__,
        "shared memory",
        "ACME_VISIBLE",
    ):
        assert phrase in text


def test_a_healthy_machine_passes_with_an_empty_path(site):
    (site.folder.parent / "json.py").write_text("raise SystemExit('the current folder was read')")
    site.add_plugin("bad", on_import="os._exit(3)")
    env = {"PATH": "", "CXX": "", "ANYZERO_CPU_SIMD": "portable", "DS_ACCELERATOR": " CPU "}
    status, report = checked_report(site, **env)
    assert (status, report["selected"], report["problems"]) == (0, "cpu", [])
    assert report["selected_because"] == "DS_ACCELERATOR names it"
    assert report["versions"]["c++"] is None
    cpu = report["backends"]["cpu"]
    assert {op["implementation"] for op in cpu["ops"].values()} == {"native"}
    assert cpu["facts"]["SIMD path"] == "portable"
    assert {"cores allowed", "memory allowed", "transport"} <= cpu["facts"].keys()


def test_check_fails_when_the_selected_backend_cannot_open(site):
    status, report = checked_report(site, DS_ACCELERATOR="cpu", ANYZERO_CPU_SIMD="mmx")
    assert (status, report["backends"]["cpu"]["status"]) == (1, "failed")
    assert "ANYZERO_CPU_SIMD is 'mmx'" in report["problems"][0]


def test_backends_that_cannot_share_a_process_are_each_opened_alone(site):
    site.add_plugin("first", priority=2, members=ONE_SLOT)
    site.add_plugin("second", priority=1, members=ONE_SLOT)
    status, report = checked_report(site)
    assert (status, report["selected"]) == (0, "first")
    assert report["backends"]["second"]["status"] == "available"


def test_a_vendor_that_breaks_import_torch_is_named_and_the_rest_is_reported(site):
    source = "raise ImportError('libcann.so is missing')"
    site.add_distribution("torch-acme", "torch.backends", "x = torch_acme:go", "torch_acme", source)
    site.add_plugin("acme", probe="import torch_acme")
    status, report = checked_report(site, DS_ACCELERATOR="cpu")
    (problem,) = report["problems"]
    assert status == 1 and "libcann.so" in problem and "AUTOLOAD=0" in problem
    assert "libcann.so" in report["backends"]["acme"]["reason"]
    assert report["backends"]["cpu"]["ops"]["adam"]["implementation"] == "native"


def test_a_device_that_torch_sees_and_no_backend_claims(site):
    source = (
        "import torch, types\n"
        "def go():\n"
        "    torch.utils.rename_privateuse1_backend('mlu')\n"
        "    torch._register_device_module('mlu', types.SimpleNamespace(is_available=lambda: 1))"
    )
    site.add_distribution("torch-mlu", "torch.backends", "x = torch_mlu:go", "torch_mlu", source)
    status, report = checked_report(site)
    assert status == 1 and "torch sees a mlu device" in report["problems"][0]
    assert "pip install PATH/TO/anyzero-mlu" in report["not_installed"]["mlu"]["install"]


@pytest.mark.parametrize(
    ("source", "explanation"),
    [
        ("raise OSError('libtorch.so is cut short')", "cut short"),
        ("import os; os.abort()", "signal"),
    ],
)
def test_the_report_completes_without_torch(site, source, explanation):
    fake_torch(site, source)
    status, report = checked_report(site)
    assert status == 1 and explanation in report["problems"][0]
    assert report["versions"]["torch"] is None
    assert report["backends"]["cpu"]["status"] == "failed"


def test_probes_that_crash_or_hang_are_left_out_one_by_one(site):
    fake_torch(site, "__version__ = '0'")
    site.add_plugin("crashes", probe="os.kill(os.getpid(), signal.SIGSEGV)")
    site.add_plugin("hangs", probe="time.sleep(600)")
    site.add_plugin("idle", probe="return 0")
    status, report = checked_report(site, "--timeout", "2", DS_ACCELERATOR="absent")
    assert (status, report["selected"]) == (1, None)
    assert "signal 11" in report["backends"]["crashes"]["reason"]
    assert "did not finish in 2 s" in report["backends"]["hangs"]["reason"]
    assert report["backends"]["idle"]["status"] == "no-device"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_plugins_text_is_only_text(site, encoding):
    fake_torch(site, "raise ImportError")
    site.add_plugin("loud", probe=f"raise NoDevice({HOSTILE + 'é'!a})")
    done = run_script(site, "anyzero-report", FORCE_COLOR="1", PYTHONIOENCODING=encoding)
    assert done.returncode == 0
    assert r"[bold red]x[/nope] :smile: \x1b[2J\x1b]0;title\x07 \x9b31m \r\u202e" in done.stdout
    assert done.stdout.replace("\n", "").isprintable()


def test_printable_keeps_ordinary_text():
    assert printable("naïve 显卡\n\tpath\\x") == "naïve 显卡\n\tpath\\x"


def test_a_secret_is_hidden_even_where_a_backend_asks_to_show_it(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "line one\nline 'two'\\")
    assert variables_that_matter(["ACME_API_KEY"], [])["ACME_API_KEY"] == "<hidden>"
    quoted = ["saw line one", repr("line one\nline 'two'\\")]
    assert without_secrets(quoted) == ["saw <hidden>", '"<hidden>"']


def test_hardware_is_noticed_by_its_device_node_or_its_pci_id(tmp_path):
    def noticed():
        linux = (name for name, known in KNOWN_BACKENDS.items() if not known.machine)
        return {name for name in linux if hardware_evidence(KNOWN_BACKENDS[name], tmp_path)}

    def plug_in(address, vendor, kind):
        device = tmp_path / "sys/bus/pci/devices" / address
        device.mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text(f"{kind}\n")

    plug_in("0000:00:01.0", "0x8086", "0x020000")  # a network card from a vendor of GPUs
    assert noticed() == set()
    plug_in("0000:3b:00.0", "0x10de", "0x030200")
    assert noticed() == {"cuda"}
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/davinci_manager").touch()
    assert noticed() == {"cuda", "npu"}
