"""The simulator is a whole torch device: memory, generators, events, graphs and models."""

import copy
import io
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyzero
from tests.sim.support import faults_of, on_sim, on_sim_ranks, synchronisations_in
from tests.support.ranks import run_alone


def test_the_plugin_does_not_import_torch():
    script = (
        "import sys, anyzero_sim.plugin as plugin; "
        "assert plugin.anyzero_backend().count_devices() and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def selected():
    return anyzero.get_accelerator().device_name(), hasattr(torch, "sim")


def test_it_is_selected_only_by_name():
    name, is_registered = run_alone(selected, env={"DS_ACCELERATOR": None})
    assert name != "sim" and not is_registered


def place_a_tensor(sim):
    values = torch.ones(3, device="sim")
    return str(values.device), [sim.memory_allocated(index) for index in range(4)]


def test_each_local_rank_has_a_device_of_its_own():
    results, _ = on_sim_ranks(2, place_a_tensor)
    assert results == (("sim:0", [12, 0, 0, 0]), ("sim:1", [0, 12, 0, 0]))


def select_the_local_rank():
    sim = anyzero.get_accelerator()
    sim.set_device(11)
    with pytest.raises(RuntimeError, match="There is no device sim:12"):
        sim.set_device(12)
    return sim.current_device_name()


def test_there_are_as_many_devices_as_local_ranks():
    env = {"DS_ACCELERATOR": "sim", "LOCAL_WORLD_SIZE": "12"}
    assert run_alone(select_the_local_rank, env=env) == "sim:11"


def fill_the_device(sim):
    def figures():
        return sim.memory_allocated(), sim.max_memory_allocated(), sim.available_memory()

    assert sim.total_memory() == 1000
    first = torch.empty(150, device="sim")
    second = first[:50] + 1
    assert figures() == (800, 800, 200)
    for too_much in (first.clone, first.neg, partial(second.untyped_storage().resize_, 204)):
        with pytest.raises(torch.OutOfMemoryError, match="200 of its 1000 are free"):
            too_much()
    first.untyped_storage().resize_(0)
    assert figures() == (200, 800, 800)
    sim.reset_peak_memory_stats()
    del second, too_much
    assert figures() == (0, 200, 1000)
    assert sim.memory_stats()["num_ooms"] == 3
    torch.empty(250, device="sim")


def test_memory_is_counted_to_the_byte_and_runs_out():
    on_sim(fill_the_device, capacity=1000)


def draw(sim):
    def sample():
        values = nn.functional.dropout(torch.rand(64, device="sim"), 0.5)
        return values.tolist() + torch.randperm(9, device="sim").tolist()

    torch.manual_seed(5)
    host_state, state = torch.get_rng_state(), sim.get_rng_state()
    first, second = sample(), sample()
    assert first != second and sim.initial_seed() == 5
    assert torch.equal(torch.get_rng_state(), host_state)
    sim.set_rng_state(state)
    torch.rand(3), torch.rand(3, device="sim:1")
    torch.rand(3, device="sim", generator=torch.Generator("sim"))
    assert sample() == first
    with pytest.raises(RuntimeError, match="Expected a 'sim' device type for generator"):
        torch.rand(3, device="sim", generator=torch.Generator())


def test_each_device_has_its_own_restorable_generator():
    on_sim(draw)


def time_a_pause(sim):
    start, end = sim.Event(enable_timing=True), sim.Event(enable_timing=True)
    start.record()
    time.sleep(0.02)
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def test_events_time_in_milliseconds():
    assert 20 <= on_sim(time_a_pause) < 5000


def count_synchronisations(sim):
    values, pageable = torch.ones(4, device="sim"), torch.ones(4)
    source, destination = sim.pin_memory(pageable), sim.pin_memory(pageable)
    assert sim.is_pinned(source[1:]) and not sim.is_pinned(pageable)
    index = values.long()
    waiting = {
        "item": lambda: values[0].item(),
        "tolist": values.tolist,
        "truth": lambda: bool(values.any()),
        "equal": lambda: torch.equal(values, values),
        "nonzero": values.nonzero,
        "mask": lambda: values[values > 0],
        "host indices": lambda: values[torch.tensor([0])],
        "literal": lambda: torch.tensor([1], device="sim"),
        "download": lambda: destination.copy_(values),
        "upload": lambda: values.copy_(source),
        "pageable download": lambda: pageable.copy_(values, non_blocking=True),
        "pageable upload": lambda: values.copy_(pageable, non_blocking=True),
        "device": sim.synchronize,
        "stream": sim.current_stream().synchronize,
        "event": lambda: sim.current_stream().record_event().synchronize(),
    }
    not_waiting = {
        "compute": lambda: (values * 2).sum().half().clone(),
        "device indices": lambda: values[index],
        "pinned download": lambda: destination.copy_(values, non_blocking=True),
        "pinned upload": lambda: values.copy_(source, non_blocking=True),
        "stream wait": lambda: sim.Stream().wait_stream(sim.current_stream()),
        "polling": lambda: sim.current_stream().record_event().query(),
    }
    counts = {name: synchronisations_in(act) for name, act in (waiting | not_waiting).items()}
    assert counts == dict.fromkeys(waiting, 1) | dict.fromkeys(not_waiting, 0)


def test_the_host_waits_where_it_would_for_cuda():
    on_sim(count_synchronisations)


def capture_and_replay(sim, use_a_stream):
    inputs, total = torch.ones(3, device="sim"), torch.zeros(3, device="sim")
    graph = sim.create_graph()
    with sim.capture_to_graph(graph, stream=sim.Stream() if use_a_stream else None):
        assert sim.is_current_stream_capturing()
        outputs = (inputs * 2).half() + 1
        total += outputs
    assert not sim.is_current_stream_capturing()
    assert total.tolist() == [0] * 3 and outputs.isnan().all()
    sim.replay_graph(graph)
    inputs.fill_(4)
    sim.replay_graph(graph)
    assert (outputs.tolist(), total.tolist()) == ([9] * 3, [12] * 3)

    with (
        pytest.raises(RuntimeError, match="being captured"),
        sim.capture_to_graph(graph := sim.create_graph()),
    ):
        inputs.sum().item()
    with pytest.raises(RuntimeError, match="holds no capture"):
        sim.replay_graph(graph)
    del outputs
    assert sim.memory_allocated() == inputs.nbytes + total.nbytes


@pytest.mark.parametrize("use_a_stream", [False, True])
def test_a_graph_runs_only_when_it_is_replayed(use_a_stream):
    on_sim(capture_and_replay, use_a_stream)


def replay_without_waiting(sim):
    values, graph = torch.ones(3, device="sim"), sim.create_graph()
    with sim.capture_to_graph(graph):
        values.add_(1)
    with sim.stream(sim.Stream()):
        sim.replay_graph(graph)
    values.tolist()
    sim.synchronize()


def test_a_replay_can_race():
    (fault,) = faults_of(replay_without_waiting)
    assert "memory that aten::add_ on stream 1 of sim:0 writes" in fault


def capture_batch_norm(sim):
    norm, inputs = nn.BatchNorm1d(2, momentum=0.5).to("sim"), torch.ones(4, 2, device="sim")
    with sim.capture_to_graph(graph := sim.create_graph()):
        norm(inputs)
    sim.replay_graph(graph)
    return norm.running_mean.tolist()


def test_capturing_leaves_running_statistics_alone():
    assert on_sim(capture_batch_norm) == [0.5, 0.5]


def fail_in_backward(sim):
    def refuse(gradient):
        raise KeyError("from the hook")

    weights = torch.ones(3, device="sim", requires_grad=True)
    with weights.register_hook(refuse), pytest.raises(KeyError, match="from the hook"):
        weights.sum().backward()
    weights.sum().backward()
    return weights.grad.tolist()


def test_an_exception_in_a_backward_hook_propagates():
    assert on_sim(fail_in_backward) == [1, 1, 1]


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.head.weight = self.embed.weight
        self.local = nn.Sequential(
            nn.Conv1d(5, 6, 3, padding=1), nn.BatchNorm1d(6), nn.ReLU(), nn.GroupNorm(2, 6)
        )
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)

    def forward(self, tokens):
        hidden = checkpoint(self.attention, self.local(self.embed(tokens)), use_reentrant=False)
        return nn.functional.cross_entropy(self.head(hidden.mean(1)), tokens[:, 0])


