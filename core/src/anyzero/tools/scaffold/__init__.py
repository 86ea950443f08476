"""Write a new backend's distribution, which works as it is. This package is private."""

from anyzero.tools.scaffold.writer import write_backend

__all__ = ["write_backend"]
