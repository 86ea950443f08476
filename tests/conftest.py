import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Idle threads would spin while ranks wait for a core. These are read when torch is first imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

SUITES = {"install", "hub", "gpu", "sycl", "peer", "hosts", "clients", "frameworks", "sweep"}
"""The markers that put a test under a make target of its own."""

SLOW = (
    "tests/agreement/test_half_made.py",
    "tests/agreement/test_pauses.py",
    "tests/agreement/test_random_paths.py",
    "tests/agreement/test_schedule.py",
    "tests/agreement/test_strays.py",
    "tests/bits/",
    "tests/checkpoint/test_crashes.py",
    "tests/checkpoint/test_interruptions.py",
    "tests/checkpoint/test_meshes.py",
    "tests/checkpoint/test_neighbours.py",
    "tests/checkpoint/test_pretrained.py",
    "tests/checkpoint/test_unsplit_tensors.py",
    "tests/cli/",
    "tests/compat/test_partitions.py",
    "tests/config/test_real_configs.py",
    "tests/conformance/",
    "tests/data/",
    "tests/inference/test_transformers.py",
    "tests/inference/test_zero_inference.py",
    "tests/generation/test_generate.py",
    "tests/generation/test_transformers.py",
    "tests/launch/",
    "tests/mesh/test_empty_boxes.py",
    "tests/mesh/test_mpu.py",
    "tests/mesh/test_whole_tensor_optimizers.py",
    "tests/optim/test_any_optimizer.py",
    "tests/optim/test_libraries.py",
    "tests/parallel/",
    "tests/plan/",
    "tests/quantised/",
    "tests/recovery/",
    "tests/release/",
    "tests/test_examples.py",
    "tests/tune/",
    "tests/vendors/",
    "tests/zero/test_arriving_weights.py",
    "tests/zero/test_changing_parameters.py",
    "tests/zero/test_coalescing.py",
    "tests/zero/test_compile.py",
    "tests/zero/test_divergence.py::test_ranks_on_different_paths_match_the_reference",
    "tests/zero/test_model_patterns.py",
    "tests/zero/test_random_models.py",
)

LONGEST_FIRST = (
    "tests/test_examples.py",
    "tests/packaging/test_install.py",
    "tests/cli/test_new_backend.py",
    "tests/clients/test_transformers.py",
    "tests/clients/test_trl.py",
    "tests/zero/test_model_patterns.py",
    "tests/launch/test_one_host.py",
    "tests/checkpoint/test_crashes.py",
    "tests/vendors/test_cuda_and_xpu_builds.py",
    "tests/zero/test_compile.py",
    "tests/release/test_releases.py",
    "tests/agreement/test_schedule.py",
    "tests/zero/test_random_models.py",
    "tests/conformance/test_sound_backends.py",
    "tests/zero/test_divergence.py",
    "tests/zero/test_parity.py",
    "tests/optim/test_optimizers.py",
    "tests/offload/test_training.py",
    "tests/zero/test_accumulation.py",
    "tests/zero/test_several_engines.py",
)
"""Each worker takes whole files, so one that started late would end the run on one core."""

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: given to the tests that `make test` runs")
    config.addinivalue_line("markers", "slow: given to the tests that `make test-slow` runs")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if not SUITES & {marker.name for marker in item.iter_markers()}:
            item.add_marker("slow" if item.nodeid.startswith(SLOW) else "quick")
    places = {file: place for place, file in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


@pytest.fixture
def object_cache(pytestconfig):
    return pytestconfig.cache.mkdir("objects")


@pytest.fixture
def environment(tmp_path, object_cache):
    """A new virtual environment, which has the core's requirements and nothing of anyzero's."""
    from tests.support.environments import new_environment  # it imports torch

    return new_environment(tmp_path / "venv", object_cache)


@pytest.fixture
def shared():
    """Reference files that are not the project's own, and that lie beside some checkouts."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no shared folder beside the checkout")
    return folder
