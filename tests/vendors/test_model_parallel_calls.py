"""Model parallelism's collectives on stand-ins for the vendors' libraries, whose sends block."""

import pytest
import torch
import torch.distributed as dist

from tests.comm.test_messages import every_rank_sends_to_every_rank
from tests.parallel import test_communication as communication
from tests.sim.support import synchronisations_in
from tests.vendors import cuda_stand_in, hpu_stand_in
from tests.vendors.stand_in import OnStandIn


def _make_each_call(accelerator):
    every_rank_sends_to_every_rank()
    communication.exchanging()
    communication.recomputation_that_stops_before_the_wait()

    group, ones = communication.communicator(), [1] * dist.get_world_size()
    x = torch.ones(group.size, device=accelerator.current_device_name(), requires_grad=True)

    def without_reading_a_value():
        rows = group.start_exchange(group.exchange(group.copy_in(x), ones, ones), ones, ones)()
        group.sum(group.gather(group.sum_scatter(rows, 0, ones), 0, ones)).sum().backward()
        sends = [(x, (group.rank + 1) % group.size)]
        receives = [(torch.empty_like(x), (group.rank - 1) % group.size)]
        group.collectives.send_and_receive(sends, receives).wait()

    return synchronisations_in(without_reading_a_value)


@pytest.mark.parametrize("stand_in", [cuda_stand_in, hpu_stand_in], ids=["nccl", "hccl"])
def test_the_calls_are_right_and_the_host_never_waits(tmp_path, stand_in):
    backend = OnStandIn(tmp_path, stand_in.create, env={"HABANA_VISIBLE_MODULES": None})
    assert backend.run_ranks(communication.RANKS, _make_each_call) == [0] * communication.RANKS
