"""anyzero's backend for Intel GPUs. Programs reach it through `get_accelerator()`."""
