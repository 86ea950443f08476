"""Each broken backend fails the kit, which names the member at fault and no other."""

import pytest

from tests.conformance.broken import FAULTS
from tests.conformance.harness import install, run_kit


@pytest.mark.parametrize("accelerator", FAULTS)
def test_the_member_at_fault_is_named(accelerator, tmp_path):
    fault = FAULTS[accelerator]
    name = install(tmp_path, accelerator, devices=fault.devices)
    results = run_kit(name, tmp_path, fault.env, only=fault.only, **fault.options)

    assert not results.passed
    assert {failure.member for failure in results.failures} == {fault.member}, str(results)
    first = results.failures[0]
    assert fault.words in first.detail
    assert f"{first.name} failed: {fault.member}: " in str(results)


def test_what_depends_on_a_failed_check_is_held_back_and_says_why(tmp_path):
    name = install(tmp_path, "MemoryFigureThatStandsStill")
    results = run_kit(name, tmp_path, only=("memory",))
    for held_back in ("memory.peak", "memory.reserved"):
        assert results[held_back].skipped
        assert results[held_back].detail == "not run, because memory.allocated failed"
    assert results["memory.pool"].passed


def test_a_crash_keeps_its_stack_and_the_next_check_runs(tmp_path):
    results = run_kit(install(tmp_path, "Crash"), tmp_path, only=("memory",))
    assert "in empty_cache" in results["memory.reserved"].trace
    assert results["memory.capacity"].passed
