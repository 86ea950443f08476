"""Loading: check that a checkpoint is intact and fits, and only then apply it."""
