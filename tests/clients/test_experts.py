"""An unmodified Trainer with expert parallelism."""

import pytest

from tests.clients.forking import forking

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def run():
    with forking(
        "tests.clients.experts_job",
        ["tests.clients.experts_job", "transformers.models.qwen3_moe.modeling_qwen3_moe"],
    ) as run:
        yield run


# Each mesh is (ranks, stage, expert size).
@pytest.mark.parametrize(
    ("first", "second"), [((2, 1, 2), (4, 3, 4)), ((4, 3, 2), (2, 0, 1))], ids=str
)
def test_it_trains_saves_and_resumes_with_another_size(run, tmp_path, first, second):
    def alone(*call):
        return run(1, *call, process_group=False)[0]

    base, trained, resume = tmp_path / "base", tmp_path / "trained", None
    expected = alone("save_and_train_in_one_process", base, trained)
    for name, (ranks, *settings) in ("first", first), ("second", second):
        place = {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": str(ranks)}
        folder = tmp_path / name
        found = run(ranks, "train", base, folder, *settings, resume, env=place)[0]
        for key, values in found.items():
            assert values == pytest.approx(expected[key], rel=1e-4), key
        alone("compare_models", trained, folder)
        resume = folder
