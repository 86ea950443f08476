import pytest

from tests.plugins.fakes import Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")
