import sys

import pytest
import torch

from anyzero.errors import AcceleratorError
from tests.plugins.fakes import BROKEN, selected_plugin, train_a_step


def assert_refused(outcome, *phrases):
    assert isinstance(outcome, AcceleratorError), outcome
    for phrase in phrases:
        assert phrase in str(outcome)


def with_a_visible_gpu(function):
    torch.cuda.is_available = lambda: True
    return function()


def modules_after_training():
    train_a_step()
    return set(sys.modules)


@pytest.mark.parametrize("spelling", ["acme", "ACME", "  Acme\t"])
def test_the_variable_wins_whatever_its_case_and_spaces(site, spelling):
    site.add_plugin("acme", priority=None)
    site.add_plugin("better", priority=99)
    assert site.run(selected_plugin, accelerator=spelling) == "anyzero_acme"


@pytest.mark.parametrize("unset", [None, "", "  "])
def test_without_the_variable_the_highest_priority_with_a_device_wins(site, unset):
    site.add_plugin("low", priority=1)
    site.add_plugin("high", priority=2)
    assert site.run(selected_plugin, accelerator=unset) == "anyzero_high"


def test_the_cpu_loses_a_tie(site):
    site.add_plugin("zeta", priority=0)
    assert site.run(selected_plugin) == "anyzero_zeta"


def test_a_backend_without_a_priority_is_chosen_only_by_name(site):
    site.add_plugin("acme", priority=None)
    assert site.run(train_a_step) == "the real cpu"


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("cpuu", ["no such backend", "spelling", 'pip install "./core[']),
        ("mlu", ["no such backend", "pip install PATH/TO/anyzero-mlu"]),
        ("idle", ["finds no device", "check the driver", 'pip install "./core[cpu]"']),
        ("bare", ["finds no device: torch_bare is not installed", "pip install"]),
        ("broken", ["its plugin failed", "no driver", "pip install PATH/TO/anyzero-broken"]),
    ],
)
def test_a_name_that_cannot_be_had_never_falls_back(site, name, phrases):
    site.add_plugin("acme")
    site.add_plugin("idle", probe="return 0")
    site.add_plugin("bare", probe="raise NoDevice('torch_bare is not installed')")
    site.add_plugin("broken", probe="raise OSError('no driver')")
    what_is_there = ["acme (available)", "cpu (available)", "idle (no device)", "broken (failed"]
    assert_refused(site.run(train_a_step, accelerator=name), repr(name), *phrases, *what_is_there)


@pytest.mark.parametrize("probe", ["return 0", "raise NoDevice('no card')"])
def test_a_vendor_without_a_device_is_not_chosen_and_hides_nobody(site, probe):
    site.add_plugin("idle", priority=99, probe=probe)
    assert site.run(train_a_step) == "the real cpu"
    site.add_plugin("acme", priority=1)
    assert site.run(train_a_step) == "anyzero_acme"


def test_a_vendor_that_poses_as_cuda_can_outrank_it(site):
    probe = "import torch; return int(torch.cuda.is_available())"
    site.add_plugin("gpu", priority=100, probe=probe)
    assert site.run(with_a_visible_gpu, train_a_step) == "anyzero_gpu"
    site.add_plugin("poser", priority=101, probe=probe)
    assert site.run(with_a_visible_gpu, train_a_step) == "anyzero_poser"


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_stops_a_fallback_to_the_cpu_and_nothing_else(site, fault):
    arguments, explanation = BROKEN[fault]
    site.add_plugin("bad", **arguments)
    cures = ["pip uninstall anyzero-bad", "DS_ACCELERATOR=cpu"]
    assert_refused(site.run(train_a_step), explanation, *cures)
    assert site.run(train_a_step, accelerator="cpu") == "the real cpu"
    site.add_plugin("good")
    assert site.run(train_a_step) == "anyzero_good"


def test_a_stranger_cannot_take_the_cpu_entry_point(site):
    site.add_plugin("cpu", distribution="aaa")
    assert_refused(site.run(train_a_step), "use the same name", "pip uninstall aaa.")
    assert site.run(train_a_step, accelerator="cpu") == "the real cpu"


def test_equal_claims_to_a_name_both_fail(site):
    site.add_plugin("acme", distribution="first")
    site.add_plugin("acme", distribution="second")
    assert_refused(site.run(train_a_step, accelerator="acme"), "of first", "of second")


def test_a_backend_chosen_by_name_loads_no_other_plugin(site):
    site.add_plugin("acme")
    site.add_plugin("other")
    modules = site.run(modules_after_training, accelerator="acme")
    assert "anyzero_acme" in modules and "anyzero_other" not in modules


def test_a_device_that_no_backend_claims_stops_a_fallback_to_the_cpu(site):
    outcome = site.run(with_a_visible_gpu, train_a_step)
    assert_refused(outcome, "torch sees a cuda device", "DS_ACCELERATOR=cpu")
    assert site.run(with_a_visible_gpu, train_a_step, accelerator="cpu") == "the real cpu"
