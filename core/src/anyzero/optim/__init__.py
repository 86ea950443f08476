"""Optimizers that step on shards. This package is private."""
