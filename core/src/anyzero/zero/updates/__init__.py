"""Bring a step's new weights to the model, while the next forward is already running."""
