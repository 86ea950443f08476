"""Watching a run. This package is private."""

from anyzero.engine.monitor.checks import check

__all__ = ["check"]
