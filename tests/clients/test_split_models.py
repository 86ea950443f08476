"""Unmodified clients with tensor parallelism, and their models' loading with every kind."""

import re
from itertools import product

import pytest

from tests.clients.forking import forking
from tests.clients.support import RESUME_AT, assert_same_weights

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def run(models):
    job = "tests.clients.split_job"
    preload = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mixtral")]
    with forking(job, [job, *preload]) as run:
        run(1, "write_models", models, process_group=False)

        def on_ranks(ranks, *call):
            place = {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": str(ranks)}
            return run(ranks, *call, env=place)

        on_ranks.alone = lambda *call: run(1, *call, process_group=False)[0]
        yield on_ranks


@pytest.fixture(scope="module")
def reference(run, models):
    return run.alone("train_in_one_process", models / "llama")


# Each mesh is (ranks, stage, tensor size).
@pytest.mark.parametrize(
    ("client", "first", "second"),
    [
        ("trainer", (2, 3, 2), (2, 1, 1)),
        pytest.param("trainer", (4, 1, 2), (2, 3, 1), marks=pytest.mark.sweep),
        pytest.param("trainer", (2, 3, 2), (4, 2, 2), marks=pytest.mark.sweep),
        ("accelerate", (2, 1, 1), (4, 2, 4)),  # more ranks, and a longer accumulation
        pytest.param("accelerate", (4, 3, 2), (2, 0, 2), marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_it_trains_saves_and_resumes_on_another_mesh(
    run, models, reference, tmp_path, client, first, second
):
    expected, weights = reference
    for (ranks, *settings), resume, folder in (
        (first, None, tmp_path / "first"),
        (second, tmp_path / "first", tmp_path / "second"),
    ):
        found = run(ranks, f"with_{client}", models / "llama", folder, *settings, resume)[0]
        assert_same_weights(run.alone("arrays_in", folder / "exported"), weights, 1e-4)
        for key, values in found.items():
            whole = expected[key]
            wanted = whole[RESUME_AT:] if resume and client == "accelerate" else whole
            assert values == pytest.approx(wanted, rel=1e-4), key
    if client == "trainer":
        assert run.alone("arrays_in", tmp_path / "first" / f"checkpoint-{RESUME_AT}")


LOADS, SPLITS = ("a stage-3 config", "zero.Init", "checkpoint="), ("tensor", "experts", "pipeline")


def sampled_and_swept(*sample):
    rest = [case for case in product(LOADS, SPLITS) if case not in sample]
    cases = [
        pytest.param(sample, id="sample"),
        pytest.param(rest, id="rest", marks=pytest.mark.sweep),
    ]
    return pytest.mark.parametrize("cases", cases)


@sampled_and_swept(("a stage-3 config", "tensor"), ("checkpoint=", "pipeline"))
def test_loading_never_holds_the_whole_model(run, models, cases):
    for shares in run(4, "peaks", models, [("whole", "experts"), *cases]):
        assert shares.pop(("whole", "experts")) >= 1
        assert max(shares.values()) < 0.65, shares  # a quarter, and copies of one layer's experts


@sampled_and_swept(("zero.Init", "experts"))
def test_a_loaded_model_trains_as_one_process_does(run, models, cases):
    run(4, "train_after_loading", models / "mixtral", cases)


@pytest.mark.parametrize("split", ["experts", pytest.param("pipeline", marks=pytest.mark.sweep)])
def test_a_rank_reads_only_its_own_part(run, models, split):
    shares = run(4, "share_read", models / "deep-mixtral", split)
    assert sum(shares) == pytest.approx(1) and max(shares) < 0.3, shares


def test_what_the_files_lack_is_drawn_under_zero_init(run, models):
    run(2, "load_with_a_new_head", models / "llama")


def test_a_model_on_the_meta_device_is_drawn_or_loaded(run, models):
    run(2, "start_from_meta", models / "mixtral")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "architecture",
    "qwen3 gemma2 gemma3_text phi3 olmo2 glm4 cohere2 gpt_neox starcoder2 qwen3_moe olmoe "
    "deepseek_v3 gpt_oss qwen3_next".split(),
)
def test_other_architectures_start_in_every_way(run, tmp_path, architecture):
    run(2, "start_in_every_way", tmp_path, architecture)


def test_init_inference_splits_the_model(run, models):
    run(2, "infer", models / "llama")


@pytest.mark.sweep
def test_init_inference_splits_tensors_and_experts_at_once(run, models):
    run(4, "infer_with_experts", models / "mixtral")


def test_quantised_layers_are_refused_by_name(run, models):
    for messages in run(2, "refuse_quantised", models / "llama"):
        assert len(messages) == 4
        assert all(re.search(r"q_proj.*(Linear|Params)", message) for message in messages), messages
