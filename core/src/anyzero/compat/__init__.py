"""DeepSpeed's import paths and old names, and anyzero's own paths that have moved."""
