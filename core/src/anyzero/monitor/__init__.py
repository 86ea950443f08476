"""Watching a run. This package is private."""
