from tests.plugins.conftest import site

__all__ = ["site"]
