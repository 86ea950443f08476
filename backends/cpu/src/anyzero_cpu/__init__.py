"""anyzero's CPU backend. Programs reach it through `anyzero.get_accelerator()`."""
