"""Watching a run. This package is private."""

from anyzero.monitor.checks import check

__all__ = ["check"]
