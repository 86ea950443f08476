"""What each vendor's stack does differently from the simulator, and the engine must allow for."""

import gc
import mmap
import os
import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero.ops import AdamGroup, Chunk, SegmentTable, StepControl
from anyzero_cuda import affinity
from tests.offload.support import Offloading, tiers, use_small_chunks
from tests.support.models import LanguageModel
from tests.support.parity import (
    Recipe,
    adamw,
    assert_matches_reference,
    run_steps,
    train_each,
    weights_of,
)
from tests.vendors import cuda_host_build, cuda_stand_in, hpu_stand_in, mps_stand_in
from tests.vendors.cuda_kernel_checks import native
from tests.vendors.library import Nccl
from tests.vendors.stand_in import OnStandIn
from tests.zero.test_groups import Grouped

SHALLOW = partial(LanguageModel, depth=2)
IN_THE_BACKGROUND = Recipe(SHALLOW, extra_config={"checkpoint": {"background": True}})
IN_GROUPS = Grouped(SHALLOW, adamw, steps=2, key="mics_shard_size", size=1)
OFFLOADING = Offloading(SHALLOW, adamw, steps=2, offload=tiers("cpu", "cpu", ""))


@pytest.fixture
def cuda(tmp_path):
    return OnStandIn(tmp_path, cuda_stand_in.create)


@pytest.fixture
def mac(tmp_path):
    return OnStandIn(tmp_path, mps_stand_in.create, without=mps_stand_in.WITHOUT, devices=1)


@pytest.fixture
def lazy_gaudi(tmp_path):
    return OnStandIn(tmp_path, hpu_stand_in.create_lazy, without="fp64")


def test_the_kernels_allow_for_the_old_gpus_that_nvcc_12_builds_for():
    preprocess = [os.environ.get("CXX", "c++"), "-E", "-x", "c++", "-I", cuda_host_build.RUNTIME]
    source = cuda_host_build.SOURCES / "kernels.cu"
    subprocess.run([*preprocess, "-D__CUDA_ARCH__=500", source, "-o", os.devnull], check=True)


