"""Gradients, from autograd to this rank's shard of their sum over the ranks."""
