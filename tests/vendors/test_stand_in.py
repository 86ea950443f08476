"""The stand-in machinery notices what it is there to notice."""

from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from anyzero.accelerator import Accelerator
from tests.vendors.stand_in import OnStandIn, departures, offer_library, simulator


class Acme(Accelerator):
    def collectives_library(self):
        return "nccl"


class Forgetful(Acme):
    def record_stream(self, tensor, stream): ...


def create_acme(library="nccl", accelerator=Acme):
    module = simulator()
    offer_library(library)
    return accelerator("sim", module)


def create_with_another_library():
    return create_acme(library="xccl")


def create_forgetful():
    return create_acme(accelerator=Forgetful)


def reduce_without_waiting(accelerator):
    values = torch.ones(3, device="sim")
    work = dist.all_reduce(values, async_op=True)
    values.sum()
    work.wait()


def test_a_backend_that_names_the_wrong_library_cannot_start(tmp_path):
    with pytest.raises(AssertionError, match="Unknown backend type nccl"):
        OnStandIn(tmp_path, create_with_another_library).assert_trains(ranks=1)


def test_a_collective_that_is_not_awaited_is_a_fault(tmp_path):
    with pytest.raises(AssertionError, match="Missing wait"):
        OnStandIn(tmp_path, create_acme).run_ranks(1, reduce_without_waiting)


def test_the_kit_hears_of_the_faults_of_a_backend_that_cannot_report_any(tmp_path):
    with pytest.raises(AssertionError, match="the device reported a fault"):
        OnStandIn(tmp_path, create_forgetful).conform(ranks=1, only=("streams",))


def test_invented_names_and_signatures_are_departures():
    real = SimpleNamespace(synchronize=lambda: None, count=lambda: 1, ranges=ModuleType("ranges"))
    stand_in = SimpleNamespace(
        synchronize=lambda device=None: None,
        count=lambda: 4,
        empty_cache=lambda: None,
        ranges=SimpleNamespace(push=print),
    )
    assert [line.split()[0] for line in departures(stand_in, real)] == [
        "empty_cache",
        "ranges.push",
        "synchronize",
    ]
