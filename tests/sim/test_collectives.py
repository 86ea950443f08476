"""Collectives on the device: its own, which are work on a stream, and those staged by the host."""

import pytest
import torch
import torch.distributed as dist

import anyzero_sim
from anyzero.comm import Reduction
from tests.sim.support import on_sim_ranks


def every_collective(sim):
    collectives, rank, ranks = sim.create_collectives(), dist.get_rank(), dist.get_world_size()

    def mine():
        return torch.arange(float(ranks), device="sim") + 10 * rank

    before = anyzero_sim.host_synchronisations()
    results = {name: mine() for name in ("gathered", "sum", "max", "broadcast", "swapped", "ring")}
    results["scattered"], sent = mine()[:1], mine()
    handles = [
        collectives.all_gather(results["gathered"], results["gathered"][rank : rank + 1]),
        collectives.reduce_scatter(results["scattered"], sent),
        collectives.all_reduce(results["sum"]),
        collectives.all_reduce(results["max"], reduction=Reduction.MAX),
        collectives.broadcast(results["broadcast"], 1),
        collectives.all_to_all(results["swapped"], sent),
        collectives.receive(results["ring"], (rank - 1) % ranks),
        collectives.send(sent, (rank + 1) % ranks),
    ]
    for handle in handles:
        handle.wait()
    waits = anyzero_sim.host_synchronisations() - before
    collectives.barrier().wait()
    collectives.close()
    return {name: result.tolist() for name, result in results.items()}, waits


@pytest.mark.parametrize("without", [None, "collectives", "all"])
def test_results_are_right_and_only_staging_holds_up_the_host(without):
    outcomes, faults = on_sim_ranks(3, every_collective, without=without)
    assert faults == ([], [], [])
    for rank, (results, waits) in enumerate(outcomes):
        assert results == {
            "gathered": [0, 11, 22],
            "scattered": [30 + 3 * rank],
            "sum": [30, 33, 36],
            "max": [20, 21, 22],
            "broadcast": [10, 11, 12],
            "swapped": [rank, 10 + rank, 20 + rank],
            "ring": [10 * ((rank - 1) % 3) + i for i in range(3)],
        }
        assert (waits > 0) == bool(without)


def reduce_on_a_side_stream(sim, omitted):
    collectives, side, values = sim.create_collectives(), sim.Stream(), torch.ones(4, device="sim")
    if omitted != "before":
        side.wait_stream(sim.current_stream())
    with sim.stream(side):
        handle = collectives.all_reduce(values)
    if omitted != "after":
        handle.wait()
    assert values.tolist() == [2] * 4
    sim.synchronize()


@pytest.mark.parametrize("omitted", [None, "before", "after"])
def test_the_race_detector_sees_a_collective(omitted):
    _, faults = on_sim_ranks(2, reduce_on_a_side_stream, omitted)
    for on_rank in faults:
        assert bool(on_rank) == bool(omitted)
        assert all("the all-reduce on stream 1" in fault for fault in on_rank)


def reduce_from_elsewhere(sim):
    for device in ("cpu", "sim:2"):
        with pytest.raises(RuntimeError, match="Expected a tensor on sim:0 for the all-reduce"):
            sim.create_collectives().all_reduce(torch.ones(2, device=device))


def test_a_tensor_on_another_device_is_refused():
    on_sim_ranks(1, reduce_from_elsewhere)


def touch_messages_in_flight(sim):
    collectives, peer = sim.create_collectives(), 1 - dist.get_rank()
    sent, received = torch.ones(4, device="sim"), torch.zeros(4, device="sim")
    collectives.all_reduce(sent).wait()
    before, faults = anyzero_sim.host_synchronisations(), []
    for touch in (sent.sum, sent.zero_, received.sum):
        handle = collectives.send_and_receive([(sent, peer)], [(received, peer)])
        touch()
        handle.wait()
        faults.append(" ".join(sim.take_faults()))
    return faults, anyzero_sim.host_synchronisations() - before


def test_the_race_detector_sees_a_batch_whose_tensors_are_touched_before_the_wait():
    for (reading_sent, writing_sent, reading_received), waits in next(
        on_sim_ranks(2, touch_messages_in_flight)
    ):
        assert (reading_sent, waits) == ("", 0)
        assert "the send" in writing_sent
        assert "the receive" in reading_received
