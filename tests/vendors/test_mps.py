"""The Apple backend, on a stand-in."""

import pytest
import torch

import anyzero
from anyzero.errors import AnyzeroWarning
from tests.vendors.mps_stand_in import WITHOUT, Backend, Mps, create, create_old
from tests.vendors.stand_in import RECIPES, OnStandIn, departures, parameters_of

BLOCK = 8 << 20


@pytest.fixture
def mac(tmp_path):
    return OnStandIn(tmp_path, create, without=WITHOUT, devices=1)


@pytest.fixture
def old_mac(tmp_path):
    return OnStandIn(tmp_path, create_old, without=f"{WITHOUT},bf16", devices=1)


def test_the_stand_in_has_only_what_torch_has():
    stand_in = Mps(sim=None)
    assert departures(stand_in, torch.mps) == []
    assert departures(Backend((15, 0)), torch.backends.mps) == []
    assert parameters_of(torch.mps._get_default_mps_generator) == []


def test_it_conforms(mac):
    results = mac.conform()
    assert results["collectives.setup"].detail == "HostStagedCollectives over gloo"
    for name in ("ops.adam.bf16", "ops.norm.bf16", "memory.pool", "training.stage3.bf16"):
        assert results[name].passed
    assert results["report.facts"].detail == "Apple M3"


def test_stage_3_matches_the_reference(mac):
    mac.assert_trains()


def peak_of_a_block(accelerator, while_it_lives):
    block = torch.empty(BLOCK, dtype=torch.uint8, device="sim")
    if while_it_lives:
        getattr(accelerator, while_it_lives)()
    del block
    peak = accelerator.max_memory_allocated()
    accelerator.reset_peak_memory_stats()
    return peak, accelerator.max_memory_allocated(), accelerator.facts()["peak memory"]


def test_the_peak_counts_memory_that_nobody_saw_in_use(mac):
    assert mac.run(peak_of_a_block, None) == (BLOCK, 0, "exact")


def test_an_old_torch_has_a_sampled_peak_and_says_so(old_mac):
    assert old_mac.run(peak_of_a_block, "mark_step") == (BLOCK, 0, "sampled, so it may be low")


def available_beside(accelerator, free_on_the_host):
    anyzero.accelerator.get_host_accelerator().available_memory = lambda: free_on_the_host
    return accelerator.available_memory()


def test_available_memory_is_bounded_by_the_host_and_by_metal(mac):
    env = {"ANYZERO_SIM_CAPACITY": str(BLOCK)}
    assert mac.run(available_beside, 12345, env=env) == 12345
    assert mac.run(available_beside, 1 << 40, env=env) == BLOCK - (1 << 20)


def pool_warns(accelerator):
    with pytest.warns(AnyzeroWarning, match="holds whole weights"):
        accelerator.create_storage_pool()
    return accelerator.is_bf16_supported()


def test_an_old_mac_warns_that_it_cannot_release_weights_and_still_trains(old_mac):
    assert old_mac.run(pool_warns) is False
    old_mac.assert_trains(recipes=RECIPES[:1])
