"""An `Accelerator` loop, started by `accelerate launch`."""

import pytest
import torch

from tests.clients.support import (
    ACCUMULATION,
    CLIP,
    RESUME_AT,
    assert_same_weights,
    decaying,
    train_plainly,
)

pytestmark = pytest.mark.clients

STAGES = {
    "from-the-flags": 2,
    "stage-1": 1,
    "stage-3": 3,
    "adam-offloaded": 2,
    "adagrad-offloaded": 2,
}


@pytest.fixture(scope="module")
def run(run_job):
    flags = (
        "--use_deepspeed --zero_stage 2 --num_processes 2 --num_machines 1 --mixed_precision no "
        f"--gradient_accumulation_steps {ACCUMULATION} --gradient_clipping {CLIP} "
        "--dynamo_backend no --main_process_ip 127.0.0.1 --main_process_port {port}"
    )
    command = "accelerate", "launch", *flags.split(), "-m", "tests.clients.accelerate_job"
    return run_job(*command, cases=STAGES)


@pytest.mark.parametrize("case", STAGES)
def test_it_trains_resumes_and_exports(run, case):
    from tests.clients.accelerate_job import new_model, new_optimizer

    optimizer = new_optimizer(case, model := new_model())
    _, norms = train_plainly(model, model, optimizer, decaying(optimizer))
    first, second = run.result(case).values()
    assert first == {"norms": pytest.approx(norms, rel=1e-4), "stage": STAGES[case]}
    assert second["norms"] == first["norms"][RESUME_AT:]
    exported, resumed = (torch.load(run.folder / case / f"{x}.pt") for x in ("exported", "resumed"))
    assert_same_weights(exported, model.state_dict())
    assert_same_weights(resumed, exported, tolerance=0)
    model.load_state_dict(exported)


def test_it_ends_cleanly_and_draws_no_warning(run):
    assert run.status == 0, run.output[-8000:]
    assert "AnyzeroWarning" not in run.output
