"""Whole, unsharded state dicts: in memory, and as the files that other tools read."""
