"""Unmodified Trainer and accelerate with `sp_size`, against plain PyTorch in one process."""

from functools import partial

import pytest
import torch

from tests.clients.forking import forking
from tests.clients.support import (
    RANKS,
    RESUME_AT,
    assert_same_weights,
    decaying,
    tokens,
    train_plainly,
)
from tests.parallel.support import causal_loss, tiny_model

RATE = 0.1
# The size of sp and the stage, before and after the checkpoint.
CASES = [
    pytest.param("with_trainer", (2, 3), (1, 2), marks=pytest.mark.clients),
    pytest.param("with_trainer", (1, 1), (2, 2), marks=pytest.mark.sweep),
    pytest.param("with_accelerate", (2, 2), (1, 3), marks=pytest.mark.clients),
    pytest.param("with_trainer", (2, 0), (2, 1), marks=pytest.mark.sweep),
    pytest.param("with_accelerate", (1, 0), (2, 3), marks=pytest.mark.sweep),
]


@pytest.fixture(scope="module")
def launch():
    job = "tests.clients.sequence_job"
    with forking(job, [job, "transformers.models.llama.modeling_llama"]) as run:
        yield partial(run, RANKS, env={"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": str(RANKS)})


@pytest.mark.parametrize(("client", "before", "after"), CASES, ids=str)
def test_it_trains_resumes_on_another_mesh_and_saves(launch, tmp_path, client, before, after):
    torch.manual_seed(0)
    model, base = tiny_model(), str(tmp_path / "base")
    model.save_pretrained(base)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    losses, norms = train_plainly(
        model, partial(causal_loss, model), optimizer, decaying(optimizer)
    )
    held_out = causal_loss(model, tokens(8, seed=2)).item()

    checkpoint = str(tmp_path / "first" / f"checkpoint-{RESUME_AT}")
    for name, arguments in [("first", before), ("resumed", (*after, checkpoint))]:
        for result in launch(client, base, str(tmp_path / name), *arguments):
            count = len(result["losses"])
            assert count >= len(losses) - RESUME_AT
            assert result["losses"] == pytest.approx(losses[-count:], rel=1e-4)
            assert result["norms"] == pytest.approx(norms[-count:], rel=1e-4)
            if client == "with_trainer":
                assert result["held out"] == pytest.approx(held_out, rel=1e-4)
        trained = type(model).from_pretrained(tmp_path / name / "trained")
        assert_same_weights(trained.state_dict(), model.state_dict())
