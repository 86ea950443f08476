"""Checkpoints: one format, which loads at any stage and on any number of ranks."""
