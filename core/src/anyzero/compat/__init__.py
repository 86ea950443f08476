"""DeepSpeed's import paths and old names: re-exports and thin adapters only."""
