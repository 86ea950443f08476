"""Sequence parallelism: ranks have slices of a sequence, and trade them for heads in attention."""
