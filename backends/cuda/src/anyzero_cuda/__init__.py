"""anyzero's backend for NVIDIA and AMD GPUs. Programs reach it through `get_accelerator()`."""
