"""anyzero's backend for Apple GPUs."""
