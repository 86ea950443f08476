"""Lightning's Trainer and Fabric."""

from pathlib import Path

import pytest
import torch

from tests.clients.support import ADAM, assert_same_weights, decaying, train_plainly

pytestmark = pytest.mark.clients

SCRIPT = Path(__file__).with_name("lightning_job.py")
CASES = ["stage-2", "stage-3", "stage-3-offload", "stock", "pytorch_lightning"]


@pytest.fixture(scope="module")
def run(run_job):
    return run_job("python", SCRIPT, cases=[*CASES, "refusals", "fabric"])


def reference(is_scheduled):
    from tests.clients.lightning_job import HELD_OUT, new_model

    optimizer = torch.optim.AdamW((model := new_model()).parameters(), **ADAM)
    train_plainly(model, model, optimizer, decaying(optimizer) if is_scheduled else None)
    return model, model(HELD_OUT).item()


def assert_fits_resumes_and_converts(run, case):
    model, loss = reference(is_scheduled=True)
    assert run.result(case) == {
        "losses": pytest.approx([loss, loss], rel=1e-5),
        "restored": "1/3" if case == "stage-3" else "plain",
    }
    exported, resumed = (
        torch.load(run.folder / case / f"{name}.pt", weights_only=False)
        for name in ("exported", "resumed")
    )
    assert exported["global_step"] == resumed["global_step"] > 0
    assert_same_weights(exported["state_dict"], model.state_dict(prefix="net."))
    assert_same_weights(resumed["state_dict"], exported["state_dict"], tolerance=0)
    torch.nn.ModuleDict({"net": model}).load_state_dict(exported["state_dict"])


@pytest.mark.parametrize("case", CASES)
def test_it_fits_tests_resumes_and_converts(run, case):
    assert_fits_resumes_and_converts(run, case)


def test_an_object_is_refused_by_the_stock_strategy_and_by_ours_if_asked(run):
    for rank in range(2):
        for message in run.result("refusals", rank).values():
            assert "Fraction" in message and "ANYZERO_ALLOW_PICKLE=1" in message


def assert_fabric_trains_resumes_and_exports(run):
    run.result("fabric")
    exported, resumed = (torch.load(run.folder / f"fabric/{x}.pt") for x in ("exported", "resumed"))
    assert_same_weights(exported, reference(is_scheduled=False)[0].state_dict())
    assert_same_weights(resumed, exported, tolerance=0)


def test_fabric(run):
    assert_fabric_trains_resumes_and_exports(run)


def test_it_ends_cleanly(run):
    assert run.status == 0, run.output[-8000:]
    assert "before `optimizer.step()`" not in run.output


def test_on_a_device_that_lightning_does_not_know_and_with_no_command_in_front(run_job):
    cases = "stage-3", "fabric", "wrong-devices"
    run = run_job("python", SCRIPT, cases=cases, as_deepspeed=False, DS_ACCELERATOR="sim")
    assert_fits_resumes_and_converts(run, "stage-3")
    assert_fabric_trains_resumes_and_exports(run)
    assert "accelerator=AnyzeroAccelerator()" in run.result("wrong-devices")["error"]
