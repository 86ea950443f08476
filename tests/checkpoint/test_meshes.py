"""A checkpoint of a split model has the unsplit one, and any mesh loads what any other saved."""

import itertools
import json
import random
import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist

from anyzero.checkpoint.format.reader import Reader
from anyzero.mesh.generators import Generator, register_generator
from anyzero.utils import safe_get_full_optimizer_state, zero_to_fp32
from tests.checkpoint.boxed_model import (
    adamw,
    assert_same_state,
    new_engine,
    reference,
    train,
    trained,
)
from tests.checkpoint.models import ADAMW
from tests.checkpoint.support import MANIFEST, assert_identical, on_rank_zero, refusal, skip_syncs
from tests.support.parity import weights_of
from tests.support.scenarios import run_scenarios
from tests.support.setups import run_on

DP, TP, EP = {"dp": 4}, {"tp": 4}, {"dp": 4, "ep": 4}
DP_TP, DP_EP, ALL = {"dp": 2, "tp": 2}, {"dp": 4, "ep": 2}, {"dp": 2, "tp": 2, "ep": 2}
MESHES = [DP, TP, EP, DP_TP, DP_EP, ALL, {"tp": 2, "dp": 2}]


def nadam(model):
    return torch.optim.NAdam(trained(model), **ADAMW)


def adafactor(model):
    return torch.optim.Adafactor(trained(model), lr=0.05)


def adafactor_with_momentum(model):
    """Its momentum has the parameter's shape, and its other state has not."""
    from transformers.optimization import Adafactor

    return Adafactor(trained(model), lr=0.05, beta1=0.9, relative_step=False)


def assert_follows_reference(engine, optimizer=adamw):
    state = engine._consolidated_16bit_state_dict()
    if dist.get_rank() == 0:
        assert_same_state(state, reference(engine.global_steps, optimizer).state_dict())


def move_between(folder, route, optimizer=adamw):
    """Each mesh and stage trains for a step from what the one before it saved."""
    skip_syncs()
    for index, (sizes, stage) in enumerate(route):
        engine = new_engine(sizes, stage, optimizer, seed=index)
        if index:
            assert engine.load_checkpoint(folder)[1] == {"index": index - 1}
        train(engine, 1).save_checkpoint(folder, client_state={"index": index})
        engine.destroy()
    saved = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder)
    assert_same_state(saved, reference(len(route), optimizer).state_dict())


def local_state(engine):
    model = engine.module
    buffers = {name: buffer.cpu().clone() for name, buffer in model.named_buffers()}
    moment = safe_get_full_optimizer_state(model.block.fused, "exp_avg").cpu()
    return [weights_of(engine), buffers, moment, model.solo.calls, torch.rand(2)]


def resume_exactly(folder, sizes, stage, **config):
    """With dropout, and with buffers that differ between the data ranks."""
    skip_syncs()
    engines = [new_engine(sizes, stage, seed=seed, **config) for seed in (0, 1)]
    for engine in engines:
        engine.module.dropout.p = 0.3
    first, second = engines
    torch.manual_seed(first.dp_rank)
    train(first, 2).save_checkpoint(folder)
    expected = local_state(train(first, 2))
    first.wait_for_checkpoint()
    second.load_checkpoint(folder)
    assert_identical(local_state(train(second, 2)), expected)


def test_a_run_moves_between_meshes_and_resumes_exactly_on_its_own(subtests, tmp_path):
    route = [(DP, 1), (TP, 0), (ALL, 3), (EP, 2), (DP_TP, 1), (DP, 3)]
    scenarios = {
        "moving": partial(move_between, tmp_path / "a", route),
        "exactly": partial(resume_exactly, tmp_path / "b", ALL, 3, checkpoint={"background": True}),
    }
    run_scenarios(subtests, partial(run_on, "shm", 4), scenarios)


def each_byte_is_written_once_and_read_where_it_is_needed(folder):
    for stage in (0, 1, 3):
        train(new_engine(DP_TP, stage), 1).save_checkpoint(folder, tag=stage)
        manifest = Reader.open(folder).manifest
        stored = sum(p.stop - p.start for file in manifest.files.values() for p in file.pieces)
        assert stored == sum(tensor.numel for tensor in manifest.tensors.values())
    read, original = [], Reader._read

    def noting(self, piece, start, stop):
        read.append((piece.tensor, piece.stop - piece.start))
        return original(self, piece, start, stop)

    Reader._read = noting
    try:
        new_engine(TP, 1).load_checkpoint(folder)
    finally:
        Reader._read = original
    assert any(name == "weights/solo.weight" for name, _ in read) == (dist.get_rank() == 3)
    rows = sum(count for name, count in read if name == "weights/block.fused") // 6
    assert 0 < rows <= 8  # of the 14, no more than the one saved box that has its own


def each_host_keeps_what_its_ranks_need(folder):
    host = folder / f"host{dist.get_rank() // 2}"
    resume_exactly(host, DP_TP, 1, checkpoint={"use_node_local_storage": True})
    assert "own disk" in refusal(new_engine(TP, 1).load_checkpoint, host)
    for name in ("host1", "host0"):
        on_rank_zero(partial(shutil.copytree, folder / name, folder / "all", dirs_exist_ok=True))
    new_engine(TP, 1).load_checkpoint(folder / "all")


