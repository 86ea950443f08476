import pytest

from tests.support.ranks import fork_after_importing

_TRANSFORMERS = [
    f"transformers.models.{name}.modeling_{name}" for name in ("auto", "llama", "qwen3_moe")
]


@pytest.fixture(autouse=True, scope="module")
def ranks_have_transformers():
    """Each of up to eight ranks would otherwise take seconds to import it."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        fork_after_importing(monkeypatch, *_TRANSFORMERS, "tests.parallel.tiny")
        yield
