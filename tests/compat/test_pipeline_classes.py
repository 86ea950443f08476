"""DeepSpeed's topologies, partitions and schedules. The expected values are DeepSpeed's own."""

import pytest

from anyzero.runtime.pipe import schedule
from anyzero.runtime.pipe.topology import PipeModelDataParallelTopology, ProcessTopology
from anyzero.runtime.utils import partition_balanced


def test_a_topology_fills_its_last_axis_fastest():
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=3)
    assert topology.get_rank(pipe=1, data=1, model=0) == 8
    assert topology.get_coord(5)._asdict() == {"pipe": 0, "data": 2, "model": 1}
    assert topology.get_axis_comm_lists("data") == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]
    assert topology.filter_match(pipe=1, model=1) == [7, 9, 11]
    assert topology.get_rank_repr(7) == "model_01"
    assert (topology.get_dim("other"), topology.get_axis_comm_lists("other")) == (0, [])


def test_a_topology_refuses_places_that_it_lacks():
    topology = ProcessTopology(["x", "y"], [2, 3])
    with pytest.raises(ValueError, match="filter_match"):
        topology.get_rank(x=0)
    with pytest.raises(ValueError, match="no rank 6"):
        topology.get_coord(6)


@pytest.mark.parametrize(
    ("weights", "parts", "bounds"),
    [
        ([1] * 8, 4, [0, 2, 4, 6, 8]),
        ([0, 1, 0, 1, 0, 1, 0], 3, [0, 3, 5, 7]),
        ([100, 1, 1, 1, 100], 3, [0, 1, 4, 5]),
        ([5, 5], 3, [0, 1, 2, 2]),
    ],
)
def test_balanced_partitions(weights, parts, bounds):
    assert partition_balanced(weights, parts) == bounds


def test_the_steps_of_a_middle_stage():
    steps = schedule.TrainSchedule(micro_batches=2, stages=3, stage_id=1)
    assert [" ".join(f"{i.name}{i.kwargs.get('buffer_id', '')}" for i in s) for s in steps] == [
        "",
        "RecvActivation0 ForwardPass0",
        "SendActivation0",
        "RecvActivation1 ForwardPass1",
        "RecvGrad0 SendActivation1 BackwardPass0",
        "SendGrad0",
        "RecvGrad1 BackwardPass1",
        "SendGrad1 ReduceTiedGrads ReduceGrads OptimizerStep",
    ]


@pytest.mark.parametrize("kind", ["TrainSchedule", "InferenceSchedule", "DualPipeVSchedule"])
def test_each_micro_batch_is_run_and_each_send_is_received(kind):
    ranks, micro_batches = 3, 7
    stages = 2 * ranks if kind == "DualPipeVSchedule" else ranks
    schedules = [getattr(schedule, kind)(micro_batches, ranks, rank) for rank in range(ranks)]
    names = [instruction.name for steps in schedules for step in steps for instruction in step]
    backward = kind != "InferenceSchedule"
    assert names.count("ForwardPass") == stages * micro_batches
    assert names.count("BackwardPass") == stages * micro_batches * backward
    crossings = (ranks - 1) * stages // ranks * micro_batches
    assert names.count("SendActivation") == names.count("RecvActivation") == crossings
    assert names.count("SendGrad") == names.count("RecvGrad") == crossings * backward
