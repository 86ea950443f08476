"""The backend that DS_ACCELERATOR names, on one real device. Nothing is skipped for want of it."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist

import anyzero
from anyzero import conformance
from anyzero.errors import AcceleratorError
from anyzero.hal.accelerator.interface import SHARING_VARIABLE as SHARING
from anyzero.ops import AdamGroup, Chunk, SegmentTable, StepControl, TorchFusedAdam
from anyzero.zero.offload.staging import host_memory
from tests.offload import test_training as offload
from tests.support.models import tokens_for
from tests.support.parity import Recipe, adamw, assert_matches_reference, sgd, train_each
from tests.support.ranks import run_alone, run_ranks
from tests.support.scenarios import for_each, run_scenarios
from tests.vendors.cuda_kernel_checks import CHECKS, native
from tests.vendors.cuda_like import HOST_ONLY, skipped
from tests.zero.test_divergence import evaluate_on_rank_zero

pytestmark = pytest.mark.gpu

BACKEND = os.environ.get("DS_ACCELERATOR") or "cuda"
ENV = {"DS_ACCELERATOR": BACKEND, "NCCL_SOCKET_IFNAME": "lo"}
STAGES = [0, 1, 2, 3]
RECIPES = [
    Recipe(optimizer=sgd, accumulation=3, clipping=0.3),
    Recipe(optimizer=adamw, clipping=0.3, persistence=100),
    Recipe(optimizer=adamw, bf16=True, clipping=0.3),
]

only_cuda = pytest.mark.skipif(BACKEND != "cuda", reason="a rehearsal has no CUDA")


def test_conformance_with_native_kernels():
    results = conformance.run(BACKEND)
    assert results.passed, str(results)
    assert {name for name in skipped(results) if name.startswith("ops.")} <= HOST_ONLY, str(results)


def _with_accelerator(function):
    return function(anyzero.get_accelerator())


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_the_kernels_tile_correctly(check):
    run_alone(_with_accelerator, check, env=ENV)


def _step_in_a_graph(accelerator):
    adam, norm = native(accelerator, "AdamBuilder"), native(accelerator, "NormBuilder")
    device = accelerator.current_device_name()
    master, gradient, *state = (
        torch.full([10_000], x, device=device) for x in (1.0, 1.0, 0.0, 0.0)
    )
    totals, chunk = (
        torch.zeros(2, device=device),
        Chunk(master=master, gradient=gradient, state=state),
    )
    control = StepControl(
        segments=SegmentTable([(0, len(master), 0)], device),
        steps=torch.ones(1, dtype=torch.int32, device=device),
        scale=torch.ones(1, device=device),
        skip=torch.zeros(1, dtype=torch.bool, device=device),
    )

    def step():
        norm(gradient, totals)
        adam(chunk, control, [AdamGroup(lr=0.125, beta1=0.0, beta2=0.0, eps=0.0)])

    step()
    graph = accelerator.create_graph()
    with accelerator.capture_to_graph(graph):
        step()
    for _ in range(2):
        accelerator.replay_graph(graph)
    return totals.tolist(), set(master.tolist())


@only_cuda
def test_the_kernels_use_the_current_stream_and_never_wait():
    """A capture fails on a wait, and misses whatever is launched on another stream."""
    assert run_alone(_with_accelerator, _step_in_a_graph, env=ENV) == ([30_000, 0], {0.625})


def _step_as_on_rocm(accelerator):
    device, results = accelerator.current_device_name(), []
    control = StepControl(
        segments=SegmentTable([(0, 301, 0), (301, 600, 0), (603, 1000, 1)], device),
        steps=torch.tensor([3, 0, 1], dtype=torch.int32, device=device),
        scale=torch.full([1], 0.5, device=device),
        skip=torch.zeros(1, dtype=torch.bool, device=device),
    )
    groups = [AdamGroup(0.1, weight_decay=0.1), AdamGroup(0.2, weight_decay=0.1, decoupled=False)]
    for adam in (native(accelerator, "AdamBuilder"), TorchFusedAdam(honours_found_inf=True)):
        torch.manual_seed(0)
        master, gradient, *state = (torch.rand(1000).to(device) for _ in range(4))
        adam(Chunk(master=master, gradient=gradient.bfloat16(), state=state), control, groups)
        results.append([master, *state])
    torch.testing.assert_close(*results)


def test_the_step_that_rocm_takes_agrees_with_our_kernel():
    run_alone(_with_accelerator, _step_as_on_rocm, env=ENV)


def _pin_and_let_go(accelerator):
    values = torch.arange((5 << 20) + 3, dtype=torch.int32, device=accelerator.device())
    for _ in range(3):  # to register the same pages twice would fail
        pinned = host_memory(accelerator, len(values), values.dtype, pinned=True)
        assert pinned.is_pinned() and not pinned.untyped_storage().resizable(), "it is torch's own"
        pinned.copy_(values, non_blocking=True)
        accelerator.synchronize()
        assert torch.equal(pinned, values.cpu())
        del pinned


@only_cuda
def test_offloaded_state_is_pinned_where_it_lies():
    run_alone(_with_accelerator, _pin_and_let_go, env=ENV)


def _warm_engine(stage):
    anyzero.init_distributed()
    engine = RECIPES[2].new_engine(stage)
    tokens = tokens_for(0, 0, 0).to(engine.device)

    def step():
        engine.backward(engine(tokens))
        engine.step()

    for _ in range(4):
        step()
    return step


def _step_without_waiting():
    for step in [_warm_engine(stage) for stage in STAGES]:
        torch.cuda.set_sync_debug_mode("error")
        step()
        torch.cuda.set_sync_debug_mode("default")


@only_cuda
def test_the_host_does_not_wait_for_a_step():
    run_alone(_step_without_waiting, env=ENV)


def _names_in_a_profile():
    step = _warm_engine(3)
    with torch.profiler.profile() as profile:
        step()
    return {event.name for event in profile.events()}


def test_a_profile_shows_the_step():
    assert "anyzero: step" in run_alone(_names_in_a_profile, env=ENV)


def _train():
    anyzero.init_distributed()
    collectives = type(anyzero.get_accelerator().create_collectives()).__name__
    return (dist.get_backend(), collectives), [train_each(recipe, STAGES) for recipe in RECIPES]


def _assert_parity(outcomes, transport):
    transports, results = zip(*outcomes, strict=True)
    assert BACKEND != "cuda" or set(transports) == {transport}
    for recipe, on_each_rank in zip(RECIPES, zip(*results, strict=True), strict=True):
        assert_matches_reference(recipe, on_each_rank)


def test_parity_on_one_rank_through_nccl():
    _assert_parity([run_alone(_train, env=ENV)], ("nccl", "TorchCollectives"))


def _one_gpu():
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return ENV | {"CUDA_VISIBLE_DEVICES": first, "LOCAL_WORLD_SIZE": "2"}


def _shared_gpu():
    return _one_gpu() | {SHARING: "1"}


def test_parity_on_two_ranks_that_share_the_gpu():
    outcomes = run_ranks(2, _train, env=_shared_gpu(), timeout=240)
    _assert_parity(outcomes, ("gloo", "HostStagedCollectives"))


@pytest.mark.parametrize("recipe", offload.RECIPES, ids=["accumulating", "bf16"])
def test_each_combination_of_offload_tiers(recipe, tmp_path, subtests):
    launch = partial(run_ranks, 2, _joined, env=_shared_gpu())
    scenarios = for_each(offload.COMBINATIONS, offload.train_in_tiers, recipe, tmp_path)
    run_scenarios(
        subtests, launch, scenarios, lambda _, results: assert_matches_reference(recipe, results)
    )


def test_resuming_under_each_offload(tmp_path):
    results = run_ranks(2, _joined, offload.resume_under_each_offload, tmp_path, env=_shared_gpu())
    assert_matches_reference(Recipe(offload.PartlyFrozen, adamw, steps=6), results)


def test_borrowing_shards_from_a_rank_at_a_barrier():
    results = run_ranks(2, _joined, evaluate_on_rank_zero, env=_shared_gpu())
    assert_matches_reference(Recipe(), [trained for _, trained in results])


def _joined(function, *args):
    anyzero.init_distributed()
    return function(*args)


def _expect_refusal():
    with pytest.raises(AcceleratorError, match=SHARING):
        anyzero.init_distributed()


@only_cuda
def test_two_ranks_do_not_share_unasked():
    run_ranks(2, _expect_refusal, env=_one_gpu() | {SHARING: None})


def _uuid_and_facts(accelerator):
    return str(accelerator.module.get_device_properties(0).uuid), accelerator.facts()


@only_cuda
def test_nvml_knows_a_gpu_that_is_made_visible_by_uuid():
    uuid, facts = run_alone(_with_accelerator, _uuid_and_facts, env=ENV)
    assert not facts["driver"].startswith("unknown")
    env = ENV | {"CUDA_VISIBLE_DEVICES": f"GPU-{uuid}"}
    assert run_alone(_with_accelerator, _uuid_and_facts, env=env)[0] == uuid
    assert run_alone(_free_memory_by_nvml, uuid) > 0


def _free_memory_by_nvml(uuid):
    from anyzero_cuda import nvml

    return nvml.free_memory(uuid)


def test_the_report_names_the_native_kernels():
    command = [sys.executable, "-m", "anyzero", "report"]
    report = subprocess.check_output(command, env=os.environ | ENV, text=True)
    assert ("PointerAdam" if BACKEND == "cuda" else "NativeAdam") in report