def frozen_parameters_can_be_left_out(folder):
    train(new_engine(TP, 3), 1).save_checkpoint(folder, exclude_frozen_parameters=True)
    assert "weights/block.frozen" not in Reader.open(folder).manifest.tensors
    engine = new_engine(DP_TP, 2)
    engine.load_checkpoint(folder)
    assert_follows_reference(train(engine, 1))


def a_custom_function_loads_unsplit_tensors(folder):
    def load(src, dst):
        assert src["block.fused"].shape == dst.block.fused.shape == (14, 6)
        dst.load_state_dict(src)

    train(new_engine(TP, 1), 1).save_checkpoint(folder)
    engine = new_engine(ALL, 3, seed=1)
    engine.load_checkpoint(folder, custom_load_fn=load)
    assert_follows_reference(train(engine, 1))


def a_split_buffer_of_another_shape_is_refused(folder):
    engine = new_engine(DP, 1)
    engine.module.block.running = torch.zeros(2, 4)  # which is the shape of rank 0's box
    engine.save_checkpoint(folder)
    said = refusal(new_engine(DP_TP, 1).load_checkpoint, folder)
    assert "block.running is [2, 4] there and [2, 7] here" in said


def from_every_rank(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


def generators_go_by_coordinates(folder):
    def start(sizes, seed):
        """torch's is alike along tp. The model's own is different on every rank."""
        engine, own = new_engine(sizes, 1), random.Random(seed + dist.get_rank())
        register_generator("own", Generator(own.getstate, own.setstate), engine.module.block)
        torch.manual_seed(seed + engine.dp_rank)
        return engine, lambda: from_every_rank((torch.rand(()).item(), own.random()))

    engine, draw = start(DP, 10)
    engine.save_checkpoint(folder, tag="unsplit")
    (a, w), (b, x), *_ = draw()
    engine, draw = start(DP_TP, 20)
    engine.load_checkpoint(folder)
    engine.save_checkpoint(folder, tag="split")
    usual, own = zip(*(drawn := draw()), strict=True)
    assert usual == (a, a, b, b) and own[::2] == (w, x) and len(set(own)) == 4
    engine, draw = start({"tp": 2, "dp": 2}, 30)
    engine.load_checkpoint(folder)
    assert draw() == [drawn[rank] for rank in (0, 2, 1, 3)]
    engine, draw = start(TP, 40)
    engine.load_checkpoint(folder)
    usual, wider = zip(*draw(), strict=True)
    assert usual == (a,) * 4 and wider[:2] == own[:2] and len(set(wider)) == 4


def only_a_split_model_needs_version_2(folder):
    for sizes, version in [(DP, 1), ({"dp": 2, "sp": 2}, 1), (DP_EP, 2)]:
        new_engine(sizes, 3).save_checkpoint(folder, tag="tag")
        assert json.loads((folder / "tag" / MANIFEST).read_text())["version"] == version
        dist.barrier()


def test_the_options_of_a_save_and_a_load_know_of_boxes(subtests, tmp_path):
    nvme = {"device": "nvme", "nvme_path": str(tmp_path / "nvme")}
    on_nvme = {
        "zero": {"offload_optimizer": nvme, "offload_param": nvme},
        "bf16": {"enabled": True},
    }
    route = [(DP_TP, 0), (DP, 2), (ALL, 3), (TP, 1)]
    scenarios = {
        function.__name__: partial(function, tmp_path / function.__name__)
        for function in (
            each_byte_is_written_once_and_read_where_it_is_needed,
            each_host_keeps_what_its_ranks_need,
            frozen_parameters_can_be_left_out,
            a_custom_function_loads_unsplit_tensors,
            a_split_buffer_of_another_shape_is_refused,
            generators_go_by_coordinates,
            only_a_split_model_needs_version_2,
        )
    }
    scenarios["nvme"] = partial(resume_exactly, tmp_path / "a", DP_TP, 3, **on_nvme)
    scenarios["stage 0"] = partial(resume_exactly, tmp_path / "b", ALL, 0)
    for optimizer in (nadam, adafactor):
        name = optimizer.__name__
        scenarios[name] = partial(move_between, tmp_path / name, route, optimizer)
    run_scenarios(subtests, partial(run_on, "gloo", 4), scenarios)


def test_on_a_device_with_streams(subtests, tmp_path):
    two, offloaded = {"tp": 2}, {"zero": {"offload_optimizer": {"device": "cpu"}}}
    scenarios = {
        "moving": partial(move_between, tmp_path / "a", [(two, 3), ({"dp": 2, "ep": 2}, 1)]),
        "exactly": partial(resume_exactly, tmp_path / "b", two, 2, **offloaded),
    }
    run_scenarios(subtests, partial(run_on, "sim", 2), scenarios)


@pytest.mark.sweep
def test_every_mesh_loads_what_every_other_saved(subtests, tmp_path):
    pytest.importorskip("transformers")
    stages, scenarios = itertools.cycle([0, 1, 2, 3, 3, 1, 0]), {}
    for index, sizes in enumerate(MESHES):
        route = [(each, next(stages)) for other in MESHES[index:] for each in (sizes, other)]
        route.append((sizes, next(stages)))
        scenarios[str(sizes)] = partial(move_between, tmp_path / str(index), route)
    route = [(TP, 1), (DP, 3), (ALL, 0), (EP, 3)]
    scenarios["momentum"] = partial(move_between, tmp_path / "m", route, adafactor_with_momentum)
    run_scenarios(subtests, partial(run_on, "shm", 4), scenarios, timeout=600)
