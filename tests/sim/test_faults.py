"""Each misuse is reported, and the same code with its one missing line is not."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch

import anyzero_sim
from tests.sim.support import faults_of, on_sim, sim_env


def ones(size=8):
    return torch.ones(size, device="sim")


def side_stream(sim):
    side = sim.Stream()
    side.wait_stream(sim.current_stream())
    return side


def read_after_write(sim, careful):
    values, side = ones(), side_stream(sim)
    with sim.stream(side):
        values.mul_(2)
    if careful:
        sim.current_stream().wait_stream(side)
    values.sum()
    sim.synchronize()


def write_after_read(sim, careful):
    values, side = ones(), side_stream(sim)
    with sim.stream(side):
        values.sum()
    if careful:
        side.record_event().wait()
    values.zero_()
    sim.synchronize()


def event_recorded_too_soon(sim, careful):
    values, side = ones(), side_stream(sim)
    with sim.stream(side):
        early = side.record_event()
        values.mul_(2)
        late = side.record_event()
    sim.current_stream().wait_event(late if careful else early)
    values.sum()
    sim.synchronize()


def overlapping_slices(sim, careful):
    values, side = ones(), side_stream(sim)
    with sim.stream(side):
        values[:4].zero_()
    values[4 if careful else 3 :].zero_()
    sim.synchronize()


def wait_through_a_third_stream(sim, careful):
    values, first, second = ones(), side_stream(sim), side_stream(sim)
    with sim.stream(first):
        values.mul_(2)
    if careful:
        second.wait_stream(first)
    sim.current_stream().wait_stream(second)
    values.sum()
    sim.synchronize()


def host_waits_for_the_wrong_stream(sim, careful):
    values, side = ones(), side_stream(sim)
    with sim.stream(side):
        values.mul_(2)
    (side if careful else sim.current_stream()).synchronize()
    values.sum()
    sim.synchronize()


def dropped_without_record_stream(sim, careful):
    values, side = ones(), side_stream(sim)
    with sim.stream(side):
        values.sum()
    if careful:
        sim.record_stream(values, side)
    del values


def storage_shrunk_without_waiting(sim, careful):
    values, side = ones(), side_stream(sim)
    with sim.stream(side):
        values.sum()
    if careful:
        sim.current_stream().wait_stream(side)
    values.untyped_storage().resize_(0)


def new_memory_used_without_waiting(sim, careful):
    side = sim.Stream()
    ones().sum()  # a caching allocator would hand this memory out next
    fresh = torch.empty(8, device="sim")
    if careful:
        side.wait_stream(sim.current_stream())
    with sim.stream(side):
        fresh.zero_()
    sim.synchronize()


def download_read_by_an_operator(sim, careful):
    host = sim.allocate_pinned([8], torch.float32).copy_(ones(), non_blocking=True)
    if careful:
        sim.current_stream().record_event().synchronize()
    assert bool(host.sum() == 8) == careful


def download_read_as_a_list(sim, careful):
    host = ones().to("cpu", non_blocking=True)
    if careful:
        sim.synchronize()
    assert (host.tolist() == [1] * 8) == careful


def upload_source_overwritten(sim, careful):
    host = sim.pin_memory(torch.ones(8))
    host.to("sim", non_blocking=True)
    host.sum()
    if careful:
        sim.synchronize()
    host.fill_(1)


def upload_source_overwritten_through_a_pointer(sim, careful):
    host = sim.pin_memory(torch.ones(8))
    host.to("sim", non_blocking=True)
    if careful:
        sim.synchronize()
    ctypes.memset(host.data_ptr(), 0, 4)
    sim.synchronize()


def download_uploaded_on_another_stream(sim, careful):
    side, host = sim.Stream(), ones().to("cpu", non_blocking=True)
    if careful:
        side.wait_stream(sim.current_stream())
    with sim.stream(side):
        assert host.to("sim", non_blocking=True).tolist() == [1] * 8


MISUSES = {
    read_after_write: "Missing wait: aten::sum on the default stream of sim:0 reads",
    write_after_read: "Missing wait: aten::zero_ on the default stream of sim:0 writes",
    event_recorded_too_soon: "Missing wait",
    overlapping_slices: "Missing wait",
    wait_through_a_third_stream: "Missing wait",
    host_waits_for_the_wrong_stream: "Missing wait",
    dropped_without_record_stream: "Freed while in use: aten::sum on stream 1",
    storage_shrunk_without_waiting: "Freed while in use: aten::sum on stream 1",
    new_memory_used_without_waiting: "Reused while in use: aten::zero_ on stream 1",
    download_read_by_an_operator: "Early read: aten::sum on the host",
    download_read_as_a_list: "Early read: tolist or numpy on the host",
    upload_source_overwritten: "Early write: aten::fill_ on the host",
    upload_source_overwritten_through_a_pointer: "Early write: the source of",
    download_uploaded_on_another_stream: "Missing wait: a non-blocking upload on stream 1",
}


def carefully_and_then_not(sim, misuse):
    misuse(sim, careful=True)
    assert anyzero_sim.take_faults() == []
    misuse(sim, careful=False)


@pytest.mark.parametrize("misuse", MISUSES, ids=lambda misuse: misuse.__name__)
def test_a_misuse_is_reported_and_its_correct_twin_is_not(misuse):
    (fault,) = faults_of(carefully_and_then_not, misuse)
    assert fault.replace("stream 2", "stream 1").startswith(MISUSES[misuse])


def read_on_two_streams(sim):
    values, side = ones(), side_stream(sim)
    with sim.stream(side):
        values.sum()
    values.sum()
    sim.synchronize()


def test_two_streams_may_read_at_once():
    assert faults_of(read_on_two_streams) == []


def backward_through_a_side_stream(sim):
    weights, side = ones().requires_grad_(), side_stream(sim)
    seen = []
    with sim.stream(side):
        doubled = weights * 2
        doubled.register_hook(lambda _: seen.append(sim.current_stream() == side))
    sim.current_stream().wait_stream(side)
    doubled.sum().backward()
    return seen, weights.grad.tolist()


def test_backward_runs_on_the_streams_of_forward():
    assert on_sim(backward_through_a_side_stream) == ([True], [2] * 8)


def mix_devices(sim):
    values = ones()
    mixtures = [
        lambda: values + torch.ones(8),
        lambda: torch.ones(8).add_(values),
        lambda: torch.tensor(1.0).add_(values[0]),
        lambda: values + torch.ones(8, device="sim:1"),
        lambda: torch.cat([values, torch.ones(8)]),
        lambda: torch.nn.Linear(8, 2).to("sim")(torch.ones(3, 8)),
        lambda: torch.nn.Embedding(8, 2).to("sim")(torch.tensor([1])),
    ]
    for mixture in mixtures:
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            mixture()
    with pytest.raises(TypeError, match="can't convert sim:0"):
        values.numpy()
    return (values * torch.tensor(3.0))[torch.tensor([0, 1])].to("sim:1").tolist()


def test_only_scalars_and_indices_may_come_from_another_device():
    assert on_sim(mix_devices) == [3, 3]


def use_freed_storage(sim):
    values = ones()
    values.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="Illegal memory access: aten::sum reads"):
        values.sum()
    values.untyped_storage().resize_(32)
    return values.isnan().tolist()


def test_freed_memory_cannot_be_used_and_new_memory_holds_nan():
    assert on_sim(use_freed_storage) == [True] * 8


def take_twice(sim):
    for _ in range(3):
        download_read_as_a_list(sim, careful=False)
    return len(anyzero_sim.take_faults()), anyzero_sim.take_faults()


def test_a_repeated_fault_is_listed_once_and_taking_clears_it():
    assert on_sim(take_twice) == (1, [])


def test_a_fault_that_is_never_taken_is_a_warning_at_exit():
    script = (
        "import anyzero, torch; anyzero.get_accelerator(); "
        "torch.ones(1, device='sim').to('cpu', non_blocking=True).item()"
    )
    env = {name: value for name, value in (os.environ | sim_env()).items() if value is not None}
    ended = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert ended.returncode == 0
    assert "take_faults() never collected:\n  Early read" in ended.stderr
