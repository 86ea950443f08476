"""When one rank raises, all exit and show its error, even on a library that would wait for ever."""

import pytest

from tests.support import failing_job
from tests.support.failing_job import FAILURES, FIRST_ERROR, assert_all_exited_with_the_first_error
from tests.vendors import cuda_stand_in
from tests.vendors.stand_in import OnStandIn


@pytest.fixture
def on_nccl(tmp_path):
    backend = OnStandIn(tmp_path, cuda_stand_in.create)
    return backend.env | {"PYTHONPATH": str(backend.folder), "GRACE_SECONDS": "3"}


def test_without_a_launcher(on_nccl, tmp_path, subtests):
    endings = [*FAILURES, "none", "by sys.exit", *failing_job.SURVIVALS]
    outcomes = failing_job.run_without_launcher(tmp_path, endings, 2, on_nccl)
    for failure in FAILURES:
        with subtests.test(failure):
            assert_all_exited_with_the_first_error(failure, outcomes[failure])
    for failure in failing_job.SURVIVALS:
        with subtests.test(failure):
            assert outcomes[failure][0][0] == 0 and "finished" in outcomes[failure][0][1]
    with subtests.test("an exit handler saves"):
        assert "finished" in outcomes["while a peer saves"][1][1]
    assert outcomes["none"] == [(0, "destroyed\n")] * 2
    # Python shows no exception for it, and its peer never comes to destroy the group.
    assert outcomes["by sys.exit"][1] == (3, "")


@pytest.mark.sweep
def test_on_gloo_without_a_launcher(tmp_path):
    env = {"DS_ACCELERATOR": "cpu", "ANYZERO_CPU_COLLECTIVES": "gloo"}
    failure = "in a gather, in lockstep"
    outcomes = failing_job.run_without_launcher(tmp_path, [failure], 2, env)
    assert_all_exited_with_the_first_error(failure, outcomes[failure], peers_name_it=False)


def test_under_a_launcher_the_guilty_rank_exits_by_itself(on_nccl):
    job = failing_job.run_under_launcher("at once", 2, on_nccl | {"GRACE_SECONDS": "1000"})
    assert job.returncode == 1
    assert job.stdout.index(FIRST_ERROR) < job.stdout.index(
        "Rank 1 on localhost exited with status 1"
    )