def barrier_first(accelerator, meeting, is_adopted):
    """As the second host of a job, whose ranks are fewer than its devices."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    os.environ.update(LOCAL_RANK=str(1 - rank))
    if is_adopted:
        dist.init_process_group("nccl", meeting, rank=rank, world_size=2)
    anyzero.init_distributed(init_method=meeting)
    (anyzero.comm if is_adopted else dist).barrier()
    return accelerator.current_device()


@pytest.mark.parametrize("is_adopted", [False, True])
def test_a_first_barrier_runs_on_the_ranks_own_gpu(cuda, tmp_path, is_adopted):
    assert cuda.run_ranks(2, barrier_first, (tmp_path / "again").as_uri(), is_adopted) == [1, 0]


def sum_in_a_group_of_its_members_making(accelerator):
    total = torch.ones(1, device=accelerator.current_device_name())
    if dist.get_rank() == 0:
        dist.all_reduce(total, group=dist.new_group([0], use_local_synchronization=True))
    dist.all_reduce(total)
    return total.item()


def test_a_script_makes_a_group_without_the_other_ranks(cuda):
    assert cuda.run_ranks(2, sum_in_a_group_of_its_members_making) == [2, 2]


def train_in_groups_on_two_of_three_ranks(accelerator):
    dist.group.WORLD.bound_device_id = accelerator.device(dist.get_rank())  # as `device_id=` does
    job, result = dist.new_group([0, 1]), None
    if dist.get_rank() < 2:
        model = IN_GROUPS.new_model()
        engine, *_ = anyzero.initialize(
            model=model, optimizer=adamw(model), config=IN_GROUPS.config(3), process_group=job
        )
        norms = run_steps(engine, range(IN_GROUPS.steps))
        assert engine.footprint().weights > 1.9 * engine.footprint().gradients, (
            "there are no groups"
        )
        result = [(weights_of(engine), norms)]
    dist.barrier()
    return result


def test_a_job_makes_its_groups_without_the_other_ranks_of_a_bound_world(cuda):
    *results, _ = cuda.run_ranks(3, train_in_groups_on_two_of_three_ranks)
    assert_matches_reference(IN_GROUPS, results)


def record_streams_in_a_step(accelerator):
    engine = Recipe(SHALLOW).new_engine(3)
    run_steps(engine, [0])
    by_the_engine = list(Nccl.recorded)
    anyzero.comm.all_reduce(torch.ones(1, device=engine.device), async_op=True).wait()
    return by_the_engine, Nccl.recorded


def test_no_collective_of_the_engine_brings_record_stream_back(cuda):
    assert cuda.run_ranks(2, record_streams_in_a_step) == [([], ["all_reduce"])] * 2


def pin_offloaded_state(accelerator):
    pinning = cuda_stand_in.Pinning(accelerator)
    recipe = replace(OFFLOADING, model=partial(LanguageModel, width=131, depth=2))
    engine = recipe.new_engine(3)
    norms = run_steps(engine, range(recipe.steps))
    result, planned = (weights_of(engine), norms), engine.footprint().host
    sizes = sorted(pinning.registered.values())
    assert pinning.cached_bytes < planned / 20
    assert planned <= sum(sizes) <= planned + len(sizes) * mmap.PAGESIZE + 2 * sizes[-1]
    engine.destroy()
    del engine
    gc.collect()
    assert not pinning.registered
    return recipe, [result]


def test_offload_pins_what_it_holds_and_no_power_of_two(cuda):
    [(recipe, results)] = cuda.run_ranks(1, pin_offloaded_state)
    assert_matches_reference(recipe, [results])


def pin_a_snapshot(accelerator, folder):
    pinning, engine = cuda_stand_in.Pinning(accelerator), IN_THE_BACKGROUND.new_engine(3)
    run_steps(engine, [0])
    saved = weights_of(engine)
    engine.save_checkpoint(folder)
    run_steps(engine, [1])
    engine.load_checkpoint(folder)
    torch.testing.assert_close(weights_of(engine), saved, rtol=0, atol=0)
    return len(pinning.registered)


def test_a_save_in_the_background_copies_to_pinned_memory(cuda, tmp_path):
    assert cuda.run_ranks(1, pin_a_snapshot, tmp_path / "saved") == [1]


def count_bindings(accelerator):
    bindings = []
    affinity.bind_near = bindings.append
    use_small_chunks()
    train_each(OFFLOADING, [3])
    return bindings


def test_a_rank_is_bound_to_its_cores_once(cuda):
    assert cuda.run_ranks(1, count_bindings, env={"ANYZERO_CUDA_BIND_CPUS": "1"}) == [[]]


def profile_ranges(accelerator):
    accelerator.range_push("before the profile")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        accelerator.range_push("inside")
        shown = list(accelerator.module.nvtx._open)
        accelerator.range_pop()
        accelerator.range_pop()
    return shown, [event.name for event in profile.events()]


def test_a_range_shows_in_the_vendors_profiler_and_in_torchs(cuda):
    assert cuda.run(profile_ranges) == (["before the profile", "inside"], ["inside"])


def step_on_rocm(accelerator):
    master, gradient, *state = (torch.full([9], x, device="sim") for x in (1.0, 1.0, 0.0, 0.0))
    control = StepControl(
        segments=SegmentTable([(0, 3, 0), (3, 6, 0), (6, 9, 0)], "sim"),
        steps=torch.tensor([1, 0, 1], dtype=torch.int32).to("sim"),
        scale=torch.ones(1, device="sim"),
        skip=torch.zeros(1, dtype=torch.bool, device="sim"),
    )
    chunk = Chunk(master=master, gradient=gradient, state=state)
    adam = native(accelerator, "AdamBuilder")
    with pytest.MonkeyPatch.context() as patch:
        for read in ("tolist", "item", "cpu", "__bool__"):
            patch.setattr(torch.Tensor, read, None)
        adam(chunk, control, [AdamGroup(lr=0.25, beta1=0.0, beta2=0.0, eps=0.0)])
    return master.tolist()


def test_rocms_step_does_not_wait_for_the_device(cuda):
    assert (
        cuda.run(step_on_rocm, env={"STAND_IN_BUILD": "hip"}) == [0.75] * 3 + [1] * 3 + [0.75] * 3
    )


def train_offloaded(accelerator):
    return train_each(OFFLOADING, [3])


@pytest.mark.parametrize("device", ["mac", "lazy_gaudi"])
def test_offload_keeps_to_one_thread_where_it_must(device, request):
    assert_matches_reference(
        OFFLOADING, request.getfixturevalue(device).run_ranks(1, train_offloaded)
    )


def train_around_offloaded_states(accelerator):
    engine = Recipe(SHALLOW, adamw).new_engine(3)
    norms, before = run_steps(engine, [0]), accelerator.memory_allocated()
    engine.offload_states()
    assert accelerator.memory_allocated() < before / 2
    engine.reload_states()
    norms += run_steps(engine, [1, 2])
    return [(weights_of(engine), norms)]


def test_states_are_offloaded_from_storages_that_cannot_be_resized(mac):
    assert_matches_reference(
        Recipe(SHALLOW, adamw), mac.run_ranks(1, train_around_offloaded_states)
    )


def sharded_as_it_is_built():
    with anyzero.zero.Init():
        return SHALLOW()


def cast_on_the_host():
    return SHALLOW().to(torch.float32)


def train_each_model(accelerator):
    models = (SHALLOW, sharded_as_it_is_built, cast_on_the_host)
    return [run for model in models for run in train_each(Recipe(model), [3])]


def test_lazy_gaudis_wrapper_of_parameters_is_kept_out(lazy_gaudi):
    assert_matches_reference(Recipe(SHALLOW), lazy_gaudi.run_ranks(1, train_each_model))
