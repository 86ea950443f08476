"""Splitting one model over several ranks: by tensors, sequences, experts and stages."""
