"""However one scenario fails, it alone is blamed, and the rest still run."""

import os
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist

from tests.support.ranks import run_ranks
from tests.support.scenarios import run_scenarios


class Outcomes(dict):
    """Stands in for pytest's `subtests`, and keeps each one's error, or None."""

    @contextmanager
    def test(self, name):
        self[name] = None
        try:
            yield
        except AssertionError as error:
            self[name] = str(error)


def add_up():
    dist.all_reduce(total := torch.ones(1))
    return total.item(), dist.get_rank(), os.getpid()


def raise_before_a_collective():
    if dist.get_rank():
        raise ValueError("on purpose")
    dist.barrier()


def die():
    if dist.get_rank():
        os._exit(3)


def test_a_failure_hides_no_later_scenario_and_only_a_failure_costs_a_launch():
    def check(name, results):
        processes[name] = [pid for _, _, pid in results]
        assert [result[:2] for result in results] == [(2, 0), (2, 1)]
        assert name != "wrong", "a wrong result"

    outcomes, processes = Outcomes(), {}
    scenarios = {"wrong": add_up, "same launch": add_up, "raises": raise_before_a_collective}
    scenarios |= {"dies": die, "last": add_up}
    run_scenarios(outcomes, partial(run_ranks, 2), scenarios, check)
    assert list(outcomes) == list(scenarios)
    assert "a wrong result" in outcomes["wrong"]
    assert "on purpose" in outcomes["raises"]
    assert "rank 1: exited with 3" in outcomes["dies"]
    assert outcomes["same launch"] is outcomes["last"] is None
    assert processes["wrong"] == processes["same launch"] != processes["last"]
