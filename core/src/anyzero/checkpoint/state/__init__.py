"""The state of a run: its components, the entries of its model, and its random numbers."""