def train_on_both(sim):
    torch.manual_seed(0)
    original, tokens = Assorted(), torch.randint(11, (4, 5))
    losses = {}
    for device in ("cpu", "sim"):
        model = copy.deepcopy(copy.deepcopy(original).to(device))
        assert model.head.weight is model.embed.weight
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, fused=True)
        for _ in range(3):
            (loss := model(tokens.to(device))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.setdefault(device, []).append(loss.item())
    torch.testing.assert_close(losses["sim"], losses["cpu"], rtol=1e-4, atol=0)

    torch.save(model.head.weight, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()))
    assert loaded.device.type == "sim" and torch.equal(loaded, model.head.weight)


def test_plain_pytorch_trains_as_on_the_cpu():
    on_sim(train_on_both)


def resize_outputs(sim):
    values, result = torch.tensor([3.0, 1.0, 2.0], device="sim"), torch.empty(0, device="sim")
    assert torch.cat([values, values], out=result) is result
    with pytest.raises(RuntimeError, match="single memory location"):
        values[1:].add_(values[:2])
    return result.resize_(7)[:6].tolist(), str(result.set_().device)


def test_outputs_grow_and_overlapping_arguments_are_refused():
    assert on_sim(resize_outputs) == ([3, 1, 2] * 2, "sim:0")
