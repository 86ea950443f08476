"""The collectives interface."""
